"""On-policy runs whose fragments go straight to the ranks that train on them."""

import asyncio

import numpy as np
import pytest
import torch

import asyncrl
from asyncrl.data import leaves
from asyncrl.families.collector import Collector
from asyncrl.records import Label
from asyncrl.replay.admission import FirstCome, Takers
from asyncrl.replay.fragments import Fragment
from asyncrl.replay.schedule import InTurn, Schedule
from tests.games import Comings
from tests.probes import Pixels


class Bonus(asyncrl.PPO):
    def reward_bonus(self, model, batch):
        return batch.obs[:, 0].abs()


class ThroughRank0(Bonus):
    """A source of one's own sees whole rounds."""

    class Family(asyncrl.OnPolicyFamily):
        class Source(asyncrl.LoopSource):
            async def updates(self, round):
                assert round.batches.reward.size == round.env_steps
                yield round.batches


@pytest.fixture
def arrived(monkeypatch):
    """The takers and the bytes of each shipment that reaches the collector."""
    found, put = [], Collector.put

    async def putting(self, sender, shipment):
        size = sum(getattr(x, "nbytes", 0) for _, x in leaves(shipment.steps))
        found.append(({x.taker for x in shipment.labels}, size / len(shipment.labels)))
        return await put(self, sender, shipment)

    monkeypatch.setattr(Collector, "put", putting)
    return found


@pytest.mark.slow
def test_the_weights_are_those_of_a_run_whose_rank_0_shares_out_each_batch(train):
    settings = {"env": "CartPole-v1", "learners": {"count": 2}, "actors": {"loops": 6}}
    whole, split = (train(algo, launcher="local", **settings) for algo in (ThroughRank0, Bonus))
    assert split.summary["weights_digest"] == whole.summary["weights_digest"]
    for name in "env_steps", "return_mean", "policy_lag", "learner/loss":
        assert [row[name] for row in split.metrics] == [row[name] for row in whole.metrics]


def test_the_normalisers_learn_from_every_ranks_steps_as_one_learners_would(train):
    settings = {"env": "CartPole-v1", "algo": {"lr": 0, "batch_size": 48}, "stop": {"steps": 96}}
    runs = (train(Bonus, learners={"count": count}, **settings) for count in (1, 3))
    one, three = (asyncrl.load(run).model.state_dict() for run in runs)
    assert one["returns.count"] == one["preprocess.parts.0.moments.count"] == 96
    torch.testing.assert_close(one, three)


@pytest.mark.parametrize("repeatable", [True, False])
def test_rank_0_gets_no_images_but_its_own(train, arrived, repeatable):
    run = train(env=Pixels, learners={"count": 2}, repeatable=repeatable)
    assert (run.summary["env_steps"], run.summary["updates"]) == (128, 4)
    assert max(size for takers, size in arrived if takers == {1}) < 400
    assert min(size for takers, size in arrived if takers == {0}) > 8 * 2 * 36 * 36


def test_agents_that_come_and_go_are_counted_as_by_one_learner(train, arrived):
    settings = {"env": Comings, "policies": "separate", "algo": {"lr": 0}}
    one, two = (train(learners={"count": count}, **settings).summary for count in (1, 2))
    assert any(takers == {1} for takers, _ in arrived)
    assert all(one[name] == two[name] for name in ("env_steps", "episodes", "return_mean"))


def test_tickets_share_a_batch_equally_among_the_ranks():
    async def takers_of(admission):
        return [x[0].taker for x in await admission.admit(list(range(6)), "actor")]

    takers = Takers(3, 6)
    for admission in FirstCome(6, 0, takers=takers), InTurn(Schedule(6, 6, 0, 0), 1, takers):
        assert asyncio.run(takers_of(admission)) == [0, 0, 1, 1, 2, 2]


def test_in_turn_fragments_may_come_out_of_order_and_a_replacement_fills_only_the_gaps():
    async def scenario():
        admission = InTurn(Schedule(loops=1, per_batch=3, max_lag=1, first_version=0), 1)
        await admission.admit([0], "actor")
        admission.put([Fragment(Label(0, 0, [], turn), turn) for turn in (2, 0)], "actor")
        admission.dismiss("actor")
        (again,) = await admission.admit([0], "actor")
        admission.put([Fragment(Label(0, 0, [], 1), 1)], "actor")
        return [x.turn for x in again], [x.steps for x in await admission.get()]

    turns, batch = asyncio.run(scenario())
    assert turns == [1, *np.arange(3, 18)] and batch == [0, 1, 2]
