"""The `replay` group of settings, which off-policy algorithms read."""

from dataclasses import dataclass
from typing import Any

from asyncrl.settings import setting


@dataclass
class ReplayConfig:
    capacity: int | None = setting(
        None, "Steps kept; null is 1,000,000, or 100,000 with images.", ge=1
    )
    prioritized: bool = setting(False, "Sample by the size of each step's last error.")
    alpha: float = setting(0.6, "The power of the error, if prioritized.", gt=0, le=1)
    beta: float = setting(0.4, "The power of importance weights. It rises to 1.", ge=0, le=1)
    her: bool = setting(False, "Relabel goals in hindsight, for an env with `compute_reward`.")
    sampler: Any = setting(None, "What makes minibatches: `_target_`, and its arguments.")
    prefetch: int = setting(8, "Minibatches sampled at once, ahead of their use.", ge=1, le=1024)
    server: bool = setting(False, "Keep it in a process of its own, not the learner's.")
    shards: int = setting(
        1,
        "Split it among so many processes, on any nodes. Each takes some of the Loops.",
        ge=1,
        le=1024,
    )
    save: bool = setting(True, "Keep its contents in the run folder, for `resume`.")
