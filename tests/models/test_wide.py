import pytest
import torch
from torch.nn.functional import linear

from asyncrl.models import wide


@pytest.fixture(autouse=True)
def on_any_processor(monkeypatch):
    monkeypatch.setattr(wide, "_MKL_IS_SLOW", True)
    torch.manual_seed(0)


@pytest.mark.parametrize("stride", [1, 2])
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"), [(2, 70, 9), (33, 70, 9), (33, 5, 40), (4, 1, 1), (1, 8, 3)]
)
def test_outputs_and_two_derivatives_are_those_of_torch(rows, inputs, outputs, stride):
    layer = wide.WideLinear(inputs, outputs)
    x = torch.randn(rows, stride * inputs)[:, ::stride].requires_grad_()
    given = x, layer.weight, layer.bias

    def derivatives(y):
        first = torch.autograd.grad(y.sin().sum() + y.sum(), given, create_graph=True)
        return y, *first, *torch.autograd.grad(sum(g.square().sum() for g in first), given)

    for found, wanted in zip(derivatives(layer(x)), derivatives(linear(*given)), strict=True):
        torch.testing.assert_close(found, wanted, rtol=0, atol=1e-5 * wanted.abs().max().item())


def test_it_can_be_transformed_and_exported():
    layer, x = wide.WideLinear(8, 3), torch.randn(2, 4, 8)
    wanted = linear(x, layer.weight, layer.bias)
    torch.testing.assert_close(torch.vmap(layer)(x), wanted)
    program = torch.export.export(layer, (x[0],))
    assert "mkldnn" not in program.graph_module.code
    torch.testing.assert_close(program.module()(x[1]), wanted[1])
