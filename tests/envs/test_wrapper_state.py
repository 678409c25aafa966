import gymnasium
import numpy as np
import pytest
from gymnasium import wrappers

import asyncrl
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
