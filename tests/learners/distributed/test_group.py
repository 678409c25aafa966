"""Groups of real processes, against one Learner."""

import copy
import os
import signal
import time

import numpy as np
import psutil
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from torch import nn

import asyncrl
from asyncrl import Batch, Learner, LearnerGroup
from asyncrl.models.config import ModelConfig

SPACES = Box(-1, 1, (2,)), Discrete(2)
RANDOM = np.random.default_rng(0)


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.usual, self.rare, self.unused = (nn.Linear(2, 1) for _ in range(3))


class Fitting(Learner):
    """Each row says how many minibatches its rank makes, and whether the rare head is used."""

    def minibatches(self, model, batch):
        return [batch] * int(batch.repeats.max())

    def loss(self, model, batch):
        if (batch.y == 666).any():
            raise ZeroDivisionError("the loss broke")
        rare = batch.rare * model.rare(batch.x)[:, 0] if batch.rare.any() else 0
        self.log("y", batch.y)
        return (model.usual(batch.x)[:, 0] + rare - batch.y).square().mean()

    def pid(self):
        return os.getpid()


def rows(count, **columns):
    x, y = RANDOM.normal(size=(count, 2)).astype("f"), RANDOM.normal(size=count).astype("f")
    usual = {"x": x, "y": y, "repeats": np.ones(count, int), "rare": np.zeros(count, bool)}
    return Batch(usual | {key: np.array(value) for key, value in columns.items()})


def assert_alike(group, alone=None):
    first, *others = group.call("state_dict")
    for other in others:
        np.testing.assert_equal(first.pop("frozen", None), other.pop("frozen", None))
        torch.testing.assert_close(other, first, rtol=0, atol=0)
    if alone:
        torch.testing.assert_close(group.get_weights(), alone.get_weights(), rtol=1e-4, atol=1e-5)


@pytest.fixture(scope="module")
def shared():
    with LearnerGroup(Fitting, {}, Fitting.Config(lr=0.05), timeout=5) as group:
        yield group


@pytest.fixture
def pair(shared):
    """A group of two, and one Learner with the same modules."""
    alone = Fitting({}, {"lr": 0.05})
    for key in list(shared.modules):
        shared.remove_module(key)
    for key in "ab":
        shared.add_module(key, model := Heads())
        alone.add_module(key, copy.deepcopy(model))
    return shared, alone


def update_both(pair, batches):
    group, alone = pair
    assert group.update(batches) == pytest.approx(alone.update(batches), rel=1e-4, abs=1e-6)
    assert_alike(group, alone)


def test_a_group_equals_one_learner_as_modules_come_and_go(pair):
    update_both(pair, {"a": rows(8), "b": rows(8)})
    for change in [("add_module", "c"), ("replace_module", "a")]:
        model = Heads()
        for each in pair:
            getattr(each, change[0])(change[1], copy.deepcopy(model))
        update_both(pair, {"c": rows(7), "a": rows(7)})
    for each in pair:
        each.remove_module("b")
        each.freeze_module("a")
    frozen = pair[0].get_weights()["a"]
    update_both(pair, {"a": rows(5), "c": rows(5)})
    torch.testing.assert_close(pair[0].get_weights()["a"], frozen)
    for each in pair:
        each.set_weights({"c": frozen})
        each.freeze_module("a", False)
    update_both(pair, {"a": rows(4), "c": rows(4)})


@pytest.mark.parametrize(
    "batches",
    [
        {"a": rows(1), "b": rows(6)},
        {"a": rows(1)},
        {"a": rows(0), "b": rows(3)},
        {},
        {"a": rows(4, rare=[False, False, False, True])},
    ],
    ids=["a rank lacks a module", "a rank has nothing", "empty", "nothing at all", "a rare head"],
)
def test_ranks_with_unlike_data_finish_with_the_weights_of_one_learner(pair, batches):
    group, alone = pair
    unused = group.get_weights()["a"]["unused.bias"]
    for _ in range(2):
        group.update(batches), alone.update(batches)
    assert_alike(group, alone)
    assert group.get_weights()["a"]["unused.bias"] == unused


@pytest.mark.parametrize("repeats", [[1, 1, 4, 4], [4, 4, 0, 0]])
def test_ranks_with_unlike_numbers_of_minibatches_stay_equal(pair, repeats):
    group, before = pair[0], pair[0].updates
    group.update({"a": rows(4, repeats=repeats), "b": rows(4)})
    assert group.updates == before + 4
    assert_alike(group)
    group.update({"a": rows(4, repeats=repeats)}, abort=lambda: True)
    assert group.updates == before + 5
    assert_alike(group)


