import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.functional import linear

from asyncrl import cpu
from asyncrl.compute import backend
from asyncrl.compute.compiled import Compiled
from asyncrl.compute.products import gains_by_onednn, send_products_to_onednn


@pytest.mark.parametrize(
    ("model", "capability", "gains"),
    [("AMD EPYC", "AVX512", True), ("AMD EPYC", "AVX2", False), ("Intel Xeon", "AVX512", False)],
)
def test_onednn_is_used_only_where_mkl_leaves_avx512_unused(model, capability, gains, monkeypatch):
    monkeypatch.setattr(cpu, "model", lambda: model)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    assert gains_by_onednn() == (gains and torch.backends.mkl.is_available())


@pytest.mark.slow
@pytest.mark.oldest
def test_large_float32_products_of_any_model_go_to_onednn_and_give_the_same(monkeypatch):
    monkeypatch.setattr(backend, "gains_by_onednn", lambda: True)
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


@pytest.mark.slow
@pytest.mark.oldest
def test_the_gradient_of_a_layer_with_few_inputs_is_transposed_and_gives_the_same(monkeypatch):
    monkeypatch.setattr(backend, "gains_by_onednn", lambda: True)

    def step(weight, x):
        return torch.autograd.grad(linear(x, weight).tanh().square().sum(), weight)[0]

    inputs = torch.randn(40, 3, requires_grad=True), torch.randn(100, 3)
    graph = make_fx(step, tracing_mode="fake")(*inputs).graph
    send_products_to_onednn(graph)
    products = graph.find_nodes(op="call_function", target=torch.ops.aten.mm.default)
    assert [x.meta["val"].shape for x in products] == [(100, 40), (3, 40)]
    compiled = Compiled(step, "The step")
    expected, _, found = (compiled(*inputs) for _ in range(3))
    assert compiled.in_use
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-4, check_stride=True)
