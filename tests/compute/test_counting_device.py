"""The device patches torch, so the checks below run in one process of their own."""

import copy
import io
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn


def test_the_counting_device_behaves_as_cuda_does(shell):
    shell(sys.executable, __file__)


def check_mixed_devices_are_refused():
    host, first = torch.ones(3), torch.ones(3, device="counting")
    second = first.to("counting:1")
    for mix in (
        lambda: first + host,
        lambda: first + second,
        lambda: first + second.sum(),
        lambda: torch.cat([host, first]),
        lambda: host[first.long()],
        lambda: first[second.long()],
        lambda: first.index_select(0, host.long()),
        lambda: host.sum().add_(first.sum()),
        lambda: first.exponential_(generator=torch.Generator()),
    ):
        with pytest.raises(RuntimeError, match="same device"):
            mix()
    with pytest.raises(TypeError, match="numpy"):
        first.numpy()
    with pytest.raises(RuntimeError, match="ordinal"):
        host.to("counting:4")
    assert (second * host.sum()).tolist() == [3, 3, 3]


def check_each_thread_has_a_current_device():
    module = torch.get_device_module("counting")
    with module.device("counting:2"), ThreadPoolExecutor() as pool:
        made = [
            torch.ones(1).to("counting"),
            torch.tensor([1], device="counting"),
            torch.arange(3, device="counting"),
            nn.Linear(1, 1).to("counting").weight,
        ]
        made += [made[0].new_tensor([1]), made[0][[0]]]
        assert {tensor.device.index for tensor in made} == {2}
        assert pool.submit(module.current_device).result() == 0
    assert module.current_device() == 0
    assert torch.accelerator.current_accelerator().type == "counting"
    assert torch.accelerator.device_count() == 4


def check_copies_and_syncs_are_counted():
    module = torch.get_device_module("counting")
    host, pinned = torch.ones(4), torch.empty(4, pin_memory=True).fill_(1)
    x, index = host.to("counting"), torch.arange(2, device="counting")
    mask = x > 0
    up, down = {"uploads": 1, "uploaded_bytes": 16}, {"downloads": 1, "downloaded_bytes": 16}
    sync = {"syncs": 1}
    cases = [
        (lambda: host.to("counting"), up | sync),
        (lambda: host.to("counting", non_blocking=True), up | sync),
        (lambda: pinned.to("counting"), up | sync),
        (lambda: pinned.to("counting", non_blocking=True), up),
        (lambda: x.copy_(torch.from_numpy(pinned.numpy()), non_blocking=True), up),
        (lambda: torch.tensor([1, 2], device="counting"), up | sync),
        (lambda: torch.as_tensor(host.numpy(), device="counting"), up | sync),
        (lambda: x[torch.arange(2)], up | sync),
        (lambda: x[[0, 1]], up | sync),
        (lambda: x.cpu(), down | sync),
        (lambda: x.tolist(), down | sync),
        (lambda: x.numpy(force=True), down | sync),
        (lambda: x.to("cpu", non_blocking=True), down),
        (lambda: pinned.copy_(x, non_blocking=True), down),
        (lambda: host.copy_(x, non_blocking=True), down | sync),
        (lambda: x[0].item(), sync),
        (lambda: bool(x[0]), sync),
        (lambda: float(x[0]), sync),
        (lambda: x.nonzero(), sync),
        (lambda: x[mask], sync),
        (lambda: x.index_put_((mask,), x + 1), sync),
        (lambda: x.masked_select(mask), sync),
        (lambda: x.unique(), sync),
        (lambda: torch.equal(x, x), sync),
        (lambda: module.synchronize(), sync),
        (lambda: module.current_stream().synchronize(), sync),
        (lambda: x.__setitem__(mask, 1.0), {}),
        (lambda: x[index].double() * torch.tensor(2.0), {}),
        (lambda: x.index_copy_(0, index, x[index]), {}),
        (lambda: nn.functional.one_hot(index, 2), {}),
        (lambda: torch.randperm(4, device="counting").to("counting:1"), {}),
    ]
    for inference in False, True:
        for case, expected in cases:
            counting_device.reset()
            with torch.inference_mode(inference):
                case()
            site = f"{__file__}:{case.__code__.co_firstlineno}"
            assert counting_device.counts == expected, (site, counting_device.counts)
            assert counting_device.sync_sites == [site] * expected.get("syncs", 0)
    assert x.to("cpu", non_blocking=True).is_pinned()
    assert host.pin_memory()[1:].is_pinned()
    assert not host.is_pinned()


def check_views_share_values_and_versions():
    x = torch.zeros(2, 2, device="counting")
    x[0].add_(1)
    assert x._version == 1
    torch._foreach_add_([x[1]], 2)
    assert x._version == 2
    assert x.unsqueeze_(0).shape == (1, 2, 2)
    assert x.tolist() == [[[1, 1], [2, 2]]]


def check_training_matches_the_cpu():
    def train(layers, device, **options):
        parameters = list(layers.parameters())
        layers.to(device)[0].to(memory_format=torch.channels_last)
        assert all(a is b for a, b in zip(parameters, layers.parameters(), strict=True))
        optimizer = torch.optim.Adam(parameters, eps=1e-3, **options)
        torch.manual_seed(0)
        for _ in range(2):
            features = layers[0](torch.randn(5, 2, 4, 4, device=device))
            optimizer.zero_grad()
            layers[2](layers[1](features))[0].square().sum().backward()
            optimizer.step()
        return layers

    encoder = nn.Sequential(nn.Conv2d(2, 2, 3), nn.BatchNorm2d(2), nn.Flatten(), nn.LayerNorm(8))
    layers = nn.ModuleList([encoder, nn.GRUCell(8, 4), nn.GRU(4, 3)])
    expected = train(copy.deepcopy(layers), "cpu", lr=0.01).state_dict()
    for options in {"lr": 0.01, "foreach": True}, {"lr": torch.tensor(0.01), "fused": True}:
        trained = train(copy.deepcopy(layers), "counting:3", **options)
        twin = copy.deepcopy(trained)
        trained.load_state_dict(layers.state_dict())
        torch.save(twin.state_dict(), file := io.BytesIO())
        saved = torch.load(io.BytesIO(file.getvalue()), map_location="cpu")
        for state in saved, twin.cpu().state_dict():
            torch.testing.assert_close(state, expected, atol=1e-4, rtol=0)


def check_autocast_lowers_the_precision_of_products():
    layer = nn.Linear(2, 2).to("counting")
    with torch.autocast("counting", torch.bfloat16):
        output = layer(nn.functional.dropout(torch.ones(3, 2, device="counting")))
        assert (output.dtype, output.softmax(1).dtype) == (torch.bfloat16, torch.float32)
    output.sum().backward()
    assert layer.weight.grad.dtype == torch.float32


if __name__ == "__main__":
    from tests.compute import counting_device

    for name, check in list(globals().items()):
        if name.startswith("check_"):
            check()
