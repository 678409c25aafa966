"""`model.actor_keys`, `model.critic_keys` and `model.freeze`."""

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, Text
from torch import nn

import asyncrl
from asyncrl import ConfigError
from asyncrl.policy.export import export_policy
from tests.games import Opposites
from tests.probes import MODES, vector


class Secret(gymnasium.Env):
    """One step. Matching `shown` earns 1, and `hidden` adds itself whatever is done."""

    observation_space = Dict(shown=Box(-1, 1, (1,)), hidden=Box(-1, 1, (1,)), words=Text(9))

    def __init__(self, continuous=False):
        self.action_space = Box(-1, 1, (1,)) if continuous else Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        shown, hidden = self.np_random.choice([-1, 1], (2, 1)).astype("f")
        self.obs = {"shown": shown, "hidden": hidden, "words": "go"}
        return self.obs, {}

    def step(self, action):
        action = action[0] if np.ndim(action) else 2 * action - 1
        reward = float(action * self.obs["shown"][0] + self.obs["hidden"][0])
        return self.obs, reward, True, False, {}


GROUPS = {"actor_keys": ["shown"], "critic_keys": ["shown", "hidden"]}


@pytest.mark.parametrize("name", ["ppo", "sac", "td3"])
@pytest.mark.slow
def test_the_critic_uses_what_the_policy_never_gets(train, replay_train, tmp_path, name):
    env, algo = lambda: Secret(name != "ppo"), {"lr": 0.01, "lr_schedule": "linear"}
    if name == "ppo":
        run = train(env=env, model=GROUPS, algo=algo | {"epochs": 4}, stop={"steps": 1500})
    else:
        algo |= {"temperature": 0.05} if name == "sac" else {}
        run = replay_train(name, env=env, model=GROUPS, algo=algo, stop={"steps": 400})
    policy = asyncrl.load(run)
    export_policy(policy, tmp_path / "policy.pt2")
    exported = torch.export.load(tmp_path / "policy.pt2").module()
    for shown in (-1.0, 1.0):
        action = policy.act({"shown": [shown]})
        assert (np.ravel(action)[0] > 0.5) == (shown > 0)
        assert exported({"shown": torch.tensor([[shown]])})[0].numpy() == pytest.approx(action)
        values = [policy.value({"shown": [shown], "hidden": [x], "words": ""}) for x in (-1, 1)]
        assert values == pytest.approx([0, 2], abs=0.35)
    with pytest.raises(ValueError, match="needs the critic's keys"):
        policy.value({"shown": [1.0]})


@pytest.mark.parametrize("mode", [None, *MODES])
@pytest.mark.parametrize("recurrent", [False, True])
def test_a_key_that_neither_names_is_not_stored(record, mode, recurrent):
    model = GROUPS | {"recurrent": recurrent}
    run, batches = record(env=vector(Secret, mode) if mode else Secret, model=model)
    assert batches[0].obs.keys() == batches[0].next_obs.keys() == {"shown", "hidden"}
    assert asyncrl.evaluate(run, 2)["lengths"] == [1, 1]
    assert asyncrl.load(run).act({"shown": [1.0]}) in (0, 1)


def test_a_loop_sees_every_key_and_a_recording_clones(replay_train, tmp_path, monkeypatch):
    class Reading(asyncrl.Loop):
        async def step(self, action):
            step = await super().step(action)
            self.log("letters", len(step.obs["words"]))
            return step

    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))
    model = {"actor_keys": ["shown"]}
    run = replay_train("dqn", env=Secret, loop=Reading, model=model)
    assert run.metrics[-1]["loop/letters"] == 2
    asyncrl.record(run, "secret-v0", 3)
    settings = {"algo.dataset": "secret-v0", "run.dir": tmp_path / "clone", "stop.steps": 1}
    assert asyncrl.train("bc", env=Secret, model=model, launcher="inline", **settings).metrics


