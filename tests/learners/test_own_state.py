"""What a user's Learner holds beside its modules: networks, optimisers, schedulers and values."""

import collections
import dataclasses
import threading

import numpy as np
import pytest
import torch
from gymnasium.wrappers.utils import RunningMeanStd
from torch import nn

import asyncrl
from asyncrl.runs import checkpoints
from tests.probes import Counter

X = np.random.default_rng(0).normal(size=(8, 3)).astype(np.float32)
BATCH = asyncrl.Batch(x=X, y=X.sum(1))


class Regression(asyncrl.Learner):
    def loss(self, model, batch):
        return (model(batch.x)[:, 0] - batch.y).square().mean()


class Halving(Regression):
    def make_optimizer(self, model):
        optimizer = torch.optim.SGD(model.parameters(), self.config.lr)
        self.scheduler = self.make_scheduler(optimizer)
        return optimizer

    def make_scheduler(self, optimizer):
        return torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)

    def finish(self, model, batch):
        self.scheduler.step()


class ByFormula(Halving):
    def make_scheduler(self, optimizer):
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: 0.5 ** (n // 2))


def rate_of(learner):
    """As the step itself shows it."""
    model = learner.modules["default"]
    before, logged = model.bias.item(), learner.update(BATCH)["lr"]
    assert (before - model.bias.item()) / model.bias.grad.item() == pytest.approx(logged, rel=1e-3)
    return logged


def restored(learner, **config):
    new = type(learner)(nn.Linear(3, 1), vars(learner.config) | config)
    new.load_state_dict(checkpoints.snapshot(learner.state_dict()))
    return new


@pytest.mark.parametrize("cls", [Halving, ByFormula])
def test_a_torch_scheduler_works_is_saved_and_combines_with_the_settings(cls):
    learner = cls(nn.Linear(3, 1), {"lr": 0.08})
    assert [rate_of(learner) for _ in range(3)] == pytest.approx([0.08, 0.08, 0.04])
    for config, factor in ({}, 1), ({"lr": 0.04}, 0.5), ({"lr_schedule": "linear"}, 0.25):
        again = restored(learner, **config)
        again.progress = 0.75
        rates = [rate_of(again) / factor for _ in range(4)]
        assert rates == pytest.approx([0.04, 0.02, 0.02, 0.01])


def test_our_adam_keeps_a_rate_that_was_set_by_hand_and_takes_a_new_setting():
    learner = Regression(nn.Linear(3, 1), {"lr": 0.1})
    assert restored(learner, lr=0.2).update(BATCH)["lr"] == 0.2
    learner.optimizers["default"].param_groups[0]["lr"] = 0.01
    assert restored(learner).update(BATCH)["lr"] == learner.update(BATCH)["lr"] == 0.01


class Novelty:
    def __init__(self):
        self.predictor, self.scale = nn.Linear(3, 2), RunningMeanStd()
        self.optimizer = torch.optim.Adam(self.predictor.parameters(), 0.1)


class Curious(Regression):
    def __init__(self, *args):
        super().__init__(*args)
        self.parts, self.projection = {"rnd": [Novelty()]}, torch.randn(3, 2)
        self.weight = nn.Parameter(torch.zeros(()))
        self.weight_optimizer = torch.optim.SGD([self.weight], 0.1, momentum=0.9)
        self.recent, self.counts = collections.deque(maxlen=2), collections.Counter()
        self.calls, self.discount, self.lock = 0, self.config.gamma, threading.Lock()

    def prepare(self, model, batch):
        (rnd,) = self.parts["rnd"]
        with torch.enable_grad():
            error = (rnd.predictor(batch.x) - batch.x @ self.projection).square().mean()
            (error + (self.weight - 1) ** 2).backward()
        for optimizer in (rnd.optimizer, self.weight_optimizer):
            optimizer.step()
            optimizer.zero_grad()
        rnd.scale.update(np.array([error.item()]))
        self.recent.append(error.item())
        self.calls += 1
        self.counts[self.calls % 2] += 1
        self.log("all", error + self.weight + sum(self.recent) + rnd.scale.mean + self.counts[1])
        return batch


def test_a_restored_learner_goes_on_as_the_first_does_with_no_state_dict_of_its_own():
    learner = Curious(nn.Linear(3, 1))
    for _ in range(3):
        learner.update(BATCH)
    again = restored(restored(learner))
    assert [again.update(BATCH) for _ in range(3)] == [learner.update(BATCH) for _ in range(3)]
    changed = restored(learner, gamma=0.5)
    assert (changed.discount, changed.calls) == (0.5, 6)


def test_a_network_that_is_made_on_first_use_gets_its_weights_then():
    class Lazy(Regression):
        ready = False

        def prepare(self, model, batch):
            if not self.ready:
                self.helper, self.ready = nn.Linear(batch.x.shape[1], 1), True
            return batch

    learner = Lazy(nn.Linear(3, 1))
    learner.update(BATCH)
    again = restored(restored(learner))
    again.update(BATCH)
    assert torch.equal(again.helper.weight, learner.helper.weight)


def test_resume_restores_a_helper_network_and_a_random_constant(train):
    seen = []

    class WithHelper(asyncrl.PPO):
        def __init__(self, *args):
            super().__init__(*args)
            self.predictor, self.projection = nn.Linear(1, 1), torch.randn(2)

        def finish(self, model, batch):
            self.predictor.bias += 1
            seen.append((self.predictor.bias.item(), self.projection.tolist()))

    asyncrl.resume(train(WithHelper, env=Counter), stop={"steps": 160}, algo={"lr": 0}, quiet=True)
    assert seen[4] == (pytest.approx(seen[0][0] + 4), seen[0][1])


def test_settings_need_no_annotations_in_their_class_as_from_python_3_14():
    class Config(asyncrl.PPO.Config):
        weight: float = 0.5

    del dataclasses.dataclass(Config).__annotations__
    assert type("Later", (asyncrl.PPO,), {"Config": Config}).Config().weight == 0.5
