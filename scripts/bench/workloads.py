"""What each side of each workload runs, and the targets. The first side is the one that counts."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import bench_language
import sides
from bench_envs import BUSY_SECONDS, MEAN_WAIT
from job import Job
from turns import Entrant

from asyncrl.compute.precision import cpu_has_bf16

Side = Callable[[int, float], sides.Figures]
"""Takes a seed and a time-out."""
FASTEST = "the fastest peer"
SB3, CEILING = "Stable-Baselines3", "the ceiling"
SUBCLASS, STOCK = "asyncrl, subclass", "asyncrl, stock"
FLOAT32 = "asyncrl, subclass, float32"
ADDRESS, NO_ADDRESS = "asyncrl, through the address", "asyncrl, no address"
FULL_SECONDS = 30
SECONDS = float(os.environ.get("BENCH_SECONDS", FULL_SECONDS))
"""How long a side is timed for. A shorter time makes a rehearsal, which is not published."""


class Target(NamedTuple):
    ratio: float
    of: str = FASTEST
    """Or the start of some sides' names, another workload, or a description of `value`."""
    value: float | None = None
    otherwise: "Target | None" = None
    """Meeting this one will do as well."""


class Rivals(NamedTuple):
    """Of the candidates, those that were fastest in `source` run. Ratios are only to them."""

    source: str
    candidates: dict[str, Side]


class Workload(NamedTuple):
    sides: dict[str, Side] | dict[str, Entrant]
    must: Target | None = None
    aim: Target | None = None
    figure: str = "steps_per_second"
    seeds: int = 3
    timeout: float = 120
    margin: float = 0.1
    """A peer gets more than one seed if its first is within this share of the fastest peer's."""
    once: tuple[str, ...] = ()
    """Sides that get one seed, however fast they are."""
    beside: tuple[str, ...] = ()
    """Sides that get a row of their own in the table, and no target."""
    rivals: Rivals | None = None
    must_with_bf16: Target | None = None
    """On a CPU that has bf16. The side in float32 is then held to `must`."""


def ours(overrides: str, job: Job) -> Side:
    return partial(sides.asyncrl, overrides, job)


def subclassed(algorithm: str) -> str:
    name = "AlphaZero" if algorithm == "alphazero" else algorithm.upper()
    return f"algo=bench_algorithms.Penalised{name}"


def subclass_and_stock(overrides: str, job: Job) -> dict[str, Side]:
    return {
        SUBCLASS: ours(f"{subclassed(job.algorithm)} {overrides}", job),
        STOCK: ours(f"algo={job.algorithm} {overrides}", job),
    }


def in_float32(overrides: str, job: Job) -> dict[str, Side]:
    """The peers compute in float32, so that stands beside a default of bf16."""
    side = ours(f"{subclassed(job.algorithm)} {overrides} precision=float32", job)
    return {FLOAT32: side} if cpu_has_bf16() else {}


def peer(name: str, job: Job, note: str = "", **changes: object) -> dict[str, Side]:
    job = replace(job, **changes)
    layout = [count(n, noun) for n, noun in ((job.threads, "thread"), (job.workers, "worker")) if n]
    return {", ".join(filter(None, [name, *layout, note])): partial(sides.peer, name, job)}


def ceiling(*arguments: object) -> dict[str, Side]:
    command = ["ceiling.py", *map(str, arguments)]
    return {CEILING: lambda _, timeout: sides.script(command, timeout)}


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def shape(job: Job) -> str:
    """The job's work for each step, as overrides of asyncrl's PPO."""
    return (
        f"actors.loops={job.envs} algo.rollout={job.rollout} algo.batch_size={job.batch} "
        f"algo.minibatch_size={job.minibatch} algo.epochs={job.epochs}"
    )


CARTPOLE = Job(seconds=SECONDS, warm_up=3 * 2048)
ON_CARTPOLE = f"{shape(CARTPOLE)} env.id=CartPole-v1"
CARTPOLE_PEERS = {
    **peer(SB3, CARTPOLE),
    **peer("SBX", CARTPOLE, threads=0),
    **peer("Sample Factory", CARTPOLE),
    **peer("Sample Factory", CARTPOLE, workers=1),
    **peer("Tianshou", CARTPOLE),
    **peer("TorchRL", CARTPOLE),
    **peer("RLlib", CARTPOLE),
}


def ppo_cartpole() -> Workload:
    shaped = f"{subclassed('ppo')} {ON_CARTPOLE} loop=bench_loops.ShapedLoop"
    own_loop = {"asyncrl, own Loop": ours(shaped, CARTPOLE)}
    return Workload(
        subclass_and_stock(ON_CARTPOLE, CARTPOLE) | own_loop | CARTPOLE_PEERS,
        must=Target(2),
        aim=Target(3),
        once=(*own_loop,),
    )


