"""`algo.updates_per_step=null`, under which neither the actors nor the learner wait."""

import asyncio
import time

import pytest

import asyncrl
from asyncrl import ConfigError
from asyncrl.records import Label
from asyncrl.replay.admission import Unpaced
from asyncrl.replay.fragments import Fragment
from tests.probes import Counter, Match

FREE = {"updates_per_step": None}


class Slow(asyncrl.DQN):
    def update(self, *args):
        time.sleep(0.2)
        return super().update(*args)


class Observing(asyncrl.DQN):
    def observe(self, steps):
        assert steps.reward.size
        super().observe(steps)


class Sleepy(Counter):
    async def step(self, action):
        await asyncio.sleep(0.1)
        return super().step(action)


@pytest.mark.parametrize("replay", [{}, {"server": True}, {"shards": 2}])
def test_actors_run_ahead_of_a_slow_learner_and_the_ratio_is_logged(replay_train, replay):
    settings = {"algo": FREE, "replay": replay, "launcher": "local", "stop": {"steps": 3000}}
    run = replay_train(Slow, env=Counter, **settings)
    assert not run.summary["repeatable"] and 0 < run.summary["updates"] < 1500
    before, last = run.metrics[-2:]
    steps, updates = (last[name] - before[name] for name in ("env_steps", "updates"))
    assert last["updates_per_step"] == pytest.approx(updates / steps)


def test_the_learner_runs_ahead_of_slow_actors(replay_train):
    settings = {"launcher": "local", "actors": {"loops": 1}, "stop": {"steps": 40}}
    run = replay_train(Observing, env=Sleepy, algo=FREE | {"learning_starts": 0}, **settings)
    assert run.summary["updates"] > 16 * 10  # There were only 10 fragments.
    logged = [row["updates_per_step"] for row in run.metrics]
    steps = [0] + [row["env_steps"] for row in run.metrics]
    total = sum(x * (b - a) for x, a, b in zip(logged, steps, steps[1:], strict=False))
    assert total == pytest.approx(run.summary["updates"])


def test_it_learns(replay_train):
    run = replay_train("dqn", env=Match, algo=FREE | {"lr": 0.01}, stop={"steps": 1000})
    assert asyncrl.evaluate(run, 20)["return_mean"] == 1


def test_actors_wait_only_once_the_learner_has_that_many_fragments_to_take():
    async def scenario():
        admission = Unpaced(per_batch=1, max_lag=1, patient=False)
        admission.let_go(10)
        assert await admission.get() == []
        tickets = await admission.admit([0] * 99, "actor")
        waiting = asyncio.ensure_future(admission.admit([0] * 99, "actor"))
        admission.put([Fragment(Label(0, 0, []), None)] * 7, "actor")
        await asyncio.sleep(0)
        assert not waiting.done()
        return len(tickets), len(await admission.get()), len(await waiting)

    assert asyncio.run(scenario()) == (10, 7, 7)


@pytest.mark.parametrize(
    ("settings", "words"),
    [({"repeatable": True}, "cannot repeat"), ({"algo": FREE | {"max_lag": 2}}, "max_lag=null")],
)
def test_settings_that_need_a_ratio_are_refused(replay_train, settings, words):
    with pytest.raises(ConfigError, match=words):
        replay_train("dqn", env=Counter, **{"algo": FREE} | settings)
