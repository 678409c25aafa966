"""Whatever a user does to a model's modules or an algorithm's methods is what runs."""

import pytest
import torch
from gymnasium.spaces import Box, Discrete
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import asyncrl
from asyncrl import PPO, SAC, ActorCritic, Batch
from tests.batches import fragments, ppo_model
from tests.probes import Counter, Match


class Tilted(nn.Linear):
    def forward(self, x):
        return super().forward(x) + torch.tensor([2.0, 0.0])


def test_a_head_that_overrides_forward_is_used_for_acting_and_for_training(train):
    class TiltedModel(ActorCritic):
        def __init__(self, *args):
            super().__init__(*args)
            self.policy_head.heads[0].layer = Tilted(self.feature_size, 2)

    class Checked(PPO):
        Model = TiltedModel

    run = train(Checked, env=Counter, algo={"max_lag": 0})
    assert all(row["learner/approx_kl"] == pytest.approx(0, abs=1e-9) for row in run.metrics)
    assert all(row["learner/entropy"] < 0.6 for row in run.metrics)


@pytest.mark.parametrize("name", ["ppo", "sac", "dqn"])
def test_the_hook_of_every_module_with_weights_fires_in_training(train, replay_train, name):
    expected, fired = set(), set()

    class Hooked(getattr(asyncrl, name.upper())):
        def make_optimizer(self, model):
            for path, module in model.named_modules():
                holder = isinstance(module, nn.ModuleList | nn.ParameterList)
                if path and not holder and list(module.parameters()):
                    expected.add(path)
                    module.register_forward_hook(lambda *_, path=path: fired.add(path))
            return super().make_optimizer(model)

    env = {"factory": Match, "kwargs": {"continuous": name == "sac"}}
    (train if name == "ppo" else replay_train)(Hooked, env=env)
    assert fired == expected and len(expected) > 2


@pytest.mark.parametrize("wrap", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm])
def test_a_layer_under_spectral_norm_is_trained(wrap):
    model = ppo_model()
    weight = next(x for x in wrap(model.encoder.layers[1]).parameters() if x.ndim == 2)
    before = weight.detach().clone()
    PPO(model).update(fragments())
    assert weight.grad.any() and not torch.equal(weight, before)


def test_a_patched_method_of_an_algorithm_is_used(replay_train, monkeypatch):
    @torch.no_grad()
    def returns(self, model, batch):
        return torch.full_like(batch.reward, 1000)

    monkeypatch.setattr(SAC, "returns", returns)
    run = replay_train("sac", env={"factory": Match, "kwargs": {"continuous": True}})
    assert run.metrics[-1]["learner/td_error"] > 900


def test_a_patched_act_is_used(record, monkeypatch):
    @torch.no_grad()
    def act(self, inputs, deterministic):
        ones = torch.ones(len(inputs.obs))
        return {"action": ones.long(), "log_prob": -ones}

    monkeypatch.setattr(ActorCritic, "act", act)
    _, batches = record(env=Counter)
    assert batches and all((batch.action == 1).all() for batch in batches)


def test_a_trace_of_a_model_is_right_for_other_inputs():
    model = ActorCritic(Box(-9, 9, (4,)), Discrete(2))

    def outputs(obs):
        found = model(Batch(obs=obs))
        return found.value, found.policy.log_probs

    other = torch.randn(5, 4)
    torch.testing.assert_close(make_fx(outputs)(torch.zeros(5, 4))(other), outputs(other))


def test_a_cnn_has_each_weight_under_one_name():
    model = ActorCritic(Box(0, 255, (4, 84, 84), "uint8"), Discrete(6))
    tensors = model.state_dict(keep_vars=True).values()
    assert len({id(x) for x in tensors}) == len(tensors)
