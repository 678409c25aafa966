import asyncio

import pytest

import asyncrl
from tests.probes import counted


async def write(replay):
    for _ in range(50):
        await replay.insert(counted(4))


async def read(replay):
    leads = []
    for _ in range(95):
        batch = await replay.sample(12, beta=0.5)
        await replay.update_priorities(batch["id"], batch["reward"])
        info = await replay.info()
        leads.append(info["inserted"] - 20 - info["sampled"] / 3)
    return leads


@pytest.mark.parametrize("launcher", ["inline", "local"])
def test_a_replay_server_holds_its_ratio_between_processes(launcher):
    program = asyncrl.Program()
    settings = {"alpha": 0.6, "min_size": 20, "samples_per_insert": 3, "slack": 8}
    replay = program.serve("replay", asyncrl.Replay, 100, **settings)
    program.spawn("writers", write, replay, replicas=2)
    program.spawn("reader", read, replay)
    (leads,) = program.run(launcher)["reader"]
    assert min(leads) >= 0 and max(leads) <= 8


def test_a_cleared_replay_waits_and_then_samples_again():
    async def main():
        replay = asyncrl.Replay(10, min_size=2)
        await replay.insert(counted(2))
        await replay.clear()
        waiting = asyncio.ensure_future(replay.sample(5))
        await replay.insert(counted(1, start=7))
        await asyncio.sleep(0)
        assert not waiting.done()
        await replay.insert(counted(1, start=7))
        return await waiting

    assert asyncio.run(main())["obs"].ravel().tolist() == [7] * 5


def test_settings_that_would_deadlock_are_refused():
    with pytest.raises(asyncrl.ConfigError, match="min_size=11 is more than capacity=10"):
        asyncrl.Replay(10, min_size=11)
    with pytest.raises(asyncrl.ConfigError, match="samples_per_insert=0"):
        asyncrl.Replay(10, samples_per_insert=0)

    async def main():
        replay = asyncrl.Replay(100, samples_per_insert=2, slack=10)
        await replay.insert(counted(6))
        await replay.sample(10)

    with pytest.raises(ValueError, match="Raise it to 11 or more"):
        asyncio.run(main())
