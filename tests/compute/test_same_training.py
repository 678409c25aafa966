"""Compiling changes the speed and nothing else."""

import functools
import random

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch import nn
from torch._inductor.utils import run_and_get_code

import asyncrl
from asyncrl.compute import compiler
from asyncrl.compute.compiled import Compiled
from asyncrl.compute.precision import computing_in
from asyncrl.models.config import ModelConfig
from asyncrl.models.memory import Memories
from tests.batches import fragments, learner_and_batches, ppo_model

CLOSE = {"atol": 2e-5, "rtol": 1e-4}


class Noisy(nn.Linear):
    def forward(self, x):
        return super().forward(x + 0.1 * torch.randn_like(x))


def hooked():
    layer = nn.Linear(8, 8)
    layer.register_forward_hook(lambda module, inputs, output: output.sin())
    layer.register_forward_pre_hook(lambda module, inputs: 2 * inputs[0])
    return layer


def half_frozen():
    layer = nn.Linear(8, 8)
    layer.weight.requires_grad_(False)
    return layer


LAYERS = {
    "subclassed": lambda: Noisy(8, 8),
    "hooked": hooked,
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(8, 8)),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)),
    "dropout": lambda: nn.Dropout(0.3),
    "batch norm": lambda: nn.BatchNorm1d(8),
    "half frozen": half_frozen,
    "spectral norm by a hook": lambda: nn.utils.spectral_norm(nn.Linear(8, 8)),
}


def counter(learner, size):
    learner.calls += 1
    return size / learner.calls


def decay(learner, size):
    learner.coef *= 0.9
    learner.log("coef", learner.coef)
    return learner.coef * size


def average(learner, size):
    learner.average = 0.5 * learner.average + 0.5 * size.detach()
    return size / learner.average


def printing(learner, size):
    print("update", learner.updates)
    return size


TERMS = {
    "counter": counter,
    "decay": decay,
    "average": average,
    "branch": lambda learner, size: size if learner.updates % 2 else -size,
    "progress": lambda learner, size: size * (1 - learner.progress),
    "print": printing,
    "item": lambda learner, size: size if size.item() > 0.3 else 2 * size,
    "python's random": lambda learner, size: size * random.random(),
    "numpy's random": lambda learner, size: size * np.random.rand(),
}
EAGER = {"spectral norm by a hook", "print", "item", "python's random", "numpy's random"}
EAGER |= {"decay"}  # torch fixes a float that the step gives back.
COMPILED_LAYERS = [x for x in LAYERS if x not in EAGER]


class Odd(asyncrl.PPO):
    calls, coef = 0, 1.0

    def objective(self, outputs, batch):
        size = outputs.features.square().mean()
        return super().objective(outputs, batch) + sum(term(self, size) for term in self.terms)


def trained(learner, batch_for, compile):
    learner.accelerate(compile)
    metrics = []
    for seed in range(5):
        learner.progress = seed / 5
        metrics.append(learner.update(batch_for(seed)))
    return learner.state_dict(), metrics


def check_odd_training(layers, terms):
    results = []
    for compile in (False, True):
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(0)
        model = ppo_model()
        model.encoder.layers.extend(LAYERS[name]() for name in layers)
        learner = Odd(model, {"minibatch_size": 16, "epochs": 2, "lr_schedule": "linear"})
        learner.terms, learner.average = [TERMS[name] for name in terms], torch.tensor(1.0)
        found = trained(learner, fragments, compile)
        results.append((*found, learner.calls, learner.coef, learner.average))
    torch.testing.assert_close(*results, **CLOSE)
    assert learner.compile_status()[0] or EAGER & {*layers, *terms}


odd_training = given(
    layers=st.lists(st.sampled_from(list(LAYERS)), min_size=1, max_size=3),
    terms=st.lists(st.sampled_from(list(TERMS)), min_size=1, max_size=2, unique=True),
)


