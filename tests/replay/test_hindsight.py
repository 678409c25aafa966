"""Hindsight on envs as others write them, and its defaults."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete

import asyncrl
from asyncrl import PartFailed
from asyncrl.envs.tasks import BitFlip
from tests.goal_envs import Arm, Dials, PaidFlip, Rooms, Walk, u_maze
from tests.probes import MODES, Constant, replayed, vector

HER = {"replay": {"her": True}}


class Line(gymnasium.Env):
    """A walk from 2 on the numbers 0 to 5. Reaching the goal pays 1 and ends the episode."""

    observation_space = Dict(achieved_goal=Box(0, 5, (1,)), desired_goal=Box(0, 5, (1,)))
    action_space = Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.goal, self.t = 2, self.np_random.integers(3, 6), 0
        return self.show(), {}

    def step(self, action):
        self.place, self.t = np.clip(self.place + 2 * action - 1, 0, 5), self.t + 1
        obs, info = self.show(), self.info(action)
        reward = self.compute_reward(obs["achieved_goal"], obs["desired_goal"], info)
        return obs, float(reward), bool(self.place == self.goal), self.t == 12, info

    def info(self, action):
        return {}

    def show(self):
        return {"achieved_goal": np.float32([self.place]), "desired_goal": np.float32([self.goal])}

    def compute_reward(self, achieved_goal, desired_goal, info):
        return 1.0 * (achieved_goal == desired_goal).all(-1)


class OneFlag(Line):
    def compute_terminated(self, achieved_goal, desired_goal, info):
        return bool(np.linalg.norm(achieved_goal - desired_goal) < 0.5)


class OneReward(OneFlag):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return 1.0 if abs(achieved_goal - desired_goal) < 0.5 else 0.0


class Crashing(OneFlag):
    """At 0 it ends with a penalty of 5, of which its two methods know nothing."""

    def step(self, action):
        obs, reward, terminated, *rest = super().step(action)
        return obs, reward - 5 * (self.place == 0), terminated or self.place == 0, *rest


class Costly(OneFlag):
    """Each step to the right costs a quarter, of which `compute_reward` knows nothing."""

    def step(self, action):
        obs, reward, *rest = super().step(action)
        return obs, reward - 0.25 * action - 0.125, *rest


class Informed(OneFlag):
    """A goal pays more from the left, and more again at 1, as only `info` says."""

    def info(self, action):
        rare = {"terrain": "gold"} if self.place == 1 else {}
        return {"move": {"worth": np.array([1.0 + action])}, "unread": object()} | rare

    def compute_reward(self, achieved_goal, desired_goal, info):
        worth = info["move"]["worth"][0] + 10 * (info.get("terrain") == "gold")
        return worth * super().compute_reward(achieved_goal, desired_goal, info)


class InformedInRows(OneFlag):
    def info(self, action):
        return {"worth": 1.0 + action}

    def compute_reward(self, achieved_goal, desired_goal, info):
        worth = info["worth"] if isinstance(info, dict) else np.array([x["worth"] for x in info])
        return worth * super().compute_reward(achieved_goal, desired_goal, info)


@pytest.fixture
def relabelled(replay_train):
    """The rows that DQN is trained on, with each one's `place` and whether it is at its goal."""

    def run(env, **settings):
        algorithm, rows = replayed("dqn")
        replay_train(algorithm, env=env, stop={"steps": 256}, **HER, **settings)
        batch = rows()
        batch.place = batch.next_obs["achieved_goal"][:, 0]
        batch.there = batch.place == batch.next_obs["desired_goal"][:, 0]
        assert 0.2 < batch.there.mean() < 0.9
        return batch

    return run


@pytest.mark.parametrize("env", [Line, OneFlag, OneReward])
def test_a_row_that_is_paid_for_its_goal_ends_there(relabelled, env):
    batch = relabelled(env)
    assert (batch.reward == batch.there).all() and (batch.terminated == batch.there).all()