def ppo_pendulum() -> Workload:
    job = replace(CARTPOLE, env="Pendulum-v1")
    return Workload(
        subclass_and_stock(f"{shape(job)} env.id={job.env}", job) | peer("RLtools", job, threads=0),
        must=Target(1.1, "RLtools"),
        aim=Target(1.5, "RLtools"),
    )


def overlap() -> Workload:
    def side(algorithm: str, more: str = "") -> Side:
        work = f"{shape(CARTPOLE)} env=bench_envs.BusyCartPole inference=server"
        return ours(f"algo=bench_algorithms.{algorithm} {work} {more}", CARTPOLE)

    in_turn = {"asyncrl, in turn": side("PenalisedSleepingPPO", "actors.groups=1")}
    allowed = f"the envs' {1 / BUSY_SECONDS:,.0f} steps/s", 1 / BUSY_SECONDS
    return Workload(
        {SUBCLASS: side("PenalisedSleepingPPO"), STOCK: side("SleepingPPO"), **in_turn},
        must=Target(0.9, *allowed),
        aim=Target(0.97, *allowed),
        once=(*in_turn,),
        beside=(*in_turn,),
    )


def ppo_envpool() -> Workload:
    one_pool = "env.backend=envpool actors.groups=1 env.kwargs.num_threads=1"
    tensors = f"{subclassed('ppo')} {shape(CARTPOLE)} env=bench_tensor_env.TensorCartPole"
    others = {
        "asyncrl, env of tensors": ours(tensors, CARTPOLE),
        **peer(SB3, CARTPOLE, "envpool", envpool=True),
    }
    return Workload(
        subclass_and_stock(f"{ON_CARTPOLE} {one_pool}", CARTPOLE)
        | peer("Rejax", CARTPOLE, threads=0, warm_up=100_000)  # Its first two calls compile.
        | others,
        must=Target(1, "Rejax"),
        aim=Target(2, "Rejax"),
        once=(*others,),
        beside=(*others,),
    )


def ppo_recurrent() -> Workload:
    return Workload(
        subclass_and_stock(f"{ON_CARTPOLE} model.recurrent=true", CARTPOLE)
        | peer("sb3-contrib", CARTPOLE),
        must=Target(3, "sb3-contrib"),
        aim=Target(1 / 3, "ppo-cartpole"),
    )


SLOW = f"{shape(CARTPOLE)} algo.max_lag=3"
ASYNC_SLOW = f"{SLOW} env=bench_envs.AsyncSlowCartPole"


def ppo_slow() -> Workload:
    # The lag bound lets four batches pile up while the learner starts or compiles.
    job, ideal = replace(CARTPOLE, warm_up=5 * CARTPOLE.batch), CARTPOLE.envs / MEAN_WAIT
    blocking = f"{subclassed('ppo')} {SLOW} env=bench_envs.SlowCartPole env.threads=true"
    others = {
        "asyncrl, blocking env in threads": ours(blocking, job),
        **peer(SB3, job, env="slow", workers=job.envs, warm_up=1),
    }
    return Workload(
        subclass_and_stock(ASYNC_SLOW, job) | others,
        must=Target(0.95, f"the ideal {ideal:,.0f} steps/s", ideal),
        aim=Target(0.99, f"the ideal {ideal:,.0f} steps/s", ideal),
        once=(*others,),
    )


PRESET = "env=cartpole run.log_seconds=0"


def ppo_solve() -> Workload:
    job = Job(100_000, until_solved=True, envs=16, minibatch=256, lr=2e-3, anneal_lr=True)
    zoo = Job(100_000, envs=8, minibatch=256, epochs=20, gamma=0.98, gae_lambda=0.8)
    zoo = replace(zoo, until_solved=True, anneal_lr=True, anneal_clip=True)
    return Workload(
        {
            **subclass_and_stock(PRESET, job),
            **peer(SB3, job),
            **peer(SB3, zoo, "Zoo's settings"),
            **peer("SBX", job, threads=0),
            **peer("Sample Factory", job),
            **peer("Tianshou", job),
            **peer("TorchRL", job),
            **peer("RLlib", job),
        },
        must=Target(0.5),
        aim=Target(0.3),
        figure="solved",
        seeds=5,
        margin=1.0,  # One side's time to solve can double from seed to seed.
    )


PONG = Job(seconds=SECONDS, env="Pong-v5", envpool=True, envs=16, rollout=64, minibatch=256)
PONG = replace(PONG, lr=5e-4, entropy=0.01, threads=2)


