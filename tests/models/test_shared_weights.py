"""Weights in shared memory, and the models that map them."""

import psutil
import pytest
import torch
from torch import nn

import asyncrl
from asyncrl.models.shared_weights import free_weights, load_shared, read_weights, write_weights
from tests.probes import Counter


def test_every_kind_of_tensor_comes_back_with_its_layout_and_its_ties():
    tied = torch.randn(3, 5)
    weights = {
        "first": tied,
        "empty": torch.zeros(0, 3),
        "count": torch.tensor(7),
        "flags": torch.tensor([True, False, True]),
        "half": torch.randn(5).bfloat16(),
        "double": torch.randn(3).double(),
        "kernel": torch.randn(2, 3, 4, 4).contiguous(memory_format=torch.channels_last),
        "gaps": torch.randn(6, 6)[1::2, ::3],
        "second": tied,
    }
    back = read_weights(write_weights(weights))
    torch.testing.assert_close(back, weights, rtol=0, atol=0)
    assert list(back) == list(weights) and back["first"] is back["second"]
    assert back["kernel"].stride() == weights["kernel"].stride()
    assert not any(x.data_ptr() % 64 for x in back.values())


def test_what_one_reader_changes_reaches_no_other():
    file = write_weights({"x": torch.zeros(100_000)})
    read_weights(file)["x"].add_(1)
    assert not read_weights(file)["x"].any()


def test_a_view_that_a_model_keeps_of_its_weight_follows_every_load():
    model = nn.Linear(256, 256)
    for value in 1.0, 2.0, 3.0:
        weights = {k: torch.full_like(x, value) for k, x in model.state_dict().items()}
        load_shared(model, write_weights(weights))
        if value == 1:
            kept = model.weight.detach().t()  # As a model may on its first forward pass.
        assert kept.eq(value).all() and model.weight.eq(value).all() and model.bias.eq(value).all()


def test_freeing_keeps_what_a_load_would_not_bring_back():
    model = nn.Linear(256, 256)
    model.register_buffer("constant", torch.ones(100_000), persistent=False)
    free_weights(model)
    assert not model.weight.any() and model.constant.all()


def test_a_models_own_loading_still_runs():
    class Halving(nn.Linear):
        def load_state_dict(self, state):
            return super().load_state_dict({k: x / 2 for k, x in state.items()})

    model = Halving(256, 256)
    file = write_weights({k: torch.ones_like(x) for k, x in model.state_dict().items()})
    for _ in range(2):
        load_shared(model, file)
        assert model.weight.eq(0.5).all()


class Heavy(nn.Module):
    """An encoder with 100 MB of weights, all of which it reads."""

    def __init__(self, space):
        super().__init__()
        self.layer, self.table = nn.Linear(1, 32), nn.Parameter(torch.zeros(781_250, 32))
        self.again = self.table

    def forward(self, x):
        return (self.layer(x) + self.table[::32].mean(0)).tanh()


class Weighing(asyncrl.Loop):
    async def run_episode(self):
        await super().run_episode()
        self.log("own_mb", psutil.Process().memory_full_info().uss / 1e6)


@pytest.mark.slow
@pytest.mark.parametrize("repeatable", [True, False])
def test_actors_hold_no_copy_of_a_large_model(train, repeatable):
    run = train(
        env=Counter,
        loop=Weighing,
        launcher="local",
        repeatable=repeatable,
        model={"encoder": Heavy, "shared": True},
        actors={"processes": 4, "loops": 1},
        stop={"steps": 192},
    )
    # A version's pages count as an actor's own for the moment in which no other has read them.
    assert min(row.get("loop/own_mb", 999) for row in run.metrics) < 80