def test_an_update_can_run_beside_the_caller_and_a_long_pause_is_no_fault(pair):
    (group, alone), batches = pair, [{"a": rows(6)} for _ in range(3)]
    started = [group.start_update(batch) for batch in batches]
    for future, batch in zip(started, batches, strict=True):
        assert future.result() == pytest.approx(alone.update(batch), rel=1e-4, abs=1e-6)
    time.sleep(5.5)
    assert_alike(group, alone)


def test_a_refusal_names_the_module_and_the_group_goes_on(pair):
    for refused in [lambda x: x.update({"z": rows(2)}), lambda x: x.remove_module("z")]:
        with pytest.raises(ValueError, match="no module 'z'"):
            refused(pair[0])
    with pytest.raises(ValueError, match="which differs"):
        pair[0].start_update({"a": rows(4, y=[1.0])})
    with pytest.raises(ValueError, match=r"usual\.weight is \[1, 9\] in these weights"):
        pair[0].set_weights({"a": Heads().state_dict() | {"usual.weight": torch.zeros(1, 9)}})
    with pytest.raises(ValueError, match="already a module 'a'"):
        pair[0].add_module("a", Heads())
    update_both(pair, {"a": rows(2)})


def steps(time, width):
    shape = time, width
    obs = RANDOM.normal(3, 2, size=(time + 1, width, 2)).astype("f")
    valid = RANDOM.random(shape) < 0.8
    return Batch(
        obs=obs[:-1],
        next_obs=obs[1:],
        action=RANDOM.integers(2, size=shape),
        log_prob=np.full(shape, -0.7, "f"),
        reward=(RANDOM.normal(size=shape) * np.arange(width) * valid).astype("f"),
        terminated=np.zeros(shape, bool),
        truncated=~valid,
        valid=valid,
        env=np.broadcast_to(np.arange(width), shape).copy(),
    )


@pytest.mark.parametrize("algorithm", [asyncrl.PPO, asyncrl.IMPALA])
def test_on_policy_groups_share_their_advantages_scale_and_normalisers(algorithm):
    model, config = asyncrl.ActorCritic(*SPACES), algorithm.Config(epochs=2, minibatch_size=1000)
    alone = algorithm(copy.deepcopy(model), config)
    with LearnerGroup(algorithm, model, config) as group:
        for _ in range(3):
            group.update(batch := steps(6, 5)), alone.update(batch)
        assert_alike(group, alone)


def test_a_dqn_group_has_the_targets_and_priorities_of_one_learner():
    config = asyncrl.DQN.Config(target_every=2, normalize_reward=True)
    model = asyncrl.DQN.Model(*SPACES, ModelConfig(), config)
    alone = asyncrl.DQN(copy.deepcopy(model), config)
    with LearnerGroup(asyncrl.DQN, model, config) as group:
        batch = steps(3, 7)
        found = []
        for each in (group, alone):
            each.observe(batch)
            extra = {"id": np.arange(21).reshape(3, 7), "discount": np.full((3, 7), 0.9, "f")}
            each.update(Batch({k: x for k, x in batch.items() if k != "valid"} | extra))
            ids, errors = each.take_priorities()["default"]
            found.append(errors[ids.argsort()])
        assert found[0] == pytest.approx(found[1], abs=1e-5)
        assert_alike(group, alone)
        torch.testing.assert_close(group.state_dict()["targets"], alone.state_dict()["targets"])


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (signal.SIGKILL, "rank 2 died"),
        (signal.SIGSTOP, "rank 2 died, or did not answer"),
        (None, "(?s)rank 2 failed.*ZeroDivisionError: the loss broke"),
    ],
)
def test_the_group_fails_in_time_and_names_the_rank(fault, message):
    group = LearnerGroup(Fitting, Heads(), count=3, timeout=3)
    _, *pids = group.call("pid")
    if fault:
        os.kill(pids[1], fault)
    began = time.monotonic()
    with pytest.raises(asyncrl.PartFailed, match=message):
        group.update(rows(3, y=np.array([0, 0, 0 if fault else 666], "f")))
    assert time.monotonic() - began < 30
    assert not any(map(psutil.pid_exists, pids))
    with pytest.raises(RuntimeError, match="closed, or has failed"):
        group.update(rows(3))


def test_ranks_that_the_user_starts_join_through_a_folder_and_listen_on_loopback(shell, tmp_path):
    other = shell.start("python", "-c", "import asyncrl; asyncrl.LearnerGroup.follow('ranks', 1)")
    with LearnerGroup(Fitting, Heads(), folder=tmp_path / "ranks") as group:
        group.update(rows(4))
        assert_alike(group)
        assert {x.laddr.ip for x in other.net_connections()} == {"127.0.0.1"}
    assert other.wait() == 0
