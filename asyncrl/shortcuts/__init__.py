"""Stock PPO and SAC with their gradients worked out by hand in numpy, for MLPs on a CPU.

Most of such an update goes to the overhead of torch's small operations. A subclass never gets a
shortcut, and neither does a copy of asyncrl in which the code that it repeats has been changed.
"""

import hashlib
import inspect
from typing import Any

from asyncrl.algorithms.ppo import PPO
from asyncrl.algorithms.sac import SAC
from asyncrl.learners import Learner
from asyncrl.models.encoders import Encoder
from asyncrl.shortcuts.learner import QuickLearner
from asyncrl.shortcuts.ppo import QuickPPO
from asyncrl.shortcuts.sac import QuickSAC

_QUICK: dict[type, type[QuickLearner]] = {PPO: QuickPPO, SAC: QuickSAC}


def find(algorithm: type, model: Any, config: Any) -> type[QuickLearner] | None:
    quick = _QUICK.get(algorithm)
    if not quick or type(model) not in quick.mirrors:
        return None
    is_mlp = type(model.encoder) is Encoder and not model.encoder.cnns
    suits = is_mlp and quick.suits(model, config)
    return quick if suits and digest_of(quick) == quick.digest else None


def digest_of(quick: type[QuickLearner]) -> str:
    methods: list[Any] = [Learner.joint_loss, Learner.process_gradients, Encoder.forward]
    methods += [x for cls in quick.mirrors for x in vars(cls).values() if inspect.isfunction(x)]
    try:
        source = "".join(map(inspect.getsource, methods))
    except OSError:  # One was replaced at a prompt.
        return ""
    return hashlib.sha256(source.encode()).hexdigest()[:16]
