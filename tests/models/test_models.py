import itertools

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete
from torch import distributions as reference

from asyncrl import ActorCritic, Batch
from asyncrl.models import distributions
from asyncrl.models.config import ModelConfig
from asyncrl.models.critics import Critics
from asyncrl.models.inference import Acting, Inference
from asyncrl.models.memory import Memories
from asyncrl.models.moments import RunningMoments
from tests.batches import ppo_model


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
def test_inference_gives_what_the_model_does_after_weights_change(
    action_space, config, deterministic
):
    torch.manual_seed(0)
    acting, trained = (ActorCritic(Box(-9, 9, (4,)), action_space, config) for _ in range(2))
    inference = Inference(acting, Acting(deterministic=deterministic))
    obs = torch.randn(20_000, 4) * 3 + 1
    trained.preprocess.update(obs[:50] / 5)
    with torch.no_grad():
        for parameter in trained.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
        inference.load(5, trained.state_dict())
        outputs = Batch(inference.act({"obs": obs.numpy()})).map(torch.from_numpy)
        policy = trained(Batch(obs=obs)).policy
        close = {"atol": 1e-4, "rtol": 1e-4}
        torch.testing.assert_close(outputs.log_prob, policy.log_prob(outputs.action), **close)
        torch.testing.assert_close(outputs.env_action, trained.to_env(outputs.action))
        if deterministic:
            torch.testing.assert_close(outputs.action, policy.mode(), **close)
        else:
            assert (outputs.log_prob + policy.entropy()).mean().abs() < 0.03
    assert (outputs.version == 5).all()


@pytest.mark.parametrize(("activation", "hidden"), [("tanh", [5, 4]), ("relu", [5]), ("relu", [])])
@pytest.mark.parametrize("members", [None, slice(1), torch.tensor([2, 0])])
@pytest.mark.parametrize("frozen", [False, True])
def test_critics_are_separate_networks(activation, hidden, members, frozen):
    torch.manual_seed(0)
    critics = Critics(3, [5, *hidden, 1], activation)
    features, action = (torch.randn(9, width, requires_grad=True) for width in (3, 2))

    def one(i):
        x = torch.cat([features, action], 1)
        for depth, (weight, bias) in enumerate(zip(critics.weights, critics.biases, strict=True)):
            x = (getattr(x, activation)() if depth else x) @ weight[i] + bias[i]
        return x[:, 0]

    values = critics(features, action, members, frozen)
    expected = torch.stack([one(i) for i in range(3)])
    torch.testing.assert_close(values, expected if members is None else expected[members])
    values.sum().backward()
    assert action.grad.any() and all((x.grad is None) == frozen for x in critics.parameters())


def test_memories_have_the_values_and_gradients_of_torchs_gru_across_breaks():
    torch.manual_seed(0)
    memories, cells = Memories(2, 3), [torch.nn.GRUCell(3, 3) for _ in range(2)]
    for cell, memory in zip(cells, memories, strict=True):
        cell.load_state_dict(memory.cell.state_dict())
    x, stored = torch.randn(2, 2, 7, 4, 3)
    done, linked = torch.rand(7, 4) < 0.3, torch.rand(7, 4) < 0.7
    expected = torch.zeros(2, 7, 4, 3)
    for i, row in itertools.product(range(2), range(4)):
        state = stored[i, 0, row]
        for t in range(7):
            expected[i, t, row] = state = cells[i](x[i, t, row], state)
            state = state * ~done[t, row] if linked[t, row] else stored[i, (t + 1) % 7, row]
    output, after = memories(x, stored, done, linked)
    torch.testing.assert_close((output, after), (x + expected, expected))
    torch.testing.assert_close(memories(x[:, 0], stored[:, 0])[1], expected[:, 0])
    ours = torch.autograd.grad(after.sin().sum(), list(memories.parameters()))
    theirs = torch.autograd.grad(expected.sin().sum(), [p for x in cells for p in x.parameters()])
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("name", ["version", "env_action"])
def test_an_output_that_would_be_overwritten_is_refused(name):
    model = ppo_model()
    model.act = lambda inputs, _: dict.fromkeys(["action", name], inputs.obs[:, 0].long())
    with pytest.raises(ValueError, match=f"an output named {name}"):
        Inference(model).act({"obs": np.zeros((2, 4), np.float32)})
