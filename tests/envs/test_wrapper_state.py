import importlib
import sys

import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers

import asyncrl
from asyncrl.envs.wrapper_state import WrapperState
from tests.probes import Counter, Faulty, trained


class Ticking(gymnasium.ObservationWrapper):
    """Its observation is how many it has given."""

    def __init__(self, env, start=0):
        super().__init__(env)
        self.count, self.start = 0, np.array([start], np.float32)

    def observation(self, obs):
        self.count += 1
        return self.start + self.count


class Watching(asyncrl.Loop):
    async def run_episode(self):
        self.log("first", (step := await self.reset()).obs[0])
        while not step.done:
            step = await self.step(action := await self.agent.act(step))
            await self.agent.observe(action, step)


class WatchingAll(asyncrl.VectorLoop):
    async def run(self):
        self.log("first", (step := await self.reset()).obs[0, 0])
        while True:
            step = await self.step(action := await self.agent.act(step))
            await self.agent.observe(action, step)
            step = await self.restart(step)


def normalised():
    return wrappers.NormalizeObservation(Counter())


def outside(num_envs):
    return wrappers.vector.NormalizeObservation(
        gymnasium.vector.SyncVectorEnv([Counter] * num_envs)
    )


def inside(num_envs, kind=gymnasium.vector.SyncVectorEnv):
    return kind([normalised] * num_envs)


@pytest.mark.parametrize(
    ("env", "loop"),
    [
        ({"factory": Counter, "wrappers": [wrappers.NormalizeObservation]}, Watching),
        (normalised, Watching),
        (outside, WatchingAll),
        (inside, WatchingAll),
    ],
)
def test_evaluation_and_make_env_have_the_statistics_of_training(train, env, loop):
    run = train(env=env, loop=loop, eval={"every": 1000}, launcher="local")
    first = pytest.approx(-1.5 / np.std([0, 1, 2, 3]), abs=0.08)  # A new wrapper gives 0.
    assert run.metrics[-1]["eval/first"] == first
    assert asyncrl.evaluate(run, 3)["metrics"]["first"] == first
    env = asyncrl.make_env(run)
    assert {env.reset()[0].item() for _ in range(50)} == {env.reset()[0].item()}
    assert env.reset()[0].item() == first


def test_a_wrapper_of_the_users_goes_on_after_resume_init_from_and_a_fault(record, train):
    env = {"factory": Faulty, "kwargs": {"fault": "raise", "at": 100}, "wrappers": [Ticking]}
    settings = {"env": env, "actors": {"loops": 1}, "faults": {"restarts": 1}, "loop": Watching}
    run, batches = record(**settings)
    assert run.summary["restarts"] == 1 and len(np.unique(trained(batches, "obs"))) == 128
    last = trained(batches, "obs").max()
    assert train(init_from=run.dir, **settings).metrics[0]["loop/first"] > last
    asyncrl.resume(run, stop={"steps": 160}, quiet=True)
    assert run.metrics[-1]["loop/first"] > last
    moved = {"wrappers": [{"_target_": Ticking, "start": 1000}]}
    assert asyncrl.evaluate(run, 1, env=moved)["metrics"]["first"] > 1000 + last


def test_statistics_in_other_processes_are_refused(train):
    with pytest.raises(asyncrl.ConfigError, match="inside an AsyncVectorEnv"):
        train(env=lambda num_envs: inside(num_envs, gymnasium.vector.AsyncVectorEnv))


def test_a_wrapper_in_other_processes_is_named(train):
    def make(num_envs):
        return gymnasium.vector.AsyncVectorEnv([lambda: Ticking(Counter())] * num_envs)

    with pytest.warns(UserWarning, match="What Ticking may learn is not saved"):
        train(env=make, stop={"steps": 32})


INSTALLED = """
import collections, enum, itertools, gymnasium, numpy as np

class Phase(enum.Enum):
    NEW, USED = 1, 2

class Ticking(gymnasium.ObservationWrapper):
    def __init__(self, env):
        super().__init__(env)
        self.count, self.phase, self.noise = 0, Phase.NEW, np.random.default_rng(0)

    def observation(self, obs):
        self.count, self.phase = self.count + 1, Phase.USED
        return np.float32([self.count + self.noise.random()])

class Hiding(Ticking):
    def __init__(self, env):
        super().__init__(env)
        self.hidden = itertools.count()
"""


@pytest.fixture
def installed(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "ticking.py").write_text(INSTALLED)
    monkeypatch.syspath_prepend(folder)
    yield importlib.import_module("ticking")
    del sys.modules["ticking"]


def test_a_wrapper_of_an_installed_package_goes_on_after_resume(train, installed):
    env = {"factory": Counter, "wrappers": ["ticking.Ticking"]}
    run = train(env=env, loop=Watching, actors={"loops": 1})
    last = run.metrics[-1]["loop/first"]
    assert asyncrl.resume(run, stop={"steps": 160}, quiet=True).metrics[-1]["loop/first"] > last
    assert asyncrl.make_env(run).get_wrapper_attr("phase") is installed.Phase.USED


def test_a_wrappers_generator_goes_on_in_training_but_not_in_evaluation(installed):
    first, resumed, evaluating = (installed.Ticking(Counter()) for _ in range(3))
    state = WrapperState(first)
    noise = first.reset()[0] - 1
    for env, training in (resumed, True), (evaluating, False):
        WrapperState(env).load_state_dict(state.state_dict(), training)
    assert resumed.reset()[0] == first.reset()[0]
    assert evaluating.reset()[0] == pytest.approx(2 + noise)


def test_what_a_wrapper_cannot_save_is_named(train, installed):
    class Mine(installed.Hiding):
        pass

    with pytest.warns(UserWarning, match=r"Hiding\.hidden.* state_dict"):
        WrapperState(installed.Hiding(Counter())).state_dict()
    with pytest.raises(Exception, match=r"Mine\.hidden.* state_dict"):
        train(env={"factory": Counter, "wrappers": [Mine]})
