"""The cost of prioritized replay at two sizes, and its bytes for a step of real Pong."""

import json
import statistics
import time
from collections.abc import Callable
from typing import Any

import envpool
import numpy as np

from asyncrl.replay.buffer import Buffer

SIZES = 100_000, 1_000_000
RANDOM = np.random.default_rng(0)


def steps(time: int, width: int) -> dict[str, np.ndarray]:
    """Of HalfCheetah's shapes."""
    obs, never = RANDOM.normal(size=(time + 1, width, 17)), np.zeros((time, width), bool)
    return {
        "obs": obs[:-1],
        "action": np.zeros((time, width, 6), np.float32),
        "reward": np.ones((time, width), np.float32),
        "next_obs": obs[1:],
        "terminated": never,
        "truncated": never,
    }


def calls(capacity: int) -> dict[str, Callable[[], Any]]:
    buffer, fragment = Buffer(capacity, n_step=3, alpha=0.6), steps(8, 8)
    while len(buffer) < capacity:
        buffer.insert(steps(1000, 10))
    buffer.update_priorities(np.arange(capacity), RANDOM.exponential(size=capacity))

    def update() -> None:
        buffer.update_priorities(next(ids), priorities)

    ids, priorities = iter(buffer.sample(2000, 256).id), RANDOM.exponential(size=256)
    return {
        "sample 256": lambda: buffer.sample(256, beta=0.4),
        "update 256 priorities": update,
        "insert 64": lambda: buffer.insert(fragment),
    }


def microseconds(call: Callable[[], Any], repeats: int = 200) -> float:
    began = time.perf_counter()
    for _ in range(repeats):
        call()
    return (time.perf_counter() - began) / repeats * 1e6


def bytes_per_atari_step(capacity: int = 30_000) -> float:
    buffer, pool = (
        Buffer(capacity, n_step=3, alpha=0.6),
        envpool.make_gymnasium("Pong-v5", num_envs=16),
    )
    (obs, _), done = pool.reset(), np.zeros(16, bool)
    for _ in range(capacity * 11 // 160):  # A tenth more than it holds, so that the ring wraps.
        action = RANDOM.integers(6, size=16)
        next_obs, reward, terminated, truncated, _ = pool.step(action)
        step = {"obs": obs, "action": action, "reward": reward, "next_obs": next_obs}
        step |= {"terminated": terminated, "truncated": truncated, "valid": ~done}
        buffer.insert({key: array[None] for key, array in step.items()})
        obs, done = next_obs, terminated | truncated
    return buffer.nbytes / len(buffer)


def run() -> dict[str, Any]:
    sides, figures = [calls(size) for size in SIZES], {}
    for name in sides[0]:
        rounds = [[microseconds(side[name]) for side in sides] for _ in range(7)]
        figures[name] = [round(statistics.median(x), 1) for x in zip(*rounds, strict=True)]
    return {"microseconds": figures, "bytes_per_atari_step": round(bytes_per_atari_step())}


if __name__ == "__main__":
    print(json.dumps(run()))
