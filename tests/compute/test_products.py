import pytest
import torch

from asyncrl.compute import compiler
from asyncrl.compute.compiled import Compiled


@pytest.mark.slow
@pytest.mark.oldest
def test_large_float32_products_of_any_model_go_to_onednn_and_give_the_same(monkeypatch):
    monkeypatch.setattr(compiler, "gains_by_onednn", lambda: True)
    layer, stack = torch.nn.Linear(256, 192), torch.randn(2, 192, 160)

    def step(x):
        hidden = layer(x).relu()
        stacked = torch.baddbmm(stack[:, :1], hidden.expand(2, -1, -1), stack)
        (gradient,) = torch.autograd.grad(stacked.square().mean(), layer.weight)
        return stacked.detach(), gradient, x[:8] @ x[:8].T, x.double() @ x.double().T

    compiled, x = Compiled(step, "The step"), torch.randn(256, 256)
    expected, _ = compiled(x), compiled(x)
    with torch.profiler.profile() as profile:
        found = compiled(x)
    calls = {event.key: event.count for event in profile.key_averages()}
    assert compiled.in_use and calls["asyncrl::product"] == 4
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-4)
