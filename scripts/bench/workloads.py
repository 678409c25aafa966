"""What each side of each workload runs, and the targets. The first side is held to them."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import sides
from bench_envs import MEAN_WAIT
from job import Job

Side = Callable[[int, float], sides.Figures]
"""Takes a seed and a time-out."""
FASTEST = "the fastest peer"
SB3, CEILING = "Stable-Baselines3", "the ceiling"
ZOO = "Zoo's settings"


class Target(NamedTuple):
    ratio: float
    of: str = FASTEST
    """Or the start of some sides' names, or a description of `value`."""
    value: float | None = None


class Workload(NamedTuple):
    sides: dict[str, Side]
    must: Target | None = None
    aim: Target | None = None
    figure: str = "steps_per_second"
    seeds: int = 3
    timeout: float = 90
    rival_from: str | None = None
    """A workload whose fastest peer also runs here, as the only one that ratios are to."""


def ours(overrides: str, job: Job) -> Side:
    return partial(sides.asyncrl, overrides, job)


def peer(name: str, job: Job, note: str = "", **changes: object) -> dict[str, Side]:
    job = replace(job, **changes)
    layout = [count(job.threads, "thread"), job.workers and count(job.workers, "worker"), note]
    return {", ".join([name, *filter(None, layout)]): partial(sides.peer, name, job)}


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def shape(job: Job) -> str:
    """The job's work for each step, as overrides of asyncrl's PPO."""
    return (
        f"algo=ppo actors.loops={job.envs} algo.rollout={job.rollout} algo.batch_size={job.batch} "
        f"algo.minibatch_size={job.minibatch} algo.epochs={job.epochs}"
    )


def sac_cheetah() -> Workload:
    job = Job(1120, seconds=8, warm_up=160, algorithm="sac", env="HalfCheetah-v5", envs=1)
    job = replace(job, rollout=1, minibatch=256, lr=3e-4, learning_starts=100)
    shared = "env=halfcheetah actors.loops=1 algo.learning_starts=100 eval.every=null"
    whole = replace(job, seconds=None)
    return Workload(
        {
            "asyncrl": ours(f"algo=sac {shared}", whole),
            "asyncrl, own subclass": ours(f"algo=bench_algorithms.OwnSAC {shared}", whole),
            **peer(SB3, job),
            **peer(SB3, job, threads=2),
            **peer("Tianshou", job, threads=2),
            **peer("TorchRL", job, threads=2),
            **peer("RLlib", job, threads=2, warm_up=110),
        },
        must=Target(1.3),
        aim=Target(2),
    )


CARTPOLE = Job(200_000)
PPO = f"{shape(CARTPOLE)} env.id=CartPole-v1"
OWN_PPO = PPO.replace("algo=ppo", "algo=bench_algorithms.OwnPPO")


def ppo_cartpole() -> Workload:
    job, halved = replace(CARTPOLE, seconds=4), f"{PPO} actors.processes=2 actors.loops=32"
    return Workload(
        {
            "asyncrl": ours(PPO, CARTPOLE),
            "asyncrl, 2 actors": ours(halved, CARTPOLE),
            "asyncrl, own Loop": ours(f"{PPO} loop=bench_loops.ShapedLoop", CARTPOLE),
            "asyncrl, own subclass": ours(OWN_PPO, CARTPOLE),
            **peer(SB3, job),
            **peer("Sample Factory", job),
            **peer("Sample Factory", job, workers=1),
            **peer("Tianshou", job),
            **peer("TorchRL", job),
            **peer("RLlib", job),
            **peer("RLlib", job, workers=2),
        },
        must=Target(2),
        aim=Target(3),
    )


def ppo_envpool() -> Workload:
    one_pool = "env.backend=envpool actors.groups=1 env.kwargs.num_threads=1"
    return Workload(
        {
            "asyncrl": ours(f"{PPO} {one_pool}", CARTPOLE),
            "asyncrl, own subclass": ours(f"{OWN_PPO} {one_pool}", CARTPOLE),
            **peer(SB3, CARTPOLE, "envpool", envpool=True, seconds=4),
        },
        must=Target(3),
        aim=Target(5),
        rival_from="ppo-cartpole",
    )