def test_an_actor_with_its_own_image_encoder_trains_it(replay_train):
    class Seen(Secret):
        observation_space = Dict(image=Box(0, 255, (1, 36, 36), np.uint8), hidden=Box(-1, 1, (1,)))

        def reset(self, **_):
            return self.observation_space.sample(), {}

        def step(self, action):
            return self.observation_space.sample(), float(action[0]), False, True, {}

    model = {"actor_keys": ["image"], "critic_keys": ["hidden"]}
    run = replay_train("sac", env=lambda: Seen(True), model=model, stop={"steps": 48})
    first, last = (asyncrl.load(run, x).model.actor.encoder[0].cnns[0] for x in (0, "last"))
    assert not torch.equal(first.convolutions[0].weight, last.convolutions[0].weight)


@pytest.mark.parametrize(
    ("name", "model", "message"),
    [
        ("ppo", {}, r"Text.*model.actor_keys=\[hidden,shown\]|Text.*actor_keys=\[shown,hidden\]"),
        ("ppo", {"actor_keys": ["showm"]}, "Did you mean shown"),
        ("ppo", {"actor_keys": ["words"]}, "Text spaces are not supported"),
        ("ppo", {"actor_keys": []}, "is empty"),
        ("ppo", GROUPS | {"shared": True}, "Remove model.shared"),
        ("pqn", GROUPS, "no critic apart from its policy"),
        ("ppo", GROUPS | {"freeze": ["encodr"]}, "Did you mean encoder"),
    ],
)
def test_groups_that_cannot_work_are_refused(train, name, model, message):
    with pytest.raises(ConfigError, match=message):
        train(name, env=Secret, model=model)


class Windfall(Opposites):
    """Both also earn a sum that only `state()` shows."""

    state_space = Box(0, 4, (1,))

    def reset(self, seed=None, options=None):
        result = super().reset(seed)
        self.sum = 4.0 * self.random.integers(2)
        return result

    def step(self, actions):
        obs, rewards, *rest = super().step(actions)
        return obs, {agent: x + self.sum for agent, x in rewards.items()}, *rest

    def state(self):
        return np.array([self.sum], np.float32)


def test_mappo_gives_the_critic_the_state_and_the_policy_its_own_observation(train):
    algo = {"lr": 0.01, "lr_schedule": "linear", "epochs": 4}
    run = train("mappo", env=Windfall, policies="separate", algo=algo, stop={"steps": 1500})
    policy = asyncrl.load(run, policy="right")
    assert [policy.act(np.array([x])) for x in (-1, 1)] == [1, 0]
    values = [policy.value({"observation": [1], "state": [x]}) for x in (0, 4)]
    assert values == pytest.approx([1, 5], abs=0.3)
    with pytest.raises(ConfigError, match="has no state_space"):
        train("mappo", env=Opposites)


def normed(space):
    return nn.Sequential(nn.Linear(space.shape[0], 8), nn.BatchNorm1d(8), nn.Dropout(0.5))


class Freezing(asyncrl.PPO):
    def make_optimizer(self, model):
        model.encoder.requires_grad_(False)
        return super().make_optimizer(model)


@pytest.mark.parametrize("encoder", [None, normed])
@pytest.mark.parametrize("how", ["ppo", "sac", "dqn", "by hand"])
def test_a_frozen_encoder_gives_the_same_features(train, replay_train, how, encoder):
    start = replay_train if how in ("sac", "dqn") else train
    name, model = "ppo" if how == "by hand" else how, {"encoder": encoder}
    env = "CartPole-v1" if how == "dqn" else "Pendulum-v1"
    first = start(name, env=env, model=model)
    if how == "by hand":
        second = start(Freezing, env=env, model=model, init_from=first.dir)
    else:
        second = start(name, env=env, model=model | {"freeze": ["encoder"]}, init_from=first.dir)
    before, after = (asyncrl.load(run).model for run in (first, second))
    obs = torch.randn(5, *before.observation_space.shape)
    assert torch.equal(*(x.encoder(x.preprocess(obs)) for x in (before, after)))
    assert not all(map(torch.equal, before.parameters(), after.parameters()))


def test_a_frozen_encoder_also_holds_the_statistics_of_a_wrapper(train):
    env = {"id": "CartPole-v1", "wrappers": [gymnasium.wrappers.NormalizeObservation]}
    first = train(env=env)
    second = train(env=env, model={"freeze": ["encoder"]}, init_from=first.dir)
    means = [asyncrl.make_env(run).get_wrapper_attr("obs_rms").mean for run in (first, second)]
    assert means[0].any() and np.array_equal(*means)
