"""Works out what a large run would need, by multiplying the costs that `scale.py` has measured."""

import math

from scale_cases import BATCH, LONG, LONG_ROLLOUT, ROLLOUT, SHARDS, Case, Result

ACTORS, STEPS_PER_ACTOR, GPUS, EPOCHS = 1000, 50, 8, 4
HOST_CORES = 64
LOAD = 0.5
"""The share of each core, and of each thread that cannot be split, that the plan uses."""


def fragment_microseconds(results: dict[str, Result]) -> float:
    """The time of the learner's event loop for a fragment's ticket and messages, not its steps."""
    short, long = results[Case(LONG.algo, LONG.actors, LONG.hosts).name], results[LONG.name]
    return (_event_loop(short) - _event_loop(long)) / (1 / ROLLOUT - 1 / LONG_ROLLOUT)


def estimate(results: dict[str, Result]) -> list[list[str]]:
    """Each row has a need, the measured cost that it comes from, and its size."""
    long, wide = results[LONG.name], results[Case("ppo", 256, 8).name]
    rate, fragment = ACTORS * STEPS_PER_ACTOR, fragment_microseconds(results)
    fragments, versions = rate / LONG_ROLLOUT, STEPS_PER_ACTOR / LONG_ROLLOUT

    acting = long.costs["actor"].cpu * LONG.actors / long.collected
    hosts = math.ceil(acting * rate / 1e6 / LOAD / HOST_CORES)
    actor_megabytes = results[Case("ppo", 256, 1).name].costs["actor"].megabytes

    step_bytes = long.costs["learner"].received / long.collected
    into_rank, gigabits = step_bytes * rate / GPUS, step_bytes * rate * 8 / 1e9
    weights = long.model_bytes * hosts * versions
    on_the_wire = (wide.links[0].sent + wide.links[0].received) / BATCH
    nanoseconds = wide.costs["learner"].network * 1e3 / on_the_wire

    own_steps = _event_loop(long)
    loop = (own_steps * rate / GPUS + fragment * fragments * (GPUS - 1) / GPUS) / 1e6

    shards = [x for name, x in results[SHARDS.name].costs.items() if name.startswith("replay")]
    in_shards = max(sum(x.event_loop for x in shards), sum(x.network for x in shards))
    samples = results[SHARDS.name].costs["learner"].received
    sampled = samples * rate / GPUS
    return [
        [
            "cores for actors",
            f"{acting:,.0f} µs a step",
            f"{acting * rate / 1e6:,.0f} busy, or {hosts} hosts of {HOST_CORES}",
        ],
        [
            "memory for actors",
            f"{actor_megabytes:,.0f} MB each",
            f"{actor_megabytes * ACTORS / hosts / 1e3:,.1f} GB on each host",
        ],
        [
            "fragments",
            f"{step_bytes / 1e3:,.1f} KB a step",
            f"{into_rank / 1e6:,.0f} MB/s to each rank, {gigabits:,.0f} Gbit/s in all",
        ],
        [
            "weights",
            f"{long.model_bytes / 1e6:.1f} MB a host",
            f"{weights / 1e6:,.0f} MB/s from rank 0",
        ],
        [
            "rank 0's network thread",
            f"{nanoseconds:.1f} ns a byte",
            f"{nanoseconds * (into_rank + weights) / 1e9:.0%} busy",
        ],
        [
            "rank 0's event loop",
            f"{own_steps:,.0f} µs for a step of its own, {fragment:,.0f} µs for any fragment",
            f"{loop:.0%} busy. Tickets alone fill it at {1e6 / fragment:,.0f} fragments/s",
        ],
        ["each GPU, for PPO", "not measured", f"{rate * EPOCHS / GPUS:,.0f} samples/s"],
        [
            "`replay.shards`, for DQN",
            f"{in_shards:,.0f} µs a step",
            f"{math.ceil(in_shards * rate / 1e6 / LOAD)}",
        ],
        [
            "samples from shards, for DQN",
            f"{samples / 1e3:,.0f} KB a step",
            f"{sampled / 1e6:,.0f} MB/s to each rank, whose network thread would be "
            f"{nanoseconds * sampled / 1e9:.0%} busy",
        ],
    ]


def _event_loop(result: Result) -> float:
    """The learner's microseconds for each step that the actors took."""
    return result.costs["learner"].event_loop / result.collected