def test_a_crash_keeps_its_penalty_and_its_end_under_any_goal(relabelled):
    batch = relabelled(Crashing)
    assert (crashed := batch.place == 0).any()
    assert (batch.reward == batch.there - 5 * crashed).all()
    assert (batch.terminated == batch.there | crashed).all()


def test_a_cost_of_every_step_stays_under_any_goal(relabelled):
    batch = relabelled(Costly)
    assert (batch.reward == batch.there - 0.25 * batch.action - 0.125).all()


@pytest.mark.parametrize("env", [Informed, InformedInRows])
@pytest.mark.parametrize("mode", [None, *MODES])
def test_compute_reward_gets_the_info_of_its_own_step(relabelled, env, mode):
    batch = relabelled(vector(env, mode) if mode else env)
    gold = 10 * (batch.place == 1) * (env is Informed)
    assert (batch.reward == batch.there * (1 + batch.action + gold)).all()


def test_a_run_whose_reward_reads_info_takes_up_hindsight_and_resumes(replay_train):
    run = replay_train("dqn", env=Informed, launcher="local", **HER)
    assert asyncrl.resume(run, stop={"steps": 192}, quiet=True).summary["env_steps"] == 192
    run = asyncrl.resume(run, stop={"steps": 256}, replay={"her": False, "sampler": None})
    assert run.summary["env_steps"] == 256


@pytest.mark.parametrize("read", [lambda x: x["fuel"], lambda x: x.get("fuel", 0)])
def test_an_entry_of_info_that_was_not_kept_is_named(replay_train, read):
    class Lacking(OneFlag):
        def step(self, action):
            self.stepping = True
            return super().step(action)

        def compute_reward(self, achieved_goal, desired_goal, info):
            return 0.0 if vars(self).get("stepping") else read(info)

    with pytest.raises(PartFailed, match=r"compute_reward asked for the key 'fuel'.*extras"):
        replay_train("dqn", env=Lacking, **HER)


def test_a_bonus_for_the_goal_that_compute_reward_lacks_is_refused(replay_train):
    class Generous(OneFlag):
        def step(self, action):
            obs, reward, *rest = super().step(action)
            return obs, 10 * reward, *rest

    with pytest.raises(PartFailed, match="stored reward is 10, but compute_reward gives 1"):
        replay_train("dqn", env=Generous, **HER)


@pytest.mark.parametrize(
    ("env", "gamma"),
    [
        ({"factory": BitFlip, "kwargs": {"bits": 16}}, 0.9375),
        ({"factory": BitFlip, "kwargs": {"bits": 80}}, 0.98),
        ({"factory": BitFlip, "kwargs": {"bits": 80}, "max_steps": 20}, 0.95),
        ({"factory": BitFlip, "kwargs": {"bits": 400}, "max_steps": 300}, 0.99),
        (vector(BitFlip, bits=20), 0.95),
    ],
)
def test_the_default_horizon_is_an_episodes_length(replay_train, env, gamma):
    run = replay_train("dqn", env=env, stop={"steps": 16}, **HER)
    assert run.config["algo"]["gamma"] == gamma


def test_the_default_horizon_holds_where_settings_are_interpolated(replay_train):
    run = replay_train("dqn", env=Walk, stop={"steps": 16}, run={"name": "s${seed}"}, **HER)
    assert run.config["algo"]["gamma"] == 0.9667


@pytest.mark.parametrize("own", [{}, {"prioritized": True}, {"alpha": 0.5}])
def test_dqn_samples_uniformly_with_hindsight_unless_asked(replay_train, own):
    run = replay_train("dqn", env=Walk, stop={"steps": 16}, replay={"her": True} | own)
    assert run.config["replay"]["prioritized"] == bool(own)


