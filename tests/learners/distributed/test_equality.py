"""Whatever a subclass or a caller does to one rank, the ranks stay equal or the group fails."""

import numpy as np
import pytest
import torch
from torch import nn

import asyncrl
from asyncrl import Batch, LearnerGroup
from asyncrl.learners.distributed import link

X = np.random.default_rng(0).normal(size=(8, 2)).astype("f")
BATCH = Batch(x=X, y=X.sum(1))


class Meddling(asyncrl.Learner):
    """`seen` has what each rank's last loss was worked out with, and what it was left with."""

    seen = None

    def __init__(self, *args):
        super().__init__(*args)
        self.coef, self.habit, self.mean = 1.0, None, 0.0
        self.helper, self.projection = nn.Linear(2, 1), torch.randn(2)
        self.helper_optimizer = torch.optim.SGD(self.helper.parameters(), 0.1)

    def loss(self, model, batch):
        Meddling.seen = self.view()
        return self.coef * (model(batch.x)[:, 0] - batch.y).square().mean()

    def finish(self, model, batch):
        if self.habit == "noise":
            model.weight += torch.randn_like(model.weight)
        elif self.habit == "rate":
            self.optimizers["default"].param_groups[0]["lr"] = batch.y.abs().mean().item()
        elif self.habit == "setting":
            self.config.lr = batch.y.abs().mean().item()
        elif self.habit == "statistic":
            self.mean += batch.y.mean().item()
        elif self.habit == "network":
            with torch.enable_grad():
                self.helper(batch.x).square().mean().backward()
            self.helper_optimizer.step()

    def view(self):
        model, rate = self.modules["default"], self.optimizers["default"].param_groups[0]["lr"]
        weights = [x.tolist() for x in (model.weight, model.bias, self.projection)]
        return [weights, rate, self.config.lr, self.coef, self.mean, model.bias.requires_grad]

    def views(self):
        return Meddling.seen, self.view()


@pytest.fixture(scope="module")
def group():
    with LearnerGroup(Meddling, nn.Linear(2, 1), {"lr": 0.01}) as group:
        yield group


def assert_equal_ranks(group):
    for _ in range(2):
        group.update(BATCH)
        first, second = group.call("views")
        assert first == second


@pytest.mark.parametrize("habit", ["noise", "rate", "setting", "statistic"])
def test_what_finish_does_on_each_rank_leaves_them_equal(group, habit):
    group.call("__setattr__", "habit", habit)
    assert_equal_ranks(group)
    group.call("__setattr__", "habit", None)


def test_an_attribute_that_is_set_on_the_group_reaches_every_rank(group):
    for coef in (0.0, 1.0):
        group.coef = coef
        assert (group.update(BATCH)["loss"] == 0) == (coef == 0)
        assert [x[1][3] for x in group.call("views")] == [coef, coef]
    with pytest.raises(AttributeError, match="count is the LearnerGroup's own"):
        group.count = 5


def test_a_change_to_the_first_ranks_modules_reaches_every_rank(group):
    model = group.modules["default"]
    model.weight.data.mul_(8)
    model.bias.requires_grad_(False)
    group.learner.helper.bias.data.zero_()
    bias = model.bias.item()
    assert_equal_ranks(group)
    assert model.bias.item() == bias


def test_equal_ranks_are_sent_no_state(group, monkeypatch):
    group.update(BATCH)
    sent, send = [], link.Link.send
    monkeypatch.setattr(link.Link, "send", lambda *args: (sent.append(args[2]), send(*args)))
    group.update(BATCH)
    assert sent[1:] == [None, None]


def test_a_network_that_each_rank_steps_on_its_own_shard_is_refused():
    with LearnerGroup(Meddling, nn.Linear(2, 1)) as group:
        group.call("__setattr__", "habit", "network")
        with pytest.raises(asyncrl.PartFailed, match=r"Meddling\.helper_optimizer.*Auxiliary"):
            group.update(BATCH)


@pytest.mark.parametrize(("fails", "ending"), [(False, "shutdown"), (True, "abort")])
def test_every_rank_ends_its_nccl_group(shell, tmp_path, fails, ending):
    """NCCL needs a GPU, so a stand-in notes what it is asked, and the tensors stay on gloo."""
    (tmp_path / "ranks.py").write_text(
        "import pathlib, sys, types, torch, asyncrl\n"
        "from asyncrl.compute import devices\n"
        "class Nccl:\n"
        "    Options = types.SimpleNamespace\n"
        "    def __init__(self, store, rank, count, options):\n"
        "        self.shutdown = pathlib.Path(f'shutdown-{rank}').touch\n"
        "        self.abort = pathlib.Path(f'abort-{rank}').touch\n"
        "class Breaking(asyncrl.Learner):\n"
        "    def fail(self):\n"
        "        raise KeyError\n"
        "torch.distributed.ProcessGroupNCCL, devices.kind_of = Nccl, lambda device: 'cuda'\n"
        "if sys.argv[1] == 'follow':\n"
        "    sys.exit(asyncrl.LearnerGroup.follow('group', 1))\n"
        "with asyncrl.LearnerGroup(Breaking, torch.nn.Linear(1, 1), folder='group') as group:\n"
        "    group.call(sys.argv[1])\n"
    )
    other = shell.start("python", "ranks.py", "follow")
    shell("python", "ranks.py", "fail" if fails else "get_weights", code=int(fails))
    assert other.wait() == 0
    assert sorted(x.name for x in tmp_path.glob("*-[01]")) == [f"{ending}-0", f"{ending}-1"]


def test_a_rank_touches_no_device_but_its_own(shell, tmp_path):
    (tmp_path / "placed.py").write_text(
        "import sys, torch, asyncrl\n"
        "from tests.compute import counting_device as counting\n"
        "used, new = set(), counting.CountingTensor.__new__\n"
        "def noting(cls, values, device):\n"
        "    used.add((tensor := new(cls, values, device)).device.index)\n"
        "    return tensor\n"
        "counting.CountingTensor.__new__ = noting\n"
        "if sys.argv[1] == 'follow':\n"
        "    asyncrl.LearnerGroup.follow('group', 1)\n"
        "    sys.exit(print(used))\n"
        "class Noisy(asyncrl.Learner):\n"
        "    def loss(self, model, batch):\n"
        "        return model(batch.x).sum()\n"
        "    def finish(self, model, batch):\n"
        "        model.bias.add_(batch.x.sum())\n"
        "model = torch.nn.Linear(1, 1).to('counting:0')\n"
        "with asyncrl.LearnerGroup(Noisy, model, device='counting', folder='group') as group:\n"
        "    group.update(asyncrl.Batch(x=torch.arange(4.0)[:, None].numpy()))\n"
        "    first, second = (x['default']['bias'] for x in group.call('get_weights'))\n"
        "    print(bool(first == second))\n"
    )
    other = shell.start("python", "placed.py", "follow")
    equal = shell("python", "placed.py", "lead").stdout
    assert (other.communicate()[0], equal) == ("{1}\n", "True\n")
