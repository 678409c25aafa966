"""A Learner's own networks, reward bonus, priorities and modes."""

import numpy as np
import pytest
import torch
from torch import nn

import asyncrl
from asyncrl.compute import compiler
from asyncrl.runs import checkpoints
from tests.batches import fragments, learner_and_batches, ppo_model
from tests.probes import Constant, Counter, Recorder, continuous, vector


class Mean(asyncrl.Auxiliary):
    def __init__(self):
        super().__init__()
        self.value = nn.Parameter(torch.zeros(()))

    def loss(self, model, batch):
        return 1000 * (self.value - batch.next_obs[:, 0]).square().mean() / 2

    def make_optimizer(self, lr):
        return torch.optim.SGD(self.parameters(), 0.0005, momentum=0.1)


class Helped(asyncrl.PPO):
    def make_auxiliaries(self, model):
        return {"mean": Mean()}


@pytest.mark.parametrize("count", [1, 2])
def test_an_auxiliary_has_its_own_step_and_leaves_the_models_alone(count):
    config, batch = {"epochs": 1}, fragments()
    torch.manual_seed(0)
    plain = asyncrl.PPO(ppo_model(), config)
    plain.update(batch)
    torch.manual_seed(0)
    with asyncrl.LearnerGroup(Helped, ppo_model(), config, count=count) as group:
        assert group.update(batch)["mean_loss"] > 100
        value = group.learner.auxiliaries["mean"].value.item()
        torch.testing.assert_close(group.get_weights(), plain.get_weights())
    assert value == pytest.approx(batch.next_obs[..., 0].mean() / 2, abs=1e-6)


def test_an_auxiliary_and_its_optimiser_are_resumed():
    learner, other = (Helped(ppo_model(), {"epochs": 1}) for _ in range(2))
    learner.update(fragments(0))
    other.load_state_dict(checkpoints.snapshot(learner.state_dict()))
    for each in learner, other:
        each.update(fragments(1))
    torch.testing.assert_close(*(x.auxiliaries["mean"].value for x in (learner, other)))


def bonused(base):
    class Bonused(base):
        def reward_bonus(self, model, batch):
            return 2 * batch.next_obs[:, 0]

    return Bonused


@pytest.mark.parametrize("name", ["ppo", "vector", "dqn"])
def test_a_bonus_is_in_the_units_of_the_raw_reward(train, replay_train, name):
    env = {"factory": Constant, "kwargs": {"length": 1, "ending": "terminated"}}
    algo = {"lr": 0.02, "lr_schedule": "linear", "normalize_reward": True}
    if name == "dqn":
        run = replay_train(
            bonused(asyncrl.DQN), env=env, algo=algo | {"n_step": 1}, stop={"steps": 400}
        )
    else:
        env = vector(Constant, **env["kwargs"]) if name == "vector" else env
        run = train(bonused(asyncrl.PPO), env=env, algo=algo | {"epochs": 20})
    policy = asyncrl.load(run)
    assert policy.model.reward_scale == pytest.approx(1 / 3)
    assert policy.value([1.0]) == pytest.approx(3, abs=0.15)
    assert run.metrics[-1]["learner/bonus"] == 2 and run.summary["return_mean"] == 1


def test_a_bonus_on_transitions_of_several_steps_is_refused(replay_train):
    with pytest.raises(asyncrl.ConfigError, match=r"Set algo\.n_step=1"):
        replay_train(bonused(asyncrl.DQN), env=Counter)


def test_a_loss_sets_its_own_priorities(replay_train):
    seen = []

    class Picky(asyncrl.DQN):
        def loss(self, model, batch):
            seen.append(batch.obs[:, 0])
            self.prioritize(batch, (batch.obs[:, 0] == 2).float())
            return model(batch.obs).square().mean()

    replay_train(Picky, env=Counter, stop={"steps": 300})
    assert (torch.cat(seen[-20:]) == 2).float().mean() > 0.8


