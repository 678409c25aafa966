import copy

import pytest
import torch
from gymnasium.spaces import Box, Discrete
from torch import nn

import asyncrl
from asyncrl.compute import precision
from asyncrl.compute.precision import computing_in, resolve_precision
from asyncrl.models.config import ModelConfig


def in_bf16(function, *args):
    with computing_in("bf16"):
        return function(*args)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [(nn.Linear(20, 128, bias=False), (5, 20)), (nn.Conv2d(3, 16, 3, 2, bias=False), (2, 3, 9, 9))],
)
def test_a_wide_layer_multiplies_in_bf16_and_gives_float32(layer, shape):
    x, twin = torch.randn(shape), copy.deepcopy(layer).bfloat16()
    output = in_bf16(layer, x)
    assert output.dtype == torch.float32 and torch.equal(output, twin(x.bfloat16()).float())
    output.sum().backward()
    found, layer.weight.grad = layer.weight.grad, None
    layer(x).sum().backward()
    assert found.dtype == torch.float32
    torch.testing.assert_close(found, layer.weight.grad, atol=0.1, rtol=0.02)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Linear(512, 18), (5, 512)),
        (asyncrl.Float32Linear(512, 512), (5, 512)),
        (nn.Conv2d(32, 2, 1), (2, 32, 3, 3)),
        (nn.Linear(8, 128).double(), (5, 8)),
    ],
)
def test_a_head_or_a_layer_of_another_type_is_not_rounded(layer, shape):
    x = torch.randn(shape, dtype=layer.weight.dtype)
    assert torch.equal(in_bf16(layer, x), layer(x))


@pytest.mark.parametrize(
    ("options", "width", "layout", "folded"),
    [
        ({"kernel_size": 8, "stride": 4}, 20, torch.channels_last, True),
        ({"kernel_size": (3, 4), "stride": (3, 2)}, 10, torch.channels_last, True),
        ({"kernel_size": 2, "stride": 2}, 2, torch.channels_last, True),
        ({"kernel_size": 8, "stride": 4}, 20, torch.contiguous_format, False),
        ({"kernel_size": 8, "stride": 4}, 21, torch.channels_last, False),
        ({"kernel_size": 3, "stride": 2}, 20, torch.channels_last, False),
        ({"kernel_size": 4, "stride": 2, "padding": 1}, 20, torch.channels_last, False),
        ({"kernel_size": 4, "stride": 2, "dilation": 2}, 20, torch.channels_last, False),
        ({"kernel_size": 4, "stride": 2, "groups": 2}, 20, torch.channels_last, False),
    ],
)
def test_a_stride_is_folded_into_the_channels_only_where_that_is_exact(
    options, width, layout, folded
):
    """With numbers as small and whole as these, bf16 rounds nothing."""
    torch.manual_seed(0)
    layer = nn.Conv2d(4, 16, **options)
    for parameter in layer.parameters():
        parameter.data = torch.randint_like(parameter, -1, 2)
    x = torch.randint(-1, 2, (2, 4, 11, width)).to(torch.float32, memory_format=layout)
    wanted, signs = [x.requires_grad_(), *layer.parameters()], torch.randint_like(layer(x), -1, 2)
    with torch.profiler.profile(record_shapes=True) as profile:
        output = in_bf16(layer, x)
    (shapes,) = (x.input_shapes for x in profile.events() if x.name == "aten::conv2d")
    assert (shapes[0][1] > 4) == folded
    found, exact = ([y, *torch.autograd.grad(y, wanted, signs)] for y in (output, layer(x)))
    torch.testing.assert_close(found, exact, atol=0, rtol=0)


def test_layers_called_with_keywords_are_the_same():
    x, weight, bias = torch.randn(2, 4, 9), torch.randn(16, 4, 3), torch.randn(16)
    convolve = nn.functional.conv1d
    by_name = in_bf16(lambda: convolve(input=x, weight=weight, bias=bias, stride=2))
    assert torch.equal(by_name, in_bf16(convolve, x, weight, bias, 2))
    x, weight, bias = torch.randn(2, 3, 4), torch.randn(2, 4, 128), torch.randn(128)
    by_name = in_bf16(lambda: torch.baddbmm(bias, batch1=x, batch2=weight, beta=2))
    assert torch.equal(by_name, torch.baddbmm(bias, x, weight, beta=2))


@pytest.mark.parametrize("name", ["PPO", "DQN", "SAC", "TQC", "CrossQ"])
def test_large_values_and_wide_heads_keep_more_bits_than_bf16_has(name):
    algorithm, actions = getattr(asyncrl, name), Discrete(200)
    actions = Box(-1, 1, (2,)) if algorithm.Model.needs(actions) else actions
    settings = [] if name == "PPO" else [algorithm.Config()]
    if name == "TQC":
        settings[0].quantiles = 200
    model = algorithm.Model(Box(-1, 1, (4,)), actions, ModelConfig([128, 128]), *settings).eval()
    for key, bias in model.named_parameters():
        if "bias" in key and bias.shape[-1] in (1, 200, 201):
            bias.data += 10_000
    inputs = asyncrl.Batch(obs=torch.randn(64, 4))
    value, exact = in_bf16(model.value, inputs), model.value(inputs)
    assert exact.min() > 9_000 and not torch.equal(value, exact)
    # bf16 itself would round these values to a multiple of 64.
    torch.testing.assert_close(value, exact, atol=0.05, rtol=0)


@pytest.mark.parametrize(
    ("wanted", "device", "large", "has_bf16", "chosen"),
    [
        ("auto", "cpu", True, True, "bf16"),
        ("auto", "cpu", True, False, "float32"),
        ("auto", "cpu", False, True, "float32"),
        ("float32", "cpu", True, True, "float32"),
        ("auto", "cuda", True, True, "tf32"),
    ],
)
def test_auto_is_bf16_only_where_it_gains(monkeypatch, wanted, device, large, has_bf16, chosen):
    monkeypatch.setattr(precision, "cpu_has_bf16", lambda: has_bf16)
    assert resolve_precision(wanted, device, large) == chosen


TF32 = """
import torch
from asyncrl.compute.precision import allowing_tf32

backends = torch.backends
operations = backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn
for owner, value in (backends, "tf32"), (backends.cuda.matmul, "ieee"), (operations[1], "ieee"):
    owner.fp32_precision = value
    before = [x.fp32_precision for x in operations]
    for allowed in True, False:
        with allowing_tf32(allowed):
            assert {x.fp32_precision for x in operations} == {"tf32" if allowed else "ieee"}
            assert backends.cuda.matmul.allow_tf32 == backends.cudnn.allow_tf32 == allowed
        assert [x.fp32_precision for x in operations] == before
"""


def test_tf32_is_switched_after_another_library_has_set_an_fp32_precision(shell):
    """In a process of its own, because torch cannot unset them."""
    shell("python", "-c", TF32)
