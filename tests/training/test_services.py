"""A Learner, a Callback and a Sampler call the run's services, with no `await`."""

import asyncio
import collections

import pytest

import asyncrl
from asyncrl import PartFailed
from asyncrl.runs import checkpoints
from tests.probes import Counter


class Ledger(asyncrl.Remote):
    def __init__(self):
        self.counts = collections.Counter()

    @asyncrl.remote
    async def note(self, who):
        await asyncio.sleep(0.001)  # Inline, the Loops run meanwhile.
        self.counts[who] += 1
        return self.counts[who]

    @asyncrl.remote(batch=8)
    def double(self, x):
        return 2 * x

    @asyncrl.remote
    def refuse(self):
        raise LookupError("no such level")

    def state_dict(self):
        return dict(self.counts)

    def load_state_dict(self, state):
        self.counts.update(state)


def ledger_of(run):
    return checkpoints.read(checkpoints.Checkpoints(run.dir).find())["services"]["ledger"]


class Reporting(asyncrl.PPO):
    def __init__(self, *args):
        super().__init__(*args)
        self.services["ledger"].note("constructor")

    def prepare(self, model, batch):
        assert self.services["ledger"].double(x=3) == 6
        self.services["ledger"].note("learner")
        return super().prepare(model, batch)


class Watching(asyncrl.Callback):
    def on_start(self, metrics):
        self.services["ledger"].note("start")

    def on_batch(self, metrics):
        self.log("count", self.services["ledger"].note("callback"))


def test_a_learner_and_a_callback_call_a_service_and_the_run_repeats(train):
    settings = {"env": "CartPole-v1", "services": {"ledger": Ledger}, "callbacks": Watching}
    runs = [train(Reporting, launcher=x, **settings) for x in ("inline", "local")]
    for run in runs:
        assert ledger_of(run) == {"constructor": 1, "start": 1, "learner": 4, "callback": 4}
        assert run.summary["weights_digest"] == train(env="CartPole-v1").summary["weights_digest"]
    assert ledger_of(asyncrl.resume(runs[0], stop={"steps": 192}, quiet=True))["learner"] == 6


@pytest.mark.parametrize("launcher", ["inline", pytest.param("local", marks=pytest.mark.slow)])
def test_each_rank_of_a_group_calls_it(train, launcher):
    settings = {"services": {"ledger": Ledger}, "learners": {"count": 2}, "launcher": launcher}
    assert ledger_of(train(Reporting, env=Counter, **settings)) == {"constructor": 2, "learner": 8}


class Asking(asyncrl.Sampler):
    def sample(self, size):
        held = self.replay.ids
        self.services["ledger"].note("sampler")
        assert self.replay.ids == held
        return super().sample(size)


@pytest.mark.parametrize(
    ("launcher", "server"), [("inline", False), ("local", False), ("local", True)]
)
def test_a_sampler_calls_a_service_while_replay_stands_still(replay_train, launcher, server):
    settings = {"services": {"ledger": Ledger}, "launcher": launcher, "repeatable": False}
    run = replay_train("dqn", env=Counter, replay={"sampler": Asking, "server": server}, **settings)
    assert ledger_of(run)["sampler"] >= run.summary["updates"] > 0


def test_errors_reach_the_caller(train):
    class Careful(asyncrl.Callback):
        def on_batch(self, metrics):
            with pytest.raises(asyncrl.RemoteError, match="no such level"):
                self.services["ledger"].refuse()
            self.services["leger"]

    with pytest.raises(PartFailed, match="Did you mean ledger"):
        train(env=Counter, services={"ledger": Ledger}, callbacks=Careful)


def test_a_call_from_where_none_can_be_made_says_where_one_can(replay_train):
    class Eager(asyncrl.Sampler):
        def __init__(self):
            self.services["ledger"].note("early")

    with pytest.raises(RuntimeError, match="from a Sampler's sample"):
        replay_train("dqn", env=Counter, services={"ledger": Ledger}, replay={"sampler": Eager})
