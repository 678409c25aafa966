"""Stock PPO and SAC with their gradients worked out by hand in numpy, for MLPs on a CPU.

Most of such an update goes to the overhead of torch's small operations. A subclass never gets a
shortcut, and neither does a copy of asyncrl in which the code that it repeats has been changed.
"""

import hashlib
import inspect
from pathlib import Path
from typing import Any

from asyncrl.algorithms.ppo import PPO
from asyncrl.algorithms.sac import SAC
from asyncrl.data import Batch
from asyncrl.learners import Learner
from asyncrl.models import dense
from asyncrl.models.encoders import Encoder
from asyncrl.shortcuts.learner import QuickLearner
from asyncrl.shortcuts.ppo import QuickPPO
from asyncrl.shortcuts.sac import QuickSAC

_QUICK: dict[type, type[QuickLearner]] = {PPO: QuickPPO, SAC: QuickSAC}
_WIDEST = 1024
"""Beyond it the products are all that counts, and torch can give them more threads."""


def find(algorithm: type, model: Any, config: Any) -> type[QuickLearner] | None:
    quick = _QUICK.get(algorithm)
    if not quick or type(model) not in quick.mirrors:
        return None
    is_mlp = type(model.encoder) is Encoder and not model.encoder.cnns
    is_small = all(size <= _WIDEST for x in model.parameters() for size in x.shape)
    suits = is_mlp and is_small and quick.suits(model, config)
    return quick if suits and digest_of(quick) == quick.digest else None


def digest_of(quick: type[QuickLearner]) -> str:
    """Of the files whose code it repeats, or "" if a method in them has been replaced."""
    classes = *quick.mirrors, Learner, Encoder, Batch
    for method in (x for cls in classes for x in vars(cls).values() if inspect.isfunction(x)):
        # A wrapper can take a method's name and source, but not its globals.
        if method.__globals__.get("__name__", "").partition(".")[0] not in ("asyncrl", "torch"):
            return ""
    files = dict.fromkeys(map(inspect.getfile, (*classes, dense)))
    source = "".join(Path(file).read_text(encoding="utf-8") for file in files)
    return hashlib.sha256(source.encode()).hexdigest()[:16]
