"""Real gym, Atari, MuJoCo and dm_control envs, and the wrappers of the config."""

import sys

import gym
import gymnasium
import numpy as np
import pytest

import asyncrl
from tests.probes import Counter, Masked, trained, transitions


class OldCounter(gym.Env):
    observation_space = gym.spaces.Dict(t=gym.spaces.Discrete(9), salt=gym.spaces.Box(0, 2**31, ()))
    action_space = gym.spaces.MultiBinary(2)

    def __init__(self, limited=False):
        self.limited, self.seeded = limited, 0

    def seed(self, seed):
        self.seeded = seed

    def reset(self):
        self.t = 0
        return {"t": 0, "salt": self.seeded}

    def step(self, action):
        self.t += 1
        info = {"TimeLimit.truncated": True} if self.limited and self.t == 3 else {}
        return {"t": self.t, "salt": self.seeded}, 1, self.t == 3, info


@pytest.mark.parametrize("limited", [False, True])
def test_four_value_steps_tell_a_time_limit_from_an_ending_and_are_seeded(record, limited):
    run, (batch, *_) = record(env={"factory": OldCounter, "kwargs": {"limited": limited}})
    ends = batch.next_obs["t"] == 3
    assert (batch.truncated == ends & limited).all()
    assert (batch.terminated == ends & (not limited)).all()
    assert len(set(batch.obs["salt"][0])) == 4
    assert run.summary["return_mean"] == 3


def test_a_registered_old_env_keeps_its_time_limit(train):
    gym.register("OldCounter-v0", OldCounter, max_episode_steps=2)
    assert train(env={"id": "OldCounter-v0", "backend": "gym"}).summary["return_mean"] == 2


@pytest.mark.parametrize(
    "env",
    [
        {"id": "Pendulum-v1", "backend": "gym"},
        {"factory": lambda: gym.make("Pendulum-v1", disable_env_checker=True)},
        {"id": "Pendulum-v1", "backend": "vector"},
    ],
)
def test_pendulum_from_other_libraries_is_truncated_at_200_steps(record, env):
    run, batches = record(env=env, algo={"rollout": 50, "batch_size": 200}, stop={"steps": 800})
    assert (run.summary["length_mean"], trained(batches, "truncated").sum()) == (200, 4)
    assert not trained(batches, "terminated").any()


def test_gymnasiums_own_vectorised_cartpole_gives_whole_episodes(record):
    run, batches = record(env={"id": "CartPole-v1", "backend": "vector"}, stop={"steps": 1000})
    assert (trained(batches, "reward") == 1).all()
    assert run.summary["return_mean"] == run.summary["length_mean"] > 8


@pytest.mark.parametrize("backend", ["envpool", "gymnasium"])
@pytest.mark.slow
def test_atari_has_the_standard_preprocessing_and_true_scores(record, backend):
    run, batches = record(
        env={"id": "SpaceInvaders-v5", "backend": backend},
        actors={"loops": 1},
        algo={"rollout": 1200, "batch_size": 1200, "minibatch_size": 64},
        stop={"steps": 1},
    )
    (batch,), episodes = batches, run.summary["episodes"]
    assert (batch.obs.shape[2:], batch.obs.dtype) == ((4, 84, 84), np.uint8)
    assert (batch.obs[50, 0, 1:] == batch.obs[51, 0, :-1]).all()
    assert set(trained(batches, "reward")) == {0, 1}
    assert batch.terminated.sum() >= 3 * episodes >= 3  # Three lives in each game.
    assert run.summary["return_mean"] * episodes % 5 == pytest.approx(0)
    assert (
        run.summary["return_mean"] >= 5 * batch.reward[: int(run.summary["length_mean"]) // 2].sum()
    )


@pytest.mark.parametrize(
    "preset",
    ["pong", "breakout", "halfcheetah", "hopper", "walker2d", "cheetah_run", "humanoid_walk"],
)
@pytest.mark.slow
def test_every_preset_trains_in_real_processes(train, preset):
    run = train(env=preset, launcher="local", eval={"every": None}, stop={"steps": 64})
    assert run.summary["updates"] >= 2


@pytest.mark.slow
def test_dm_control_ends_by_truncation_and_can_be_seen_in_pixels(record):
    env = {"id": "cartpole-balance", "backend": "dm_control", "kwargs": {"time_limit": 0.16}}
    run, batches = record(
        env=env | {"pixels": True, "resize": [40, 48], "frame_stack": 2, "frame_skip": 2}
    )
    assert batches[0].obs.shape[2:] == (2, 40, 48, 3)
    assert batches[0].obs.std() > 10
    assert batches[0].truncated[-1].all()
    assert not trained(batches, "terminated").any()
    assert 8 < run.summary["return_mean"] <= 16


def test_any_env_that_renders_can_be_seen_in_pixels(record):
    run, batches = record(env={"id": "CartPole-v1", "pixels": True}, stop={"steps": 1})
    assert asyncrl.load(run).act(asyncrl.make_env(run).reset()[0]) in (0, 1)
    assert batches[0].obs.shape[2:] == (84, 84, 3)


def test_wrappers_change_what_is_trained_on_but_not_the_score(record):
    clip = {"_target_": "gymnasium.wrappers.ClipReward", "max_reward": 0.25}
    env = {"factory": Counter, "kwargs": {"length": 4}, "frame_skip": 2, "reward_scale": 10}
    run, batches = record(env=env | {"wrappers": [gymnasium.wrappers.FlattenObservation, clip]})
    assert set(transitions(batches)) == {(0, 2, False, False), (2, 4, False, True)}
    assert set(trained(batches, "reward")) == {5}
    assert run.summary["return_mean"] == asyncrl.evaluate(run)["return_mean"] == 4


@pytest.mark.parametrize(
    ("mask", "message"),
    [([1, 1], "must be 5 values"), ([0] * 5, "allows no action"), (None, "every reset and step")],
)
def test_a_bad_mask_is_reported_with_the_env(train, mask, message):
    class Bad(Masked):
        def step(self, action):
            return *super().step(action)[:4], {} if mask is None else {"action_mask": mask}

    with pytest.raises(asyncrl.PartFailed, match=rf"Bad.*\(env \d\) at step 1: .*{message}"):
        train(env=Bad)


@pytest.mark.parametrize(
    ("module", "env", "command"),
    [
        ("envpool", "pong", "pip install envpool"),
        ("ale_py", "ALE/Unseen-v5", "pip install ale-py"),
        ("mujoco", "hopper", "pip install mujoco"),
        ("dm_control.suite", "cheetah_run", "pip install dm-control"),
        ("gym", {"id": "CartPole-v1", "backend": "gym"}, "pip install gym"),
    ],
)
def test_a_missing_extra_gives_its_install_command(train, monkeypatch, module, env, command):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(asyncrl.ConfigError, match=command):
        train(env=env)
