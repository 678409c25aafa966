"""What a loss gets from datasets and from transitions of several steps."""

import gymnasium
import minari
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box

import asyncrl
from asyncrl import Batch, ConfigError
from tests.probes import Counter, Masked, replayed


@pytest.fixture(autouse=True)
def datasets(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))


def save(name, env, episodes):
    """Each episode is its observations and its actions, and has no flag at its end."""
    buffers = [
        minari.data_collector.EpisodeBuffer(
            observations=np.float32(obs)[:, None],
            actions=np.array(actions, env.action_space.dtype),
            rewards=[1.0] * len(actions),
            terminations=[False] * len(actions),
            truncations=[False] * len(actions),
        )
        for obs, actions in episodes
    ]
    spaces = {"observation_space": env.observation_space, "action_space": env.action_space}
    with pytest.warns(UserWarning):
        minari.create_dataset_from_buffers(name, buffers, **spaces)


def mixing(dataset, **arguments):
    return {"sampler": {"_target_": asyncrl.WithDataset, "dataset": dataset, **arguments}}


class Valve(gymnasium.Env):
    observation_space, action_space = Box(-1, 1, (1,)), Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), float(np.clip(action[0], -1, 1)), True, False, {}


def test_a_clone_does_what_the_env_did_with_commands_beyond_its_bounds(tmp_path, recwarn):
    save("valve-v0", Valve, [([0, 0], [[command]]) for command in (8, -1, -1, -1)])
    algo = {"dataset": "valve-v0", "lr": 0.02, "lr_schedule": "linear"}
    settings = {"launcher": "inline", "stop": {"steps": 30_000}, "run": {"dir": tmp_path / "run"}}
    run = asyncrl.train("bc", env=Valve, algo=algo, quiet=True, **settings)
    assert asyncrl.load(run).act([0.0]) == pytest.approx([-0.5], abs=0.05)
    assert any("1 of the 4 actions in valve-v0 are beyond" in str(x.message) for x in recwarn)


def test_a_recorded_episode_with_no_flag_does_not_lead_into_the_next(replay_train):
    save("stops-v0", Counter, [([0, 0], [0])] * 3)
    algorithm, rows = replayed("dqn")
    replay_train(algorithm, env=Counter, replay=mixing("stops-v0", share=1))
    assert (rows().reward == 1).all()


class Labelling(asyncrl.Loop):
    async def run_episode(self):
        step = await self.reset()
        while not step.done:
            action = await self.agent.act(step)
            step = await self.step(action)
            await self.agent.observe(action, step, {"label": 7.0})


@pytest.mark.parametrize("share", [0.5, 1])
def test_live_rows_keep_the_fields_that_a_dataset_lacks(replay_train, share):
    class Restricted(Counter):
        def reset(self, **kwargs):
            return super().reset(**kwargs)[0], {"action_mask": [1, 0]}

        def step(self, action):
            return *super().step(action)[:4], {"action_mask": [1, 0]}

    save("plain-v0", Counter, [([0, 1, 2], [0, 1])])
    algorithm, rows = replayed("dqn")
    with pytest.warns(UserWarning, match="label will be 0 in its rows"):
        replay = mixing("plain-v0", share=share)
        replay_train(algorithm, env=Restricted, loop=Labelling, replay=replay)
    batch = rows()
    assert (live := batch.id >= 0).mean() == 1 - share
    assert ((batch.env >= 0) == live).all() and (batch.extras["label"] == 7 * live).all()
    assert (batch.episode_step == batch.obs[:, 0]).all()
    for mask in batch.action_mask, batch.next_action_mask:
        assert mask[:, 0].all() and (mask[:, 1] == ~live).all()


@pytest.mark.parametrize("make", [np.array, torch.tensor])
def test_joining_keeps_the_fields_of_both_sides(make):
    first = Batch(reward=make([1.0]), env=make([3]), extras={"a": make([2.0])})
    second = Batch(reward=make([4.0]), action_mask=make([[False]]), extras={"b": make([5.0])})
    assert first.join(second).map(lambda x: x.tolist()) == {
        "reward": [1, 4],
        "env": [3, -1],
        "action_mask": [[True], [False]],
        "extras": {"a": [2, 0], "b": [0, 5]},
    }


def test_joining_and_cutting_to_one_step_fit_in_a_compiled_graph():
    def total(batch):
        rows = batch.one_step().rows()
        return rows.join({"reward": 2 * rows.reward}).reward.sum()

    batch = Batch(reward=torch.full((2,), 3.0), first_step={"reward": torch.ones(2)})
    assert torch.compile(total, backend="eager", fullgraph=True)(batch) == 6


def test_a_share_that_rounds_to_no_row_is_refused(replay_train):
    save("plain-v0", Counter, [([0, 1], [0])])
    with pytest.raises(ConfigError, match="leaves no row for the dataset"):
        replay_train("dqn", env=Counter, replay=mixing("plain-v0", share=0.01))


@pytest.mark.parametrize("kind", ["plain", "recurrent", "dataset", "masked", "scaled"])
def test_an_auxiliary_gets_single_steps_while_the_loss_gets_several(replay_train, kind):
    own, others = [], []

    class Watching(asyncrl.Auxiliary):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(()))

        def loss(self, model, batch):
            own.append(Batch(batch, reward=batch.reward / model.reward_scale))
            return self.weight.square()

    class Helped(asyncrl.DQN):
        def make_auxiliaries(self, model):
            return {"watching": Watching()}

        def loss(self, model, batch):
            others.append(batch.discount[batch.discount > 0].min())
            return super().loss(model, batch)

    save("plain-v0", Counter, [([0, 1, 2, 3], [0, 1, 0])])
    settings = {
        "recurrent": {"model": {"recurrent": True}},
        "dataset": {"replay": mixing("plain-v0")},
        "masked": {"env": Masked},
        "scaled": {"algo": {"normalize_reward": True}},
    }
    env = {"factory": Counter, "kwargs": {"length": 5, "ending": "terminated"}}
    replay_train(Helped, **{"env": env, "stop": {"steps": 64}} | settings.get(kind, {}))
    assert min(others) == pytest.approx(0.99**3)
    for batch in own:
        if kind == "masked":
            assert (batch.next_obs["t"] == batch.obs["t"] + 1).all()
            assert (batch.next_action_mask.all(1) == (batch.obs["t"] == 2)).all()
        else:
            assert (batch.next_obs == batch.obs + 1).all()
            assert (batch.terminated == (batch.obs[:, 0] == 4)).all()
            torch.testing.assert_close(batch.reward, torch.ones_like(batch.reward))
        torch.testing.assert_close(batch.discount, 0.99 * ~batch.terminated)
