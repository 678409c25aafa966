"""Envs that take and return tensors."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete
from gymnasium.vector import AutoresetMode

import asyncrl
from tests.probes import transitions


class Counters:
    """Row i counts to 2 + i % 2, in one tensor that it keeps writing to."""

    single_observation_space = Box(0, 9, (1,))
    single_action_space = Discrete(2)
    closed = 0

    def __init__(self, num_envs, mode="SameStep", final=True, fault=None):
        self.num_envs, self.final, self.fault = num_envs, final, fault
        self.metadata = {"autoreset_mode": AutoresetMode(mode)}
        self.ends = 2 + torch.arange(num_envs) % 2

    def reset(self, *, seed=None):
        self.t = torch.zeros(self.num_envs, 1)
        return self.t, {}

    def step(self, action):
        assert isinstance(action, torch.Tensor) and action.shape == (self.num_envs,)
        self.t += 1
        self.t[self.t[:, 0] > self.ends] = 0
        done, info = self.t[:, 0] == self.ends, {}
        if self.metadata["autoreset_mode"] is AutoresetMode.SAME_STEP:
            info = {"final_obs": self.t.clone()} if self.final else {}
            self.t[done] = 0
        obs = {"nan": self.t * torch.nan, "shape": self.t[:, 0]}.get(self.fault, self.t)
        return obs, torch.ones(self.num_envs), torch.zeros_like(done), done, info

    def close(self):
        Counters.closed += 1


def counters(**kwargs):
    return {"factory": Counters, "kwargs": kwargs}


@pytest.mark.parametrize("mode", ["SameStep", "NextStep"])
@pytest.mark.parametrize("recurrent", [False, True])
def test_the_learner_steps_it_and_gets_its_transitions_as_tensors(record, mode, recurrent):
    Counters.closed = 0
    settings = {"model": {"recurrent": recurrent}, "algo": {"batch_size": 64}}
    run, batches = record(env=counters(mode=mode), **settings)
    assert Counters.closed == 2
    assert all(isinstance(x, torch.Tensor) for _, x in asyncrl.data.leaves(batches[0]))
    found = transitions([batch.map(torch.Tensor.numpy) for batch in batches])
    assert set(found) == {(0, 1, 0, 0), (1, 2, 0, 0), (1, 2, 0, 1), (2, 3, 0, 1)}
    assert len(found) == run.summary["env_steps"]
    assert 2 < run.summary["return_mean"] == run.summary["length_mean"] < 3
    assert all(row["learner/approx_kl"] < 1e-10 for row in run.metrics)
    assert sorted(asyncrl.evaluate(run, 4)["returns"]) == [2, 2, 3, 3]


def test_with_no_final_observation_it_bootstraps_from_the_one_before(record):
    _, batches = record(env=counters(final=False))
    found = transitions([batch.map(torch.Tensor.numpy) for batch in batches])
    assert {x[:2] for x in found if x[3]} == {(1, 1), (2, 2)}


def test_it_repeats_and_resumes(train):
    inline, apart = (train(env=counters(), launcher=x) for x in ("inline", "local"))
    assert inline.summary["weights_digest"] == apart.summary["weights_digest"]
    assert asyncrl.resume(inline, stop={"steps": 256}, quiet=True).summary["env_steps"] == 256


def test_an_off_policy_algorithm_takes_it_through_numpy_and_says_so(tmp_path, capsys):
    settings = {"algo.learning_starts": 32, "stop.steps": 128, "run.dir": tmp_path}
    run = asyncrl.train("dqn", env=counters(), launcher="inline", **settings)
    assert "go through numpy" in capsys.readouterr().out and 2 < run.summary["return_mean"] < 3


@pytest.mark.parametrize(("fault", "message"), [("nan", "NaN"), ("shape", r"obs has shape \(4,\)")])
def test_what_does_not_fit_its_space_ends_the_run(train, fault, message):
    with pytest.raises(asyncrl.PartFailed, match=message):
        train(env=counters(fault=fault, mode="NextStep"))


@pytest.mark.parametrize("name", ["ppo", "impala", "pqn"])
def test_groups_and_masks_hold(train, name):
    class Masking(Counters):
        single_observation_space = Dict(policy=Box(0, 9, (1,)), other=gymnasium.spaces.Text(3))

        def reset(self, *, seed=None):
            return self.shown(super().reset()[0])

        def step(self, action):
            assert (action == self.t[:, 0] % 2).all()
            obs, *rest, _ = super().step(action)
            obs, info = self.shown(obs)
            return obs, *rest, info

        def shown(self, t):
            return {"policy": t, "other": t}, {"action_mask": torch.arange(2) == t % 2}

    run = train(name, env=Masking, model={"actor_keys": ["policy"]})
    info = {"action_mask": np.array([0, 1])}
    assert asyncrl.load(run).act({"policy": [1]}, info=info) == 1


def test_its_wrappers_are_saved_and_resumed(train):
    class CountingWrapper:
        def __init__(self, num_envs):
            self.env, self.steps = Counters(num_envs), 0

        def __getattr__(self, name):
            return getattr(self.env, name)

        def step(self, action):
            self.steps += 1
            return self.env.step(action)

    run = asyncrl.resume(train(env=CountingWrapper), stop={"steps": 256}, quiet=True)
    assert asyncrl.make_env(run).env.steps == 256 / 4
