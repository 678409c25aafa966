"""XQC, against naive forms of its maths."""

import copy
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box

import asyncrl
from asyncrl.algorithms.xqc import NormalisedLinear, project
from asyncrl.models.config import ModelConfig
from asyncrl.planning.planner import make_plan
from tests.batches import OBSERVATIONS, fragments, transitions
from tests.config.test_config import compose


def made(**settings):
    config = asyncrl.XQC.Config(**settings)
    model = asyncrl.XQC.Model(OBSERVATIONS, Box(-1, 1, (2,)), ModelConfig([8, 8]), config)
    return asyncrl.XQC(model, config), model


def naive_projection(returns, chances, atoms):
    wanted, gap = [0.0] * len(atoms), atoms[1] - atoms[0]
    for value, chance in zip(returns, chances, strict=True):
        place = (min(max(value, atoms[0]), atoms[-1]) - atoms[0]) / gap
        below = min(math.floor(place), len(atoms) - 2)
        wanted[below] += chance * (below + 1 - place)
        wanted[below + 1] += chance * (place - below)
    return wanted


def test_a_projection_keeps_the_mean_and_puts_what_is_beyond_on_the_last_atom():
    atoms, chances = torch.linspace(-2, 2, 5), torch.tensor([[0.5, 0.25, 0.25]] * 2)
    wanted = project(torch.tensor([[-2, 0.25, 1], [-9, 2, 9]]), chances, atoms)
    assert wanted.tolist() == [[0.5, 0, 0.1875, 0.3125, 0], [0.5, 0, 0, 0, 0.5]]
    assert wanted[0] @ atoms == -2 * 0.5 + 0.25 * 0.25 + 0.25


def test_the_loss_is_the_cross_entropy_with_the_lowest_target_a_step_later():
    learner, model = made(atoms=7, value_limit=3, temperature=0.3, learn_temperature=False, lr=0.05)
    learner.update(transitions())  # The target now differs from the critics.
    batch = transitions(shape=(1, 6)).rows().map(torch.as_tensor)
    batch.weight = torch.rand(6)
    before, target = copy.deepcopy(model), copy.deepcopy(learner.target).train()
    torch.manual_seed(0)
    loss = learner.critic_loss(model, batch, model.features(batch.obs))
    torch.manual_seed(0)
    before.actor.eval()
    action, log_prob = before.sample(batch.next_obs)
    x = torch.cat([torch.cat([batch.obs, batch.action], 1), torch.cat([batch.next_obs, action], 1)])
    atoms, terms = model.atoms.tolist(), []
    for row in range(6):
        ahead = min((each(x)[6 + row].softmax(0) for each in target), key=model.atoms.dot)
        soft = [atom - 0.3 * log_prob[row].item() for atom in atoms]
        returns = [(batch.reward[row] + batch.discount[row] * value).item() for value in soft]
        wanted = torch.tensor(naive_projection(returns, ahead.tolist(), atoms))
        for critic in before.critics:
            terms.append(-batch.weight[row] * wanted @ critic(x)[row].log_softmax(0))
    assert loss.item() == pytest.approx(torch.stack(terms).mean().item(), rel=1e-5)


def test_weights_turn_and_keep_unit_norm():
    learner, model = made(lr=0.1, policy_delay=1)
    weights = [x.linear.weight for x in model.modules() if isinstance(x, NormalisedLinear)]
    first = copy.deepcopy(weights)
    learner.update(transitions())
    assert len(weights) == 6
    for weight, earlier in zip(weights, first, strict=True):
        assert not torch.allclose(weight, earlier, atol=0.01)
        torch.testing.assert_close(weight.norm(dim=1), torch.ones(8))


def steps_of(rewards, truncated=False):
    steps = fragments(shape=(len(rewards), 1))
    steps.reward = np.array(rewards, "f")[:, None]
    steps.terminated[:], steps.truncated[:] = False, truncated
    return steps


@pytest.mark.parametrize(
    ("steps", "largest"),
    [
        (steps_of([0] * 999 + [-1000]), 1000),  # A deviation would make this rare reward huge.
        (steps_of([1] * 200, truncated=True), 10),  # Each episode's own return is only 1.
    ],
)
def test_rewards_are_scaled_so_that_values_fit_the_atoms(steps, largest):
    learner, model = made(gamma=0.9, value_limit=4, return_share=0.5)
    learner.observe(steps)
    assert model.reward_scale.item() == pytest.approx(2 / largest)


def test_values_that_stay_beyond_the_atoms_are_named():
    learner, _ = made(normalize_reward=False, value_limit=0.01, learn_temperature=False)
    with pytest.warns(UserWarning, match="Raise algo.value_limit"):
        for _ in range(100):
            metrics = learner.update(transitions(shape=(1, 16)))
    assert metrics["beyond_atoms"] > 0.9


@pytest.mark.slow
def test_it_learns_on_an_env_of_tensors(replay_train, monkeypatch):
    """The score is the one that the example must pass with PPO."""
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    algo = {"lr": 0.003, "tau": 0.05, "gamma": 0.9, "batch_size": 64, "updates_per_step": 0.2}
    settings = {"algo": algo, "model": {"hidden": [32, 32]}, "stop": {"steps": 6000}}
    run = replay_train("xqc", env={"factory": "torch_env.Pucks"}, **settings)
    assert asyncrl.evaluate(run, 20)["return_mean"] > -15


def test_the_large_preset_has_the_papers_size_over_a_narrow_preset_of_the_env():
    config = make_plan(compose("algo=xqc_large env=halfcheetah")).config
    assert (config.model.hidden, config.algo.critic_hidden) == ([256] * 4, [512] * 4)
    paper = asyncrl.XQC.Config()
    for name in ("lr", "tau", "policy_delay"):
        assert getattr(config.algo, name) == getattr(paper, name)
    assert config.algo.updates_per_step == 2
