import copy

import pytest
import torch
from torch.nn.functional import conv2d

from asyncrl.models import cnns, patchwise


@pytest.fixture(autouse=True)
def products(monkeypatch):
    """The calls that worked a gradient out as products, which any processor then does."""
    monkeypatch.setattr(patchwise, "_ONEDNN_IS_SLOW", True)
    monkeypatch.setattr(patchwise, "_LEAST_ROWS", 1)
    calls, real = [], patchwise._of_weight
    monkeypatch.setattr(patchwise, "_of_weight", lambda *given: calls.append(1) or real(*given))
    torch.manual_seed(0)
    return calls


def plain(layer, x):
    return conv2d(x, layer.weight, layer.bias, layer.stride, layer.padding, layer.dilation)


def assert_same(found, wanted):
    for ours, theirs in zip(found, wanted, strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5 * theirs.abs().max().item())


@pytest.mark.parametrize("layout", [torch.channels_last, torch.contiguous_format])
@pytest.mark.parametrize(
    ("shape", "kernel", "stride"),
    [
        ((5, 32, 20, 20), 4, 2),
        ((5, 3, 9, 14), 3, 1),
        ((2, 3, 11, 13), 4, 2),  # The last line and column are in no patch.
        ((3, 2, 12, 9), (2, 3), (3, 2)),
        ((1, 1, 3, 3), 3, 1),
    ],
)
def test_outputs_and_gradients_are_those_of_torch(shape, kernel, stride, layout, products):
    layer = patchwise.PatchwiseConv(shape[1], 7, kernel, stride).to(memory_format=layout)
    x = torch.randn(shape).contiguous(memory_format=layout).requires_grad_()

    def gradients(y):
        return y, *torch.autograd.grad(y.relu_().sin().sum(), [x, *layer.parameters()])

    assert_same(gradients(layer(x)), gradients(plain(layer, x)))
    assert len(products) == 1


@pytest.mark.parametrize("options", [{"padding": 1}, {"dilation": 2}, {"bias": False}])
def test_torchs_other_options_hold(options):
    layer, x = patchwise.PatchwiseConv(3, 4, 3, **options), torch.randn(2, 3, 8, 8)
    outputs = layer(x), plain(layer, x)
    assert_same(*(torch.autograd.grad(y.sum(), [*layer.parameters()]) for y in outputs))


def test_it_can_be_differentiated_twice_and_in_batches():
    layer, x = patchwise.PatchwiseConv(3, 4, 3), torch.randn(2, 3, 6, 5, requires_grad=True)
    given, several = [x, *layer.parameters()], torch.randn(3, 2, 4, 4, 3)

    def derivatives(y):
        batched = torch.autograd.grad(y, given, several, retain_graph=True, is_grads_batched=True)
        first = torch.autograd.grad(y.sin().sum(), given, create_graph=True)
        return *batched, *torch.autograd.grad(sum(g.square().sum() for g in first), given)

    assert_same(derivatives(layer(x)), derivatives(plain(layer, x)))


def test_it_can_be_transformed_and_exported():
    layer, x = patchwise.PatchwiseConv(3, 4, 3), torch.randn(2, 2, 3, 6, 5)
    wanted = torch.stack([plain(layer, each) for each in x])
    torch.testing.assert_close(torch.vmap(layer)(x), wanted)
    torch.testing.assert_close(torch.export.export(layer, (x[0],)).module()(x[1]), wanted[1])


def test_the_nature_cnn_gets_the_same_gradients_either_way(monkeypatch, products):
    quick, images = cnns.nature(4, 84, 84), torch.rand(3, 4, 84, 84)
    usual = copy.deepcopy(quick)
    quick(images).square().sum().backward()
    monkeypatch.setattr(patchwise, "_ONEDNN_IS_SLOW", False)
    usual(images).square().sum().backward()
    assert_same(*([p.grad for p in each.parameters()] for each in (quick, usual)))
    assert len(products) == 2
