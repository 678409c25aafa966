"""Which versions of the weights reach whom, and how often they cross to another machine."""

import asyncio
import gc

import hypothesis
import hypothesis.strategies as st
import pytest
import torch

import asyncrl
from asyncrl.actors.publication import Follower, Outlet, Publication, Relay, Subscription
from asyncrl.models.inference import Inference
from asyncrl.models.shared_weights import read_weights, write_weights
from asyncrl.replay.schedule import Schedule
from asyncrl.rpc import shared
from tests.probes import Counter


class Hasty(Outlet):
    """It has only its latest version, which it replaces after each answer unless it `keeps` it."""

    def __init__(self, keeps):
        super().__init__()
        self.keeps, self.chunks, self.asked = keeps, 0, 0
        self.publish(0)

    def publish(self, version):
        self.version, self.file = (
            version,
            write_weights({"w": torch.full([2 << 20], version * 1.0)}),
        )

    async def _next_publication(self, wanted):
        self.asked += 1
        if wanted.least > self.version:
            self.publish(wanted.least)
        news = Publication(self.version, self.version, {"default": self.file}, {}, [])
        if not self.keeps:
            self.publish(self.version + 1)
        return news

    async def read_chunk(self, key, offset):
        self.chunks += 1
        return await super().read_chunk(key, offset)

    @asyncrl.remote
    async def counts(self):
        gc.collect()
        return self.chunks, len(shared._held), self.asked


async def follow(outlet, times):
    follower, seen = Follower(outlet), []
    for _ in range(times):
        news = await follower.next(Subscription(0, ["default"]))
        assert read_weights(news.weights["default"])["w"].eq(news.version).all()
        seen.append(news.version)
    return seen


def test_a_version_crosses_to_a_machine_once_however_many_parts_there_want_it():
    async def work(relay, learner):
        await follow(relay, 2)
        return (await learner.counts())[0]

    program = asyncrl.Program()
    learner = program.serve("learner", Hasty, keeps=True)
    program.spawn("work", work, program.serve("relay", Relay, learner), learner, replicas=4)
    assert program.run("local")["work"] == [3] * 4  # Its 8 MiB and its header.


def test_the_learner_is_asked_for_a_version_once_however_many_parts_of_a_machine_want_it():
    async def work(relay, learner):
        seen = []
        for least in 1, 1, 2, 2, 1:
            wanted = Subscription(least, ["default"])
            each = await asyncio.gather(*(Follower(relay).next(wanted) for _ in range(4)))
            seen.append(({x.version for x in each}, (await learner.counts())[2]))
        return seen

    program = asyncrl.Program()
    learner = program.serve("learner", Hasty, keeps=True)
    program.spawn("work", work, program.serve("relay", Relay, learner), learner)
    assert program.run("inline")["work"] == [[({1}, 1), ({1}, 1), ({2}, 2), ({2}, 2), ({2}, 3)]]


@pytest.mark.parametrize("relayed", [False, True])
def test_a_version_that_is_replaced_at_once_still_arrives_and_is_then_freed(relayed):
    async def work(outlet, learner):
        return await follow(outlet, 6), (await learner.counts())[1]

    program = asyncrl.Program()
    learner = program.serve("learner", Hasty, keeps=False)
    outlet = program.serve("relay", Relay, learner) if relayed else learner
    program.spawn("work", work, outlet, learner)
    assert program.run("local")["work"] == [(list(range(6)), 2)]


def test_the_versions_that_were_lent_to_a_dead_part_are_freed_when_it_is_replaced():
    async def work(learner):
        for _ in range(6):  # Each new Follower is that of a replacement.
            await follow(learner, 1)
        return (await learner.counts())[1]

    program = asyncrl.Program()
    program.spawn("work", work, program.serve("learner", Hasty, keeps=False))
    assert program.run("local")["work"] == [2]


@hypothesis.given(*(st.integers(x, 9) for x in (1, 1, 0, 0, 0)), st.data())
def test_the_next_version_of_some_loops_is_that_of_their_next_fragment(
    loops, per_batch, lag, first, least, data
):
    schedule = Schedule(loops, per_batch, lag, first)
    start = data.draw(st.integers(0, loops - 1))
    own = range(start, data.draw(st.integers(start + 1, loops)))
    for chosen in own, None:
        numbers = (n for n in range(1000) if not chosen or n % loops in chosen)
        expected = next(x for x in map(schedule.version, numbers) if x >= least)
        assert schedule.next_version(least, chosen) == expected


@pytest.mark.parametrize("max_lag", [None, 1])
def test_an_actor_of_a_repeatable_run_is_sent_only_the_versions_that_it_acts_with(
    replay_train, monkeypatch, max_lag
):
    received, used, held = {}, {}, []
    receive, use = Inference.receive, Inference._use

    def receiving(self, version, *args):
        receive(self, version, *args)
        received.setdefault(self, []).append(version)
        held.append(len(self._versions))

    def using(self, version):
        used.setdefault(self, set()).add(version)
        use(self, version)

    monkeypatch.setattr(Inference, "receive", receiving)
    monkeypatch.setattr(Inference, "_use", using)
    settings = {"actors": {"processes": 8, "loops": 4}, "stop": {"steps": 800}}
    replay_train("dqn", env=Counter, algo={"max_lag": max_lag, "updates_per_step": 0.1}, **settings)
    assert len(received) == 8 and max(held) <= 4
    for actor, versions in received.items():
        assert len(versions) > 3 and set(versions[1:-1]) <= used[actor]


def test_an_idle_actor_of_any_other_run_is_sent_nothing(train, monkeypatch):
    class Stalling(asyncrl.Loop):
        async def run_episode(self):
            await (asyncio.Future() if self.index else super().run_episode())

    received, receive = {}, Inference.receive

    def receiving(self, version, *args):
        received.setdefault(self, []).append(version)
        receive(self, version, *args)

    monkeypatch.setattr(Inference, "receive", receiving)
    train(env=Counter, loop=Stalling, repeatable=False, actors={"processes": 2, "loops": 1})
    idle, busy = sorted(received.values(), key=len)
    assert idle == [0] and len(busy) > 1


def test_actors_do_not_initialise_the_weights_that_they_are_about_to_be_sent(train, monkeypatch):
    calls, orthogonal = [], torch.nn.init.orthogonal_
    monkeypatch.setattr(torch.nn.init, "orthogonal_", lambda *x: calls.append(orthogonal(*x)))
    train(env=Counter, actors={"processes": 1, "loops": 4})
    with_one = len(calls)
    train(env=Counter, actors={"processes": 4, "loops": 1})
    assert len(calls) == 2 * with_one > 0
