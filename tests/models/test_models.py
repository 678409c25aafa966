import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete
from torch import distributions as reference

from asyncrl import ActorCritic, Batch
from asyncrl.models import distributions, shortcut
from asyncrl.models.config import ModelConfig
from asyncrl.models.critics import Critics
from asyncrl.models.dense import Tower, dense
from asyncrl.models.inference import Inference
from asyncrl.models.moments import RunningMoments
from asyncrl.seeds import keeping_globals


def distribution_pairs():
    torch.manual_seed(0)
    x, log_std = torch.randn(2, 3), torch.randn(3) / 2
    many = x.expand(20_000, 2, 3)
    return [
        (distributions.Categorical(many, 1), reference.Categorical(logits=many)),
        (distributions.Bernoulli(many[:, 0], 1), reference.Bernoulli(logits=many[:, 0])),
        (distributions.Normal(many[:, 0], log_std), reference.Normal(many[:, 0], log_std.exp())),
    ]


@pytest.mark.parametrize(("ours", "theirs"), distribution_pairs())
def test_distributions_agree_with_those_of_torch(ours, theirs):
    sample = ours.sample()
    torch.testing.assert_close(ours.log_prob(sample), theirs.log_prob(sample.float()).sum(-1))
    torch.testing.assert_close(ours.entropy(), theirs.entropy().sum(-1))
    assert (ours.log_prob(sample) + ours.entropy()).mean().abs() < 0.03
    assert (ours.mode() == theirs.mode).all()


def test_a_new_policy_is_uniform_over_a_multidiscrete_space():
    model = ActorCritic(MultiBinary([2, 3]), MultiDiscrete([2, 3]))
    outputs = model.act(Batch(obs=torch.zeros(500, 2, 3)), deterministic=False)
    assert outputs["log_prob"].tolist() == pytest.approx([-1.7918] * 500, abs=1e-4)
    assert outputs["action"].amax(0).tolist() == [1, 2]


def test_running_moments_are_those_of_all_rows():
    rows, moments = torch.randn(100, 3) * 5 + 1000, RunningMoments((3,))
    for part in rows.split([1, 60, 39]):
        moments.update(part)
    torch.testing.assert_close(moments.mean, rows.double().mean(0))
    torch.testing.assert_close(moments.variance, rows.double().var(0, correction=0))


@pytest.mark.parametrize("action_space", [Discrete(3, start=-1), Box(-2, 5, (2,), np.float64)])
@pytest.mark.parametrize("config", [ModelConfig(), ModelConfig([], "relu", True, False, -1.0)])
@pytest.mark.parametrize("deterministic", [True, False])
def test_acting_in_numpy_matches_the_torch_model_after_weights_change(
    action_space, config, deterministic
):
    torch.manual_seed(0)
    acting, trained = (ActorCritic(Box(-9, 9, (4,)), action_space, config) for _ in range(2))
    assert shortcut.applies_to(acting)
    inference = Inference(acting, deterministic=deterministic)
    obs = torch.randn(20_000, 4) * 3 + 1
    trained.preprocess.update(obs[:50] / 5)
    with torch.no_grad():
        for parameter in trained.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
        inference.load(5, trained.state_dict())
        outputs = Batch(inference({"obs": obs.numpy()})).map(torch.from_numpy)
        policy = trained(Batch(obs=obs)).policy
        close = {"atol": 1e-4, "rtol": 1e-4}
        torch.testing.assert_close(outputs.log_prob, policy.log_prob(outputs.action), **close)
        torch.testing.assert_close(outputs.env_action, trained.to_env(outputs.action))
        if deterministic:
            torch.testing.assert_close(outputs.action, policy.mode(), **close)
        else:
            assert (outputs.log_prob + policy.entropy()).mean().abs() < 0.03
    assert (outputs.version == 5).all()


@pytest.mark.parametrize("activation", ["tanh", "relu"])
@pytest.mark.parametrize("used", [[0], [1], [2], [1, 2], [4], [0, 1, 2, 3, 4]])
@pytest.mark.parametrize("order", [1, 2])
def test_dense_layers_in_numpy_have_the_values_and_derivatives_of_torch(activation, used, order):
    torch.manual_seed(0)
    layers = torch.nn.ModuleList(
        torch.nn.Linear(*x) for x in [(3, 5), (5, 4), (4, 2), (4, 1), (3, 2), (2, 1)]
    )
    x = torch.randn(9, 3, requires_grad=True)
    inputs = [x, *layers.parameters()]

    def derivatives(threads):
        with keeping_globals():
            torch.set_num_threads(threads)
            outputs = dense(
                x, activation, Tower(layers[:2], layers[2:4]), Tower(layers[4:5], layers[5:])
            )
        assert ("Dense" in outputs[0].grad_fn.name()) == (threads == 1)
        loss = sum(outputs[i].sin().sum() for i in used)
        if order == 2:
            loss = torch.autograd.grad(loss, x, create_graph=True)[0].square().sum()
        return outputs, torch.autograd.grad(loss, inputs, materialize_grads=True)

    torch.testing.assert_close(derivatives(threads=1), derivatives(threads=2))


@pytest.mark.parametrize(("activation", "hidden"), [("tanh", [5, 4]), ("relu", [5]), ("relu", [])])
@pytest.mark.parametrize("members", [None, slice(1), torch.tensor([2, 0])])
@pytest.mark.parametrize("use", ["all", "least", "frozen", "twice"])
@pytest.mark.parametrize("intel", [False, True])
def test_critics_in_numpy_have_the_values_and_derivatives_of_torch(
    monkeypatch, activation, hidden, members, use, intel
):
    monkeypatch.setattr("asyncrl.models.critics._ON_INTEL", intel)
    torch.manual_seed(0)
    critics = Critics(3, 5, hidden, activation)
    features, action = (torch.randn(9, width, requires_grad=True) for width in (3, 2))

    def derivatives(threads):
        with keeping_globals():
            torch.set_num_threads(threads)
            values = critics(features, action, members, frozen=use == "frozen")
        assert ("Ensemble" in values.grad_fn.name()) == (threads == 1)
        loss = (values if use == "all" else values.amin(0)).sin().sum()
        if use == "twice":
            loss = torch.autograd.grad(loss, action, create_graph=True)[0].square().sum()
        inputs = [features, action, *critics.parameters()]
        return values, torch.autograd.grad(loss, inputs, materialize_grads=True)

    torch.testing.assert_close(derivatives(threads=1), derivatives(threads=2))