PRESET = "algo=ppo env=cartpole run.log_seconds=0"


def ppo_solve() -> Workload:
    job = Job(100_000, envs=16, minibatch=256, lr=2e-3, anneal_lr=True)
    zoo = Job(100_000, envs=8, minibatch=256, epochs=20, gamma=0.98, gae_lambda=0.8)
    zoo = replace(zoo, anneal_lr=True, anneal_clip=True)
    return Workload(
        {
            "asyncrl": ours(PRESET, job),
            **peer(SB3, job),
            **peer(SB3, zoo, ZOO, until_solved=True),
            **peer("Sample Factory", job),
            **peer("Tianshou", job),
            **peer("TorchRL", job),
            **peer("RLlib", job),
        },
        must=Target(0.7),
        aim=Target(0.4),
        figure="solved",
        seeds=5,
        timeout=120,
    )


PONG = Job(3072, env="Pong-v5", envpool=True, envs=16, rollout=64, minibatch=256, lr=5e-4)
PONG = replace(PONG, entropy=0.01, threads=2)


def ppo_pong() -> Workload:
    ale = replace(PONG, steps=2048, env="ale_py:PongNoFrameskip-v4", envpool=False)
    parts = ["ceiling.py", *map(str, (PONG.envs, PONG.minibatch, PONG.epochs))]
    return Workload(
        {
            "asyncrl": ours(f"{shape(PONG)} env=pong eval.every=null", replace(PONG, steps=5120)),
            **peer(SB3, PONG),
            **peer("Sample Factory", PONG, seconds=4),
            **peer("Tianshou", PONG, seconds=4),
            **peer("TorchRL", PONG, seconds=4),
            **peer("RLlib", ale, "ale-py"),
            CEILING: lambda _, timeout: sides.script(parts, timeout),
        },
        must=Target(1.5),
        aim=Target(0.95, CEILING),
    )


SLOW = f"{shape(CARTPOLE)} algo.max_lag=3"
ASYNC_SLOW = f"{SLOW} env=bench_envs.AsyncSlowCartPole"


def ppo_slow() -> Workload:
    job, ideal = Job(30_720, warm_up=4096), CARTPOLE.envs / MEAN_WAIT
    blocking = f"{SLOW} env=bench_envs.SlowCartPole env.threads=true"
    return Workload(
        {
            "asyncrl, async env": ours(ASYNC_SLOW, job),
            "asyncrl, blocking env in threads": ours(blocking, job),
            **peer(SB3, Job(4096, env="slow", workers=CARTPOLE.envs)),
        },
        must=Target(0.8, f"the ideal {ideal:,.0f} steps/s", ideal),
        aim=Target(0.95, f"the ideal {ideal:,.0f} steps/s", ideal),
    )


def gpu_pong() -> Workload:
    job = replace(PONG, steps=500_000, seconds=30, envs=128, device="cuda")
    gpu = "env=pong device=cuda inference=server eval.every=null"
    return Workload(
        {
            "asyncrl, PPO": ours(f"{shape(job)} {gpu}", job),
            "asyncrl, IMPALA": ours(f"algo=impala actors.loops={job.envs} {gpu}", job),
            **peer(SB3, job),
            **peer("Sample Factory", job, workers=2),
        },
        must=Target(2, SB3),
        aim=Target(1, "Sample Factory"),
        timeout=300,
    )


class Layout(NamedTuple):
    env: str
    processes: int
    loops: int

    def __str__(self) -> str:
        return f"{self.env}, {self.processes} x {self.loops}"