@pytest.mark.parametrize("name", ["DQN", "TD3", "SAC", "TQC", "CrossQ"])
def test_a_model_bootstraps_in_evaluation_mode_and_trains_in_training_mode(name):
    calls = []

    class Watching(nn.Module):
        def __init__(self, space):
            super().__init__()
            self.layer = nn.Linear(4, 4)

        def forward(self, x):
            calls.append((torch.is_grad_enabled(), self.training))
            return self.layer(x)

    learner, batches = learner_and_batches(getattr(asyncrl, name), encoder=Watching)
    calls.clear()
    learner.update(batches(0))
    assert set(calls) == {(True, True), (False, False)}
    assert learner.modules["default"].encoder.network.training


def test_critics_of_ones_own_learn_statistics_only_from_replayed_actions(replay_train):
    class Normed(asyncrl.SAC):
        class Model(asyncrl.SAC.Model):
            def make_critics(self, inputs):
                layers = nn.Linear(inputs, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 1)
                return asyncrl.Ensemble([nn.Sequential(*layers)])

    run = replay_train(Normed, env=continuous(Counter))
    assert asyncrl.load(run).model.critics[0][1].num_batches_tracked == run.summary["updates"]


def test_any_learner_can_have_a_model_with_a_schedule(record):
    class Cooling(asyncrl.ActorCritic, asyncrl.OffPolicyModel):
        def act(self, inputs, deterministic):
            heat = self.anneal(1.0, 0.0, 64).expand(len(inputs.env))
            return super().act(inputs, deterministic) | {"heat": heat}

    algorithm = type("Cooled", (Recorder,), {"Model": Cooling})
    _, batches = record(algorithm, env=Counter, algo={"max_lag": 0})
    assert [np.unique(x.extras["heat"]).tolist() for x in batches] == [[1], [0.5], [0], [0]]


class Scale(asyncrl.Auxiliary):
    """Its loss has a gradient of 2 for itself, and one for the model too."""

    def __init__(self):
        super().__init__()
        self.value = nn.Parameter(torch.ones(()))

    def loss(self, model, batch):
        return 2 * self.value + 5 * model.bias.sum()

    def make_optimizer(self, lr):
        return torch.optim.SGD(self.parameters(), lr)


class Entangled(asyncrl.Learner):
    def make_optimizer(self, model):
        return torch.optim.SGD(model.parameters(), self.config.lr)

    def make_auxiliaries(self, model):
        return {"scale": Scale()}

    def loss(self, model, batch):
        return 3 * model.bias.sum() + 7 * self.auxiliaries["scale"].value


@pytest.mark.parametrize("compile", [False, True])
def test_an_auxiliary_and_its_model_are_each_trained_by_their_own_loss_alone(monkeypatch, compile):
    monkeypatch.setattr(compiler, "compile_graph", torch._dynamo.lookup_backend("aot_eager"))
    learner = Entangled(model := nn.Linear(1, 1), {"lr": 0.1, "max_grad_norm": None})
    learner.accelerate(compile)
    nn.init.zeros_(model.bias)
    for _ in range(4):
        learner.update(asyncrl.Batch(reward=np.zeros(2, np.float32)))
    assert model.bias.item() == pytest.approx(-4 * 0.3)
    assert learner.auxiliaries["scale"].value.item() == pytest.approx(1 - 4 * 0.2)
    assert learner.compile_status()[0] == compile


def test_an_auxiliary_that_would_step_the_models_weights_is_refused():
    class Sharing(Entangled):
        def make_auxiliaries(self, model):
            (scale := Scale()).model = model
            return {"scale": scale}

    with pytest.raises(asyncrl.ConfigError, match="auxiliary scale holds the model's weight"):
        Sharing(nn.Linear(1, 1))


def test_an_auxiliary_that_a_language_learner_would_never_train_is_refused():
    class Helping(asyncrl.GRPO):
        make_auxiliaries = Entangled.make_auxiliaries

    with pytest.raises(asyncrl.ConfigError, match="does not train auxiliaries"):
        Helping(nn.Linear(1, 1))


def test_an_auxiliary_that_only_one_side_of_a_resume_has_is_named():
    helped, plain = Helped(ppo_model()), asyncrl.PPO(ppo_model())
    with pytest.warns(UserWarning, match="auxiliary mean starts untrained"):
        helped.load_state_dict(plain.state_dict())
    with pytest.warns(UserWarning, match="auxiliary mean is no longer made"):
        plain.load_state_dict(helped.state_dict())
