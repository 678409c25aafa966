"""What each side of each workload runs. The first side is the one that is held to the target."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from sides import Figures, asyncrl, sb3, sb3_sac

PEER = "Stable-Baselines3"
PPO = "algo=ppo algo.rollout=32 algo.batch_size=2048 algo.minibatch_size=512 algo.epochs=4"
CARTPOLE = f"{PPO} env.id=CartPole-v1 actors.loops=64 stop.steps=400_000"
ONE_POOL = "env.backend=envpool actors.groups=1 env.kwargs.num_threads=1"
SAC = "algo=sac env=halfcheetah algo.learning_starts=100 stop.steps=2000 eval.every=null"
SLOW = f"{PPO} actors.loops=64 algo.max_lag=3 stop.steps=60_000"


class Workload(NamedTuple):
    sides: dict[str, Callable[[int], Figures]]
    figure: str = "steps_per_second"
    repeats: int = 3


def peers(workload: str, steps: int, *threads: int) -> dict[str, Callable[[int], Figures]]:
    return {f"{PEER}, {n} thread{'s' * (n > 1)}": partial(sb3, workload, steps, n) for n in threads}


WORKLOADS = {
    "ppo-cartpole": Workload(
        {
            "asyncrl": partial(asyncrl, CARTPOLE),
            "asyncrl, overridden Loop": partial(asyncrl, f"{CARTPOLE} loop=bench_loops.ShapedLoop"),
            **peers("ppo-cartpole", 200_000, 1, 2),
        }
    ),
    "ppo-solve": Workload(
        {
            "asyncrl": partial(asyncrl, "algo=ppo env=cartpole stop.score=475 stop.window=20"),
            **peers("ppo-solve", 100_000, 1),
        },
        figure="wall",
        repeats=5,
    ),
    "ppo-envpool": Workload(
        {
            "asyncrl": partial(asyncrl, f"{CARTPOLE} {ONE_POOL}"),
            **peers("ppo-cartpole", 200_000, 1, 2),
            "on envpool, Stable-Baselines3": partial(sb3, "ppo-envpool", 200_000, 1),
        }
    ),
    "ppo-pong": Workload(
        {
            "asyncrl": partial(asyncrl, "algo=ppo env=pong stop.steps=12_288 eval.every=null"),
            **peers("ppo-pong", 4096, 2),
            "on envpool, Stable-Baselines3": partial(sb3, "ppo-pong-envpool", 4096, 2),
        }
    ),
    "sac-cheetah": Workload(
        {
            "asyncrl": partial(asyncrl, SAC),
            f"{PEER}, 1 thread": partial(sb3_sac, 2000, 100, 1),
            f"{PEER}, 2 threads": partial(sb3_sac, 2000, 100, 2),
        }
    ),
    "ppo-slow": Workload(
        {
            "asyncrl, async env": partial(asyncrl, f"{SLOW} env=bench_envs.AsyncSlowCartPole"),
            "asyncrl, blocking env in threads": partial(
                asyncrl, f"{SLOW} env=bench_envs.SlowCartPole env.threads=true"
            ),
            **peers("ppo-slow", 6000, 1),
        }
    ),
}
