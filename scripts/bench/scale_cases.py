"""The runs of the workload `scale`, and the figures that are kept of each."""

from dataclasses import dataclass, field

RATE = 128
"""The steps a second that the envs of every run allow. Their sleep grows with the actors."""
BATCH, ROLLOUT = 512, 4
"""The steps for each version of the weights, and the steps in a fragment."""
LONG_ROLLOUT = 32
"""One run has such fragments, which tells the cost of a fragment from that of a step."""
SAMPLES_PER_STEP = 2
"""How often DQN trains on a step."""
STEADY = 0.05
"""In a steady window, the steps that were taken and trained on differ by at most this share."""
ACTORS, HOSTS = (16, 64, 256), (1, 2, 8)

SHARED = f"""
    env.factory=scale_env.SleepingPixels actors.loops=1 algo.rollout={ROLLOUT}
    algo.max_lag=4 algo.lr=2.5e-4 model.hidden=[] precision=float32 learners.threads=1
    device=cpu stop.steps=1e9 run.log_seconds=0.01 network.listen=true
"""
ALGORITHMS = {
    "ppo": f"algo.batch_size={BATCH} algo.minibatch_size=256 algo.epochs=4",
    "dqn": f"""
        algo.train_every={BATCH} algo.batch_size=128 algo.updates_per_step={SAMPLES_PER_STEP / 128}
        algo.learning_starts=256 algo.epsilon_steps={2 * BATCH} replay.prioritized=true
    """,
}


@dataclass(frozen=True)
class Case:
    algo: str
    actors: int
    hosts: int
    change: str = ""
    """Further settings."""

    @property
    def name(self) -> str:
        return f"{self.algo}-{self.actors}-{self.hosts} {self.change}".strip()

    @property
    def sleep(self) -> float:
        return self.actors / RATE

    def settings(self) -> list[str]:
        """Those of `asyncrl train`, which has the first host's share of the actors."""
        own = f"actors.processes={self.actors // self.hosts} +env.kwargs.sleep={self.sleep}"
        return f"algo={self.algo} {SHARED} {ALGORITHMS[self.algo]} {own} {self.change}".split()


GRID = [Case(x, actors, hosts) for x in ALGORITHMS for hosts in HOSTS for actors in ACTORS]
RANKS = Case("ppo", 64, 8, "learners.count=2")
SHARDS = Case("dqn", 64, 8, "replay.shards=4")
SERVERS = Case("ppo", 64, 1, "model_servers=2")
LONG = Case("ppo", 16, 1, f"algo.rollout={LONG_ROLLOUT}")
CASES = sorted([*GRID, RANKS, SHARDS, SERVERS, LONG], key=lambda case: -case.hosts)


@dataclass
class Cost:
    """What one process used for each step that the learner trained on."""

    cpu: float
    """Microseconds, in all of its threads."""
    event_loop: float
    """The part of `cpu` that is in its main thread."""
    network: float
    """The part that is in ZeroMQ's threads, which encrypt."""
    work: float
    """The part that is in its busiest other thread: a learner's updates, or a server's passes."""
    calls: float = 0.0
    """The calls that it answered."""
    received: float = 0.0
    """The bytes of its messages, from its own host too."""
    sent: float = 0.0
    megabytes: float = 0.0
    """Its proportional set size at the end, which is not for each step."""


@dataclass
class Link:
    """The bytes of one host for each version of the weights."""

    received: float
    """By the counter of its interface."""
    sent: float
    relayed: float
    """What its relay received, by the relay's own count."""


@dataclass
class Result:
    machine: str
    load: float
    """The cores that other programs used meanwhile."""
    delayed: bool
    """Whether the kernel could put the hosts 1 ms apart."""
    warm_up: float
    seconds: float
    steps_per_second: float
    collected: float
    """The steps that the actors took, for each that the learner trained on."""
    return_mean: float
    model_bytes: int
    cpu: float
    """The microseconds of all processes, for each step."""
    costs: dict[str, Cost] = field(default_factory=dict)
    """Of the actors, the relays and the other parts of which there are many, only the busiest."""
    links: list[Link] = field(default_factory=list)
