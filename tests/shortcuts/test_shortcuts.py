import copy
import functools

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete

from asyncrl import PPO, SAC, Batch, shortcuts
from asyncrl.data import map_nest, stack
from asyncrl.models.config import ModelConfig
from asyncrl.training import plan as planning
from tests.training.test_config import compose

VECTOR = Box(-5, 5, (3,), np.float64)
MIXED = Dict(place=Box(-1, 1, (2, 2)), kind=Discrete(3, start=1))
SHAPE = 6, 20


def draws(space):
    space.seed(len(str(space)))
    rows = stack([space.sample() for _ in range(2 * np.prod(SHAPE))])
    return [map_nest(lambda x, i=i: x[i::2].reshape(*SHAPE, *x.shape[1:]), rows) for i in (0, 1)]


def steps(model, random):
    obs, next_obs = draws(model.observation_space)
    space = model.action_space
    if isinstance(space, Discrete):
        action = random.integers(space.n, size=SHAPE)
    else:
        action = random.uniform(-1, 1, (*SHAPE, *space.shape)).astype(np.float32)
    reward = random.normal(size=SHAPE).astype(np.float32)
    return Batch(obs=obs, next_obs=next_obs, action=action, reward=reward, extras={})


def shaken(model):
    """Heads start near 0, which would hide a wrong sign or a missing factor."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.3 * torch.randn_like(parameter)
    return model


def assert_same_updates(algorithm, model, config, batch, helper):
    """Gradients are compared too, because Adam would hide a wrong scale."""
    quick = shortcuts.find(algorithm, model, config)
    pair = algorithm(copy.deepcopy(model), config), quick(model, config, helper=helper)
    for seed in range(2):
        results = []
        for learner in pair:
            torch.manual_seed(seed)
            learner.progress = 0.25
            metrics, state = learner.update(batch), learner.state_dict()
            gradients = {k: x.grad for k, x in learner.modules["default"].named_parameters()}
            results.append({"metrics": metrics, "gradients": gradients, "state": state})
        torch.testing.assert_close(*results, rtol=2e-3, atol=2e-5)
    return pair, metrics


@pytest.mark.parametrize("helper", [False, True])
@pytest.mark.parametrize(
    ("obs", "action", "model", "algo", "given"),
    [
        (VECTOR, Discrete(3), {}, {}, ()),
        (VECTOR, Discrete(4), {}, {"entropy_coef": 0.3}, ("action_mask", "valid")),
        (MIXED, Discrete(2), {"hidden": [8], "activation": "relu"}, {"max_grad_norm": None}, ()),
        (VECTOR, Box(-1, 1, (2,)), {"hidden": [7, 5, 6]}, {"entropy_coef": 0.3}, ("valid",)),
        (
            VECTOR,
            Box(-1, 1, (1,)),
            {"hidden": []},
            {"clip_schedule": "linear", "value_coef": 2},
            (),
        ),
    ],
)
def test_ppo_by_hand_equals_ppo_by_autograd(obs, action, model, algo, given, helper):
    torch.manual_seed(0)
    random = np.random.default_rng(0)
    model = shaken(PPO.Model(obs, action, ModelConfig(**model)))
    batch = steps(model, random)
    batch.terminated, batch.truncated, valid = random.random((3, *SHAPE)) < 0.1
    if "valid" in given:
        batch.valid = ~valid
    if "action_mask" in given:
        batch.action_mask = (random.random((*SHAPE, 4)) < 0.5) | np.eye(4, dtype=bool)[batch.action]
    with torch.no_grad():
        tensors = batch.map(torch.tensor)
        batch.log_prob = model(tensors).policy.log_prob(tensors.action) + 0.3 * torch.randn(SHAPE)
    config = PPO.Config(epochs=2, minibatch_size=50, **algo)
    _, metrics = assert_same_updates(PPO, model, config, batch, helper)
    assert 0.1 < metrics["clip_fraction"] < 0.9


@pytest.mark.parametrize("helper", [False, True])
@pytest.mark.parametrize(
    ("obs", "action", "model", "algo", "prioritized"),
    [
        (VECTOR, Box(-2, 2, (3,)), {"activation": "relu"}, {}, False),
        (MIXED, Box(0, 1, (2, 2)), {"hidden": [9]}, {"critics": 3, "max_grad_norm": 0.1}, True),
        (VECTOR, Box(-1, 1, (1,)), {"hidden": []}, {"critics": 1, "target_entropy": 0.5}, True),
    ],
)
def test_sac_by_hand_equals_sac_by_autograd(obs, action, model, algo, prioritized, helper):
    torch.manual_seed(0)
    random, config = np.random.default_rng(0), SAC.Config(temperature=0.4, tau=0.3, **algo)
    model = shaken(SAC.Model(obs, action, ModelConfig(**model), config))
    model.log_std.bias.data[0] = 2  # So that some deviations are at their bound.
    batch = steps(model, random)
    batch.discount, weight = random.random((2, *SHAPE), np.float32)
    if prioritized:
        batch.weight, batch.id = weight, random.integers(1000, size=SHAPE)
    pair, _ = assert_same_updates(SAC, model, config, batch, helper)
    priorities = [learner.take_priorities() for learner in pair]
    assert bool(priorities[0]) == prioritized
    torch.testing.assert_close(*priorities, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("quick", [shortcuts.QuickPPO, shortcuts.QuickSAC])
def test_the_code_that_a_shortcut_repeats_has_not_changed(quick):
    found = shortcuts.digest_of(quick)
    assert quick.digest == found, f"Make {quick.__name__} match, and set its digest to {found}."


def plan(line):
    return planning.make_plan(compose(f"{line} device=cpu"))


class Own(PPO):
    pass


@pytest.mark.parametrize(
    ("line", "helper"),
    [
        ("env=cartpole", False),
        ("env=cartpole learners.threads=2", True),
        ("algo=sac env.id=Pendulum-v1", True),
        ("algo=sac env.id=Pendulum-v1 algo.batch_size=32", False),
        ("algo=sac env.id=Pendulum-v1 learners.threads=1", False),
    ],
)
def test_stock_algorithms_take_a_shortcut_with_a_helper_if_large(monkeypatch, line, helper):
    monkeypatch.setattr(planning.cpu, "cores", lambda: 8)
    assert (plan(line).shortcut.keywords, plan(line).threads) == ({"helper": helper}, 1)


@pytest.mark.parametrize(
    "line",
    [
        f"env.id=CartPole-v1 algo={__name__}.Own",
        "env=cartpole model.recurrent=true",
        "env=cartpole model.shared=true",
        "env=cartpole model.hidden=[1025]",
        "env=cartpole learners.count=2",
        "env=cartpole learners.threads=3",
        "env=pong model.shared=false",
        "algo=redq env.id=Pendulum-v1",
        "algo=sac env.id=Pendulum-v1 algo.sde=true",
        "algo=sac env.id=Pendulum-v1 algo.loss=huber",
        "algo=sac env.id=Pendulum-v1 algo.policy_delay=2",
        "algo=sac env.id=Pendulum-v1 algo.mean_bound=2",
        "algo=sac env.id=Pendulum-v1 algo.learn_temperature=false",
    ],
)
def test_what_a_shortcut_does_not_cover_goes_through_autograd(line):
    assert plan(line).shortcut is None


def test_a_changed_objective_is_the_one_that_trains(monkeypatch, train):
    @functools.wraps(PPO.objective)
    def objective(self, outputs, batch):
        return 7 + 0 * outputs.value.sum()

    monkeypatch.setattr(PPO, "objective", objective)
    run = train(env="cartpole", launcher="inline", stop={"steps": 1})
    assert run.metrics[-1]["learner/loss"] == 7


def update_on_unlikely_actions(log_prob):
    model = PPO.Model(VECTOR, Discrete(2))
    batch = steps(model, np.random.default_rng(0))
    batch.terminated = batch.truncated = np.zeros(SHAPE, bool)
    batch.log_prob = np.full(SHAPE, log_prob, np.float32)
    shortcuts.QuickPPO(model, PPO.Config(epochs=1)).update(batch)
    return model


@pytest.mark.filterwarnings("error")
def test_a_huge_gradient_is_still_clipped():
    gradients = [x.grad.flatten() for x in update_on_unlikely_actions(-55).parameters()]
    assert torch.cat(gradients).norm() == pytest.approx(0.5, rel=1e-3)


@pytest.mark.filterwarnings("error")
def test_a_shortcut_that_diverges_says_so():
    with pytest.raises(FloatingPointError, match="Training diverged"):
        update_on_unlikely_actions(-1000)