@pytest.mark.slow
@odd_training
@settings(max_examples=5, phases=["explicit", "generate"])
@example(layers=["dropout"], terms=["decay", "progress"])
def test_odd_layers_and_losses_with_python_state_train_the_same_when_traced(layers, terms):
    """Without generating code, which leaves time for more cases."""
    with pytest.MonkeyPatch.context() as patch:
        trace = torch._dynamo.lookup_backend("aot_eager")
        patch.setattr(compiler, "compile_graph", lambda graph, inputs, _: trace(graph, inputs))
        check_odd_training(layers, terms)


@pytest.mark.slow
def test_every_odd_layer_at_once_trains_the_same_when_compiled():
    check_odd_training(COMPILED_LAYERS, ["average"])


@pytest.mark.slow
@odd_training
@settings(max_examples=3, phases=["explicit", "generate"])
@example(layers=["dropout"], terms=["counter", "branch", "progress"])
def test_odd_layers_and_losses_with_python_state_train_the_same_when_compiled(layers, terms):
    check_odd_training(layers, terms)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((x, {}) for x in ("IMPALA", "APPO", "BC", "DQN", "DDPG", "TD3", "REDQ", "TQC", "CrossQ")),
        ("XQC", {}),
        *(pytest.param(x, {}, marks=pytest.mark.oldest) for x in ("PPO", "SAC")),
        pytest.param("PPO", {"recurrent": True}, marks=pytest.mark.oldest),
    ],
)
def test_each_algorithm_compiles_whole_and_trains_the_same(name, options, capsys, noise):
    results = []
    for compile in (False, True):
        torch.manual_seed(0)
        learner, batch_for = learner_and_batches(getattr(asyncrl, name), **options)
        results.append([*trained(learner, batch_for, compile)])
        if isinstance(learner, asyncrl.OffPolicyLearner):
            results[-1].append(learner.take_priorities())
    assert learner.compile_status()[0] and "eagerly" not in capsys.readouterr().err
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-3)