def test_a_gamma_that_was_chosen_is_kept(replay_train):
    class Patient(asyncrl.DQN):
        class Config(asyncrl.DQN.Config):
            gamma: float = 0.99

    for algo, own in ("dqn", {"gamma": 0.99}), (Patient, {}):
        run = replay_train(algo, env=Walk, algo=own, stop={"steps": 16}, **HER)
        assert run.config["algo"]["gamma"] == 0.99


def test_values_beyond_any_return_are_warned_of(replay_train):
    class Boastful(asyncrl.DQN):
        def returns(self, model, batch):
            return torch.full_like(batch.reward, 9)

    env = {"factory": Constant, "kwargs": {"length": 1, "ending": "terminated"}}
    with pytest.warns(UserWarning, match=r"learner/q is .*no return outside 0 to 1\. Lower algo"):
        replay_train(Boastful, env=env, algo={"lr": 0.05}, stop={"steps": 320})


@pytest.mark.filterwarnings("error:The values have run away")
@pytest.mark.parametrize("name", ["dqn", "sac"])
def test_true_values_are_not_warned_of(replay_train, name):
    class Still(Constant):
        action_space = Discrete(2) if name == "dqn" else Box(-1, 1, (4,))

    algo = {"lr": 0.02, "gamma": 0.5, "tau": 1, "target_every": 5}
    algo |= {"learn_temperature": False} if name == "sac" else {}
    run = replay_train(name, env=Still, algo=algo, stop={"steps": 320})
    assert run.metrics[-1]["learner/q"] > (1.9 if name == "dqn" else 3.5)


@pytest.mark.slow
def test_an_episodic_point_maze_ends_where_it_pays(replay_train):
    algorithm, rows = replayed("sac")
    replay_train(algorithm, env=u_maze, **HER)
    batch = rows()
    assert batch.reward.any() and (batch.terminated == (batch.reward == 1)).all()


@pytest.mark.slow
def test_parking_trains_through_its_crashes(replay_train):
    algorithm, rows = replayed("sac")
    settings = {"algo": {"learning_starts": 960}, "stop": {"steps": 1024}, "actors": {"loops": 1}}
    replay_train(algorithm, env={"id": "highway_env:parking-v0"}, **settings, **HER)
    batch = rows()
    gap = abs(batch.next_obs["achieved_goal"] - batch.next_obs["desired_goal"])
    penalty = batch.reward + np.sqrt(gap @ [1, 0.3, 0, 0, 0.02, 0.02])
    assert set(penalty.round(3)) == {0, -5} and batch.terminated[penalty < -1].all()


@pytest.mark.long
@pytest.mark.timeout(3600)
@pytest.mark.parametrize(
    ("algo", "env", "steps"),
    [
        ("dqn", {"factory": Walk}, 20_000),
        ("dqn", {"factory": Walk, "kwargs": {"spread": 0.05}}, 20_000),
        ("dqn", {"factory": PaidFlip, "kwargs": {"bits": 16}}, 50_000),
        ("sac", {"factory": u_maze}, 30_000),
        ("dqn", {"factory": Dials}, 30_000),
        ("dqn", {"factory": Rooms}, 30_000),
        ("sac", {"factory": Arm}, 6000),
    ],
    ids=["walk", "small area", "16 bits", "u-maze", "dials", "rooms", "arm"],
)
def test_hindsight_solves_goal_tasks_with_its_defaults(tmp_path, algo, env, steps):
    key = "success" if env["factory"] is u_maze else "is_success"
    settings = {"stop": {"steps": steps}, "run": {"dir": tmp_path, "info_keys": [key]}}
    settings |= {"launcher": "inline", "learners": {"threads": 1}, "quiet": True}
    run = asyncrl.train(algo, env=env, **HER, **settings)
    success = asyncrl.evaluate(run, 100)["metrics"][f"info/{key}"]
    print(f"{algo} on {env}: {success:.0%} after {steps:,} steps")
    assert success >= 0.9
