import asyncio
import random
from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from asyncrl.replay.fragments import Fragment
from asyncrl.replay.queue import FragmentQueue


async def simulate(per_batch, max_lag, delays, learner_delay, batches=30):
    """Loops that each take about `delays[i]` passes of the event loop for a fragment."""
    queue, chance = FragmentQueue(per_batch, max_lag), random.Random(0)
    started, trained, lags, backlog = Counter(), Counter(), [], []

    async def pause(passes):
        for _ in range(chance.randint(0, 2 * passes)):
            await asyncio.sleep(0)

    async def loop(number):
        while True:
            ticket, _ = await queue.admit(1)
            started[number] += 1
            backlog.append(started.total() - trained.total())
            await pause(delays[number])
            queue.put([Fragment(ticket, [], None, range(number, number + 1))])

    loops = [asyncio.create_task(loop(number)) for number in range(len(delays))]
    for _ in range(batches):
        batch = await asyncio.wait_for(queue.get(), 10)
        assert len(batch) == per_batch
        lags += [queue.version - fragment.ticket for fragment in batch]
        await pause(learner_delay)
        trained.update(fragment.columns.start for fragment in batch)
        queue.advance()
    for task in loops:
        task.cancel()
    return started, trained, lags, backlog


@settings(max_examples=150)
@given(
    per_batch=st.integers(1, 6),
    max_lag=st.integers(0, 3),
    delays=st.lists(st.sampled_from([0, 1, 5, 40]), min_size=1, max_size=12),
    learner_delay=st.sampled_from([0, 30]),
)
def test_lag_and_backlog_are_bounded_and_every_loop_gets_turns(
    per_batch, max_lag, delays, learner_delay
):
    _, trained, lags, backlog = asyncio.run(simulate(per_batch, max_lag, delays, learner_delay))
    assert max(lags) <= max_lag
    assert max(backlog) <= per_batch * (max_lag + 1)
    assert len(trained) == len(delays)


def test_a_batch_does_not_wait_for_a_straggler_that_is_within_the_bound():
    _, trained, _, _ = asyncio.run(simulate(4, 3, [1, 1, 1, 50], 0))
    assert trained[0] > 2 * trained[3]


def test_free_places_are_shared_between_actors():
    async def scenario():
        queue = FragmentQueue(8, 0)
        assert await queue.admit(32) == (0, 8)
        asks = asyncio.gather(queue.admit(32), queue.admit(32))
        await asyncio.sleep(0)
        queue.advance()
        return await asks

    assert asyncio.run(scenario()) == [(1, 4), (1, 4)]
