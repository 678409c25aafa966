"""IQL and TD3+BC, on datasets in which most actions are poor."""

import minari
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import asyncrl
from tests.probes import Constant, Counter


class Delayed(Counter):
    """The first of two actions is paid for after the second: 1 if it was high."""

    def __init__(self, continuous):
        super().__init__(2, "terminated")
        self.action_space = Box(-1, 1, (1,)) if continuous else Discrete(2)
        self.observation_space = Box(-1, 2, (2,))

    def step(self, action):
        self.first = float(np.ravel(action)[0]) if self.t == 0 else self.first
        obs, _, *rest = super().step(action)
        return obs, self.first * (self.t == 2), *rest

    def obs(self):
        return np.array([self.t, self.first if self.t else 0], np.float32)


@pytest.fixture
def offline(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))

    def run(name, factory, choose, steps, **algo):
        env, buffers = factory(), []
        for _ in range(100):
            obs, actions, results = [env.reset()[0]], [], []
            while not (results and any(results[-1][1:])):
                actions.append(choose(env))
                after, *result, _ = env.step(actions[-1])
                obs, results = [*obs, after], [*results, result]
            columns = map(list, zip(*results, strict=True))
            fields = dict(zip(["rewards", "terminations", "truncations"], columns, strict=True))
            arrays = {"observations": np.array(obs), "actions": np.array(actions)}
            buffers.append(minari.data_collector.EpisodeBuffer(**arrays, **fields))
        spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
        with pytest.warns(UserWarning):
            minari.create_dataset_from_buffers("mixed-v0", buffers, **spaces)
        algo |= {"dataset": "mixed-v0", "lr": 0.01, "lr_schedule": "linear", "batch_size": 64}
        settings = {"model.hidden": [32], "stop.steps": 64 * steps, "run.dir": tmp_path / "run"}
        return asyncrl.train(
            name, env=factory, algo=algo, launcher="inline", quiet=True, **settings
        )

    return run


@pytest.mark.parametrize(
    ("name", "continuous"), [("iql", False), ("iql", True), ("td3bc", True), ("bc", True)]
)
def test_values_find_the_good_actions_that_cloning_does_not(offline, name, continuous):
    random = np.random.default_rng(0)

    def choose(env):
        good = random.random() < 0.3
        return random.uniform(good - 1, good, 1).astype("f") if continuous else int(good)

    algo = {} if name == "bc" else {"tau": 0.1}
    run = offline(name, lambda: Delayed(continuous), choose, 300, **algo)
    score = run.summary["best_eval_return"]
    assert score < 0 if name == "bc" else score > 0.35
    asyncrl.resume(run, stop={"steps": 64 * 320}, quiet=True)
    assert run.summary["updates"] == 320


@pytest.mark.parametrize("name", ["iql", "td3bc"])
@pytest.mark.parametrize(("ending", "value"), [("truncated", 2), ("terminated", 1)])
def test_a_time_limit_is_not_an_ending(offline, name, ending, value):
    def factory():
        env = Constant(1, ending)
        env.action_space = Box(-1, 1, (1,))
        return env

    run = offline(name, factory, lambda env: env.action_space.sample(), 200, gamma=0.5, tau=0.3)
    assert asyncrl.load(run).value([1.0]) == pytest.approx(value, abs=0.1)
