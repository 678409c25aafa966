"""The runs behind docs/scores.md."""

from typing import NamedTuple


class Task(NamedTuple):
    algorithm: str
    env: str
    steps: int
    overrides: str = ""
    seeds: int = 3
    episodes: int = 20
    figure: str = "return_mean"
    """Or `success`: the share of episodes whose last `info` has `is_success`."""

    def __str__(self) -> str:
        return f"algo={self.algorithm} env={self.env} {self.overrides}".strip()

    @property
    def key(self) -> str:
        return f"{self} stop.steps={self.steps}"


class Claim(NamedTuple):
    """`task` scores over `least`, and over the `control`, which itself stays under `most`."""

    task: Task
    least: float | None = None
    control: Task | None = None
    most: float | None = None


def _with_and_without(task: Task, setting: str, least: float, most: float) -> Claim:
    return Claim(task._replace(overrides=setting), least, task, most)


def _offline(algorithm: str) -> Task:
    return Task(algorithm, "pendulum", 2_500_000, f"algo.dataset={MIXED}", episodes=100)


MIXED = "mixed-v0"
"""The episodes of `DEMONSTRATORS` together."""
DEMONSTRATORS = {1000: 60, 3000: 20, 10_000: 20}
"""By the steps that SAC is trained for, the number of stochastic episodes that it plays."""

_FLIP = Task("dqn", "bit_flip", 20_000, episodes=100, figure="success")
_REACH = Task("sac", "reach", 20_000, "replay.her=true", episodes=100, figure="success")
_SPREAD = Task("ppo", "simple_spread", 1_000_000, episodes=200)
_CHEETAH = Task("sac", "halfcheetah", 100_000, seeds=5)
_FEWER_UPDATES = "algo.updates_per_step=4 algo.policy_delay=4"

CLAIMS = [
    _with_and_without(_FLIP, "replay.her=true", 0.9, 0.5),
    *(Claim(_REACH._replace(algorithm=x), 0.95) for x in ("sac", "td3", "tqc")),
    Claim(Task("tqc", "pendulum", 20_000, episodes=100), -160),
    Claim(Task("droq", "pendulum", 20_000, _FEWER_UPDATES, episodes=100), -160),
    Claim(Task("pqn", "cartpole", 200_000), 475),
    _with_and_without(
        Task("dqn", "recall", 15_000, episodes=100), "model.recurrent=true", 0.95, 0.65
    ),
    Claim(_SPREAD._replace(algorithm="mappo"), control=_SPREAD),
    *(Claim(_offline(x), control=_offline("bc")) for x in ("iql", "td3bc")),
    Claim(_CHEETAH._replace(algorithm="crossq", seeds=3), control=_CHEETAH),
]

PUBLISHED = {
    Task("ppo", "cartpole", 100_000, seeds=5): "Zoo 500",
    Task("dqn", "cartpole", 50_000, seeds=5): "Zoo 500",
    Task("ppo", "pendulum", 100_000, seeds=5, episodes=100): "Zoo -172",
    **{
        Task(x, "pendulum", 20_000, seeds=5, episodes=100): "Zoo about -155"
        for x in ("sac", "ddpg", "td3")
    },
    Task("dqn", "acrobot", 100_000, seeds=5): "Zoo -77, CleanRL -92",
    Task("ppo", "acrobot", 1_000_000, seeds=5): "Zoo -74, CleanRL -86",
    Task("ppo", "halfcheetah", 1_000_000): "Zoo 5,819, CleanRL 1,443",
    Task("ppo", "hopper", 1_000_000): "",
    Task("ppo", "walker2d", 1_000_000): "",
    Task("ppo", "pong", 1_000_000, "stop.score=18", seeds=2): "Zoo 21.0, CleanRL 20.4, at 10M",
    _CHEETAH: "CrossQ's paper 6,156",
    _CHEETAH._replace(algorithm="crossq", seeds=3): "CrossQ's paper 8,112",
    _CHEETAH._replace(algorithm="xqc", seeds=3): "XQC 8,597, FlashSAC 9,815",
    Task("xqc", "hopper", 100_000): "XQC 2,828, FlashSAC 2,121",
    Task("xqc", "walker2d", 100_000): "XQC 3,612, FlashSAC 3,299",
}
