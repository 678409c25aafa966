import asyncio
import random
from collections import Counter

from hypothesis import given, settings
from hypothesis import strategies as st

from asyncrl.records import Label, Ticket
from asyncrl.replay.admission import FirstCome
from asyncrl.replay.fragments import Fragment
from asyncrl.replay.schedule import InTurn, Schedule


async def simulate(per_batch, max_lag, delays, learner_delay, batches=30):
    """Loops that each take about `delays[i]` passes of the event loop for a fragment."""
    queue, chance = FirstCome(per_batch, max_lag), random.Random(0)
    started, trained, lags, backlog = Counter(), Counter(), [], []

    async def pause(passes):
        for _ in range(chance.randint(0, 2 * passes)):
            await asyncio.sleep(0)

    async def loop(number):
        while True:
            [[ticket]] = await queue.admit([number], "actor")
            started[number] += 1
            backlog.append(started.total() - trained.total())
            await pause(delays[number])
            queue.put([Fragment(Label(number, ticket.version, []), None)], "actor")

    loops = [asyncio.create_task(loop(number)) for number in range(len(delays))]
    for _ in range(batches):
        batch = await asyncio.wait_for(queue.get(), 10)
        assert len(batch) == per_batch
        lags += [queue.version - fragment.label.version for fragment in batch]
        await pause(learner_delay)
        trained.update(fragment.label.loop for fragment in batch)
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
        queue = FirstCome(8, 0)
        assert await queue.admit([0] * 32, "actor") == [[Ticket(0)]] * 8
        asks = asyncio.gather(queue.admit([0] * 32, "actor"), queue.admit([0] * 32, "actor"))
        await asyncio.sleep(0)
        queue.advance()
        return await asks

    assert asyncio.run(scenario()) == [[[Ticket(1)]] * 4] * 2


def test_in_turn_a_replacement_gets_the_tickets_that_a_dead_actor_did_not_use():
    async def scenario():
        admission = InTurn(Schedule(loops=2, per_batch=2, max_lag=1, first_version=5), 1)
        first, second = await admission.admit([0, 1], "actor")
        admission.put([Fragment(Label(1, second[0].version, [], 0), "b")], "actor")
        admission.dismiss("actor")
        again = await admission.admit([0, 1], "actor")
        assert again[0] == first and again[1][:-1] == second[1:]
        admission.put([Fragment(Label(0, first[0].version, [], 0), "a")], "actor")
        return first[:3], [fragment.steps for fragment in await admission.get()]

    assert asyncio.run(scenario()) == ([Ticket(5, 0), Ticket(5, 1), Ticket(6, 2)], ["a", "b"])