def on_atari(game: str, job: Job = PONG) -> str:
    return f"{shape(job)} env={game.lower()} eval.every=null"


def ppo_atari(game: str, peers_from: str | None = None) -> Workload:
    job = replace(PONG, env=f"{game}-v5")
    peers = {
        **peer(SB3, job),
        **peer("Sample Factory", job),
        **peer("Tianshou", job),
        **peer("TorchRL", job),
        **peer("RLlib", job, "ale-py", env=f"ale_py:{game}NoFrameskip-v4", envpool=False),
    }
    return Workload(
        subclass_and_stock(on_atari(game), job)
        | in_float32(on_atari(game), job)
        | ceiling("convolutions", job.envs, job.minibatch, job.epochs)
        | ({} if peers_from else peers),
        must=Target(1.5),
        must_with_bf16=Target(2.5),
        once=(STOCK, FLOAT32, CEILING),
        aim=Target(0.8, CEILING),
        rivals=Rivals(peers_from, peers) if peers_from else None,
    )


CHEETAH = Job(seconds=SECONDS, warm_up=200, algorithm="sac", env="HalfCheetah-v5", envs=1)
CHEETAH = replace(CHEETAH, rollout=1, minibatch=256, lr=3e-4, learning_starts=100, threads=2)
ON_CHEETAH = f"env.id={CHEETAH.env} actors.loops=1 algo.learning_starts={CHEETAH.learning_starts}"


def sac_cheetah() -> Workload:
    return Workload(
        {
            **subclass_and_stock(ON_CHEETAH, CHEETAH),
            **in_float32(ON_CHEETAH, CHEETAH),
            **ceiling("products", CHEETAH.minibatch),
            **peer("SBX", CHEETAH, threads=0),
            **peer(SB3, CHEETAH),
            **peer("Tianshou", CHEETAH),
            **peer("TorchRL", CHEETAH),
            **peer("RLlib", CHEETAH, warm_up=120),
        },
        must=Target(1.2),
        must_with_bf16=Target(2),
        once=(STOCK, FLOAT32, CEILING),
        aim=Target(0.8, CEILING),
    )


def on_language(tool: bool) -> tuple[str, Job, Job]:
    """The overrides and the job of asyncrl, and the job of its peers."""
    task, lag = bench_language, 3 if tool else 1
    job = Job(seconds=60, warm_up=1, algorithm="grpo", model=task.MODEL, tool=tool, lr=1e-4)
    job = replace(job, envs=32, rollout=1, minibatch=16, threads=2)
    overrides = (
        f"model.pretrained={task.MODEL} model.lora_rank={task.RANK} model.lora_alpha={task.ALPHA} "
        f"env.factory=bench_language.make +env.kwargs.tool={tool} run.log_seconds=0 "
        f"algo.batch_size={job.batch} algo.group_size={task.GROUP} algo.lr={job.lr} "
        f"algo.max_reply_tokens={task.REPLY_TOKENS} algo.max_lag={lag} "
        f"actors.loops={(lag + 1) * job.batch}"
    )
    # The batches that were admitted at the start come together, and would pass for speed.
    backlog = (lag + 1) * job.batch * task.REPLY_TOKENS
    return overrides, replace(job, warm_up=backlog), job


def grpo(tool: bool) -> Workload:
    overrides, own_job, job = on_language(tool)
    peers = peer("TRL", job) | peer("TRL", job, "continuous batching", continuous=True)
    return Workload(
        subclass_and_stock(overrides, own_job) | ({} if tool else peers),
        rivals=Rivals("grpo", peers) if tool else None,
        must=Target(3 if tool else 2),
        aim=Target(6 if tool else 4),
        timeout=300,
        margin=0,
        once=(STOCK,),
    )


def grpo_address() -> Workload:
    overrides, job, _ = on_language(tool=False)
    direct = f"{subclassed('grpo')} {overrides}"
    through = f"{direct} loop=bench_agent.ThroughAddress"
    return Workload({ADDRESS: ours(through, job), NO_ADDRESS: ours(direct, job)}, timeout=300)


def search() -> Workload:
    """The peer has a layer of 256 and one more for each head, which side by side are our 512."""
    job = Job(seconds=SECONDS, algorithm="alphazero", env="connect_four", simulations=32)
    job = replace(job, minibatch=256, epochs=8)
    overrides = (
        f"env.backend=openspiel env.id={job.env} model.hidden=[256,512] run.log_seconds=0 "
        f"algo.simulations={job.simulations} algo.batch_size={job.minibatch} algo.lr={job.lr} "
        f"algo.updates_per_step={job.epochs / job.minibatch} algo.channels=[]"
    )
    # The rounds that were admitted at the start come together, and would pass for speed.
    return Workload(
        subclass_and_stock(overrides, replace(job, warm_up=16_384))
        | peer("OpenSpiel", job, threads=0, workers=2),
        must=Target(3, "OpenSpiel"),
        aim=Target(10, "OpenSpiel"),
        timeout=300,
        once=(STOCK,),
    )