SCALING_ENVS = {"CartPole": PPO, "slow CartPole": f"{ASYNC_SLOW} algo.max_lag=15"}
LAYOUTS = [
    *(Layout("CartPole", 1, loops) for loops in (1, 4, 16, 64, 256)),
    *(Layout("CartPole", processes, 4) for processes in (2, 4)),
    *(Layout("slow CartPole", 1, loops) for loops in (64, 256)),
    *(Layout("slow CartPole", processes, 64) for processes in (2, 4)),
]


def scaling() -> Workload:
    def side(env: str, processes: int, loops: int) -> Side:
        # Fragments begin together, so the first from every env come as one burst.
        warm_up = max(processes * loops * CARTPOLE.rollout, CARTPOLE.batch)
        job = Job(10**9, seconds=4 if env == "CartPole" else 8, warm_up=warm_up)
        layout = f"actors.processes={processes} actors.loops={loops}"
        return ours(f"{SCALING_ENVS[env]} {layout} run.log_seconds=0", job)

    return Workload({str(layout): side(*layout) for layout in LAYOUTS})


def lag() -> Workload:
    settings = [f"algo.max_lag={lag}" for lag in (0, 1, 4, 16)]
    return Workload({x: ours(f"{PRESET} {x}", Job(60_000)) for x in settings}, seeds=5)


class Task(NamedTuple):
    algorithm: str
    env: str
    steps: int
    zoo: float
    """The score that RL Baselines3 Zoo publishes."""
    others: str = ""

    def __str__(self) -> str:
        return f"{self.algorithm.upper()} on `{self.env}`"


TASKS = {
    "scores": [
        Task("ppo", "cartpole", 100_000, 500),
        Task("dqn", "cartpole", 50_000, 500),
        Task("ppo", "pendulum", 100_000, -172),
    ],
    "scores-long": [
        Task("sac", "pendulum", 20_000, -155),
        Task("ddpg", "pendulum", 20_000, -155),
        Task("dqn", "acrobot", 100_000, -77, "CleanRL -92"),
        Task("ppo", "acrobot", 1_000_000, -74, "CleanRL -86"),
        Task("ppo", "halfcheetah", 1_000_000, 5819, "CleanRL 1,443"),
        Task("sac", "halfcheetah", 1_000_000, 9535, "Tianshou 12,139"),
        Task("td3", "halfcheetah", 1_000_000, 9656),
        Task("ppo", "pong", 10_000_000, 21.0, "CleanRL 20.4"),
        Task("dqn", "pong", 10_000_000, 20.6),
    ],
}


def scores(tasks: list[Task], timeout: float) -> Workload:
    def side(task: Task) -> Side:
        only_at_the_end = f"eval.every={2 * task.steps} eval.episodes=20"
        return ours(f"algo={task.algorithm} env={task.env} {only_at_the_end}", Job(task.steps))

    return Workload({str(task): side(task) for task in tasks}, seeds=5, timeout=timeout)


def alone(*command: str, runs: int, isolated: bool = False) -> Workload:
    """A script that repeats its own measurements."""
    return Workload(
        {"asyncrl": lambda _, timeout: sides.script(list(command), timeout, isolated)},
        seeds=runs,
        timeout=240,
    )


WORKLOADS = {
    "ppo-cartpole": ppo_cartpole(),
    "ppo-envpool": ppo_envpool(),
    "ppo-pong": ppo_pong(),
    "ppo-slow": ppo_slow(),
    "sac-cheetah": sac_cheetah(),
    "replay": alone("replay.py", runs=1),
    "rpc": alone("rpc.py", runs=5),
    "rpc-moolib": alone("rpc.py", "moolib", runs=5, isolated=True),  # It listens everywhere.
    "ppo-solve": ppo_solve(),
    "lag": lag(),
    "scaling": scaling(),
    "scores": scores(TASKS["scores"], 300),
    "gpu-pong": gpu_pong(),
    "scores-long": scores(TASKS["scores-long"], 24 * 3600),
}
BY_NAME_ONLY = ("scores-long",)