def scattered_and_scaled(x, y, index):
    return torch.zeros_like(y).scatter_add(1, index, x) * ((index // 3) % 2 - (-index) % 3)


def scattered_into_a_transpose(x, y, index):
    scattered = x.T.scatter(1, index[:, :1], y[:, :1])
    return nn.functional.layer_norm(scattered.log_softmax(1), y.shape[1:])


@pytest.mark.slow
@pytest.mark.oldest
@pytest.mark.parametrize(
    ("function", "size"), [(scattered_and_scaled, 5), (scattered_into_a_transpose, 16)]
)
def test_writes_by_index_that_plain_torch_compiles_wrongly_are_right(function, size):
    def step(x, y, weights, index):
        result = function(x, y, index)
        loss = (result * weights).sum() + (x * y).sum()
        return result.detach(), torch.autograd.grad(loss, [x, y])

    torch.manual_seed(0)
    x, y = (torch.randn(size, size, requires_grad=True) for _ in range(2))
    inputs = x, y, torch.randn(size, size), torch.randint(size, (size, size))
    compiled = Compiled(step, "The step")
    eager = compiled(*inputs)
    torch.testing.assert_close(compiled(*inputs), eager, **CLOSE)
    assert compiled.in_use


@pytest.mark.slow
@pytest.mark.oldest
def test_an_embeddings_compiled_gradient_repeats_with_two_threads(request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    embedding, weights = nn.Embedding(10, 64), torch.rand(6400, 64)

    def gradient(cells):
        return torch.autograd.grad((embedding(cells) * weights).sum(), embedding.weight)[0]

    compiled, cells = Compiled(gradient, "The step"), torch.randint(10, (6400,))
    eager, first, *later = (compiled(cells) for _ in range(20))
    torch.testing.assert_close(first, eager)
    assert compiled.in_use and all(map(first.equal, later))
    assert torch._inductor.config.cpp.threads == -1


@pytest.mark.slow
@pytest.mark.oldest
def test_compiled_gradients_pass_back_through_a_memorys_state():
    memories = Memories(2, 8)
    inputs = torch.randn(2, 5, 3, 8), torch.randn(2, 5, 3, 8), torch.zeros(5, 3, dtype=torch.bool)

    def gradients(*inputs):
        last = memories(*inputs)[1][:, -1]
        return torch.autograd.grad(last.square().sum(), list(memories.parameters()))

    compiled = Compiled(gradients, "The step")
    torch.testing.assert_close(compiled(*inputs), compiled(*inputs), **CLOSE)
    assert compiled.in_use


@pytest.mark.slow
@pytest.mark.oldest
def test_a_step_in_bf16_compiles_whole_and_trains_nearly_the_same(capsys, noise):
    losses = []
    for compile in (False, True):
        torch.manual_seed(0)
        learner, batch_for = learner_and_batches(asyncrl.SAC, width=128)
        learner.accelerate(compile, "bf16")
        losses.append([learner.update(batch_for(seed))["loss"] for seed in range(5)])
    assert learner.compile_status()[0] and "eagerly" not in capsys.readouterr().err
    torch.testing.assert_close(*losses, atol=0.01, rtol=0.01)


@pytest.mark.slow
@pytest.mark.oldest
@pytest.mark.parametrize(("cnn", "precision"), [("nature", "bf16"), ("impala", "float32")])
def test_a_model_of_images_has_the_same_gradients_with_a_changing_number_of_rows(cnn, precision):
    torch.manual_seed(0)
    model = asyncrl.ActorCritic(
        Box(0, 255, (4, 40, 44), np.uint8), Discrete(2), ModelConfig(cnn=cnn)
    )

    def gradients(obs):
        with computing_in(precision):
            loss = model(asyncrl.Batch(obs=obs)).value.square().mean()
        found = torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
        return torch.cat([x.flatten() for x in found])

    compiled = Compiled(gradients, "The step")
    for rows in (8, 8, 7, 9):
        obs = torch.randint(256, (rows, 4, 40, 44), dtype=torch.uint8)
        found, expected = compiled(obs), gradients(obs)
        assert (found - expected).norm() < (0.02 if precision == "bf16" else 1e-3) * expected.norm()
    assert compiled.in_use


@pytest.mark.slow
@pytest.mark.oldest
def test_a_compiled_step_pools_with_torchs_own_kernels():
    def gradient(x):
        return torch.autograd.grad(nn.functional.max_pool2d(x, 3, 2, 1).square().sum(), x)[0]

    compiled, x = Compiled(gradient, "The step"), torch.randn(2, 3, 9, 9, requires_grad=True)
    expected = compiled(x)
    found, (code,) = run_and_get_code(compiled, x)
    torch.testing.assert_close(found, expected)
    assert "cpu_max_pool2d_with_indices(" in code
    assert "cpu_max_pool2d_with_indices_backward(" in code


@pytest.mark.slow
def test_a_transformer_layer_acts_the_same_when_compiled():
    layer = nn.TransformerEncoderLayer(16, 2, 16, batch_first=True).eval()
    compiled, x = Compiled(lambda x: layer(x.mT + 1), "The step"), torch.randn(2, 16, 5)
    with torch.inference_mode():
        torch.testing.assert_close(compiled(x), compiled(x), **CLOSE)
    assert compiled.in_use


@pytest.mark.slow
def test_a_torch_optimiser_steps_after_a_compiled_loss():
    class Own(asyncrl.PPO):
        def make_optimizer(self, model):
            return torch.optim.SGD(model.parameters(), 0.1, momentum=0.5)

    results = []
    for compile in (False, True):
        torch.manual_seed(0)
        learner, batch_for = learner_and_batches(Own)
        results.append(trained(learner, batch_for, compile)[0]["modules"])
    assert learner.compile_status()[0]
    torch.testing.assert_close(*results, **CLOSE)