MEMORY = {
    "ppo-cartpole": (ON_CARTPOLE, CARTPOLE),
    "ppo-pong": (on_atari("Pong"), PONG),
    "sac-cheetah": (ON_CHEETAH, CHEETAH),
}


def repeating_side(name: str, repeatable: bool) -> str:
    return f"{name}, repeatable={str(repeatable).lower()}"


def repeating() -> Workload:
    return Workload(
        {
            repeating_side(name, x): ours(
                f"{subclassed(job.algorithm)} {overrides} repeatable={x}", job
            )
            for name, (overrides, job) in MEMORY.items()
            for x in (True, False)
        }
    )


def memory_side(source: str, compiled: bool) -> str:
    return f"asyncrl, {source}, compile={str(compiled).lower()}"


def memory() -> Workload:
    runs: dict[str, Side] = {}
    for source, (overrides, whole) in MEMORY.items():
        job = replace(whole, seconds=min(SECONDS, 10))
        for compiled in (False, True):
            settings = f"{subclassed(job.algorithm)} {overrides} compile={compiled}"
            runs[memory_side(source, compiled)] = ours(settings, job)
        runs[f"{SB3}, {source}"] = partial(sides.peer, SB3, job)
    return Workload(runs, figure="megabytes", seeds=1)


LEANRL, ENVS_ALONE = "LeanRL", "the envs alone"


def on_a_gpu(overrides: str, job: Job, must: Target, aim: Target, **peers: str) -> Workload:
    """gpu.py runs these, and times each side as often as the workload has seeds."""
    scripts = {LEANRL: "peer_leanrl.py", **peers, ENVS_ALONE: "envs_alone.py"}
    entrants = {
        SUBCLASS: Entrant(job, overrides=f"{subclassed(job.algorithm)} {overrides}"),
        STOCK: Entrant(job, overrides=f"algo={job.algorithm} {overrides}"),
        **{name: Entrant(job, script) for name, script in scripts.items()},
    }
    return Workload(entrants, must, aim, once=(ENVS_ALONE,))


def gpu_sac() -> Workload:
    job = replace(CHEETAH, warm_up=1000)
    return on_a_gpu(ON_CHEETAH, job, Target(2), Target(4), SBX="peer_sbx.py")


def gpu_pong(envs: int, aim: Target) -> Workload:
    job = replace(PONG, envs=envs)
    job = replace(job, minibatch=job.batch // 4, warm_up=5 * job.batch)
    return on_a_gpu(on_atari("Pong", job), job, Target(1.2, LEANRL), aim)


def alone(*command: str, runs: int, isolated: bool = False) -> Workload:
    """A script that repeats its own measurements."""
    return Workload(
        {"asyncrl": lambda _, timeout: sides.script(list(command), timeout, isolated)},
        seeds=runs,
        timeout=240,
    )


WORKLOADS = {
    "ppo-cartpole": ppo_cartpole(),
    "ppo-pendulum": ppo_pendulum(),
    "overlap": overlap(),
    "ppo-envpool": ppo_envpool(),
    "ppo-recurrent": ppo_recurrent(),
    "ppo-slow": ppo_slow(),
    "ppo-pong": ppo_atari("Pong"),
    "ppo-breakout": ppo_atari("Breakout", peers_from="ppo-pong"),
    "sac-cheetah": sac_cheetah(),
    "grpo": grpo(tool=False),
    "grpo-tool": grpo(tool=True),
    "grpo-address": grpo_address(),
    "search": search(),
    "repeatable": repeating(),
    "memory": memory(),
    "replay": alone("replay.py", runs=1),
    "rpc": alone("rpc.py", runs=5),
    "rpc-moolib": alone("rpc.py", "moolib", runs=5, isolated=True),  # It listens everywhere.
    "ppo-solve": ppo_solve(),
    "gpu-sac": gpu_sac(),
    "gpu-pong": gpu_pong(16, aim=Target(2, LEANRL)),
    "gpu-pong-wide": gpu_pong(128, aim=Target(2, LEANRL, otherwise=Target(0.9, ENVS_ALONE))),
}
ON_A_GPU = "gpu-sac", "gpu-pong", "gpu-pong-wide"
