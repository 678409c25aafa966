"""A Learner's attributes come back exactly from a checkpoint, or are refused by name."""

import collections
import copy
import dataclasses
import datetime
import enum
import functools
import hashlib
import io
import itertools
import random
import types
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
import torch
from torch import nn

import asyncrl
from asyncrl import ConfigError
from asyncrl.attributes import Attributes
from asyncrl.runs import checkpoints
from tests.batches import ppo_model
from tests.learners.test_own_state import BATCH, Regression
from tests.probes import Counter


@dataclasses.dataclass(slots=True)
class Slotted:
    value: float = 1.0


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    value: float


class Pair(NamedTuple):
    count: int
    inner: Slotted


class Stage(enum.Enum):
    EARLY = 1
    LATE = 2


class Flags(enum.Flag):
    A = 1
    B = 2


def holding(start, change):
    """A Learner whose `held` begins as `start()`, and becomes `change(learner)` in each update."""

    class Holding(Regression):
        def __init__(self, *args):
            super().__init__(*args)
            self.held = start()

        def finish(self, model, batch):
            if (new := change(self)) is not None:
                self.held = new

    return Holding


@pytest.fixture
def resumed(tmp_path):
    """A new Learner that has loaded the other's state from a real file."""

    def resume(learner):
        saved = checkpoints.Checkpoints(tmp_path)
        saved.save_as(checkpoints.snapshot({"learner": learner.state_dict()}), "one")
        new = type(learner)(nn.Linear(3, 1), vars(learner.config).copy())
        new.load_state_dict(checkpoints.read(saved.path_of("one"))["learner"])
        return new

    return resume


def trained(cls, updates=2):
    learner = cls(nn.Linear(3, 1))
    for _ in range(updates):
        learner.update(BATCH)
    return learner


def halve(holder):
    holder.value /= 2


CASES = {
    "slots": (Slotted, lambda x: halve(x.held)),
    "a frozen dataclass": (lambda: Frozen(1), lambda x: Frozen(x.held.value + 1)),
    "inside a NamedTuple": (lambda: Pair(0, Slotted()), lambda x: halve(x.held.inner)),
    "a NamedTuple": (lambda: Pair(0, Slotted()), lambda x: x.held._replace(count=x.updates)),
    "an Enum": (lambda: Stage.EARLY, lambda x: Stage.LATE),
    "Enums as keys": (dict, lambda x: x.held.update({Stage.LATE: Flags.A | Flags.B})),
    "an object from None": (lambda: None, lambda x: types.SimpleNamespace(a=Slotted(x.updates))),
    "a growing list": (list, lambda x: x.held.append(Pair(x.updates, Slotted()))),
    "a shrinking dict": (lambda: {1: Slotted(), 2: Slotted()}, lambda x: x.held.clear()),
    "a new Counter": (dict, lambda x: {"seen": collections.Counter("aab")}),
    "a new deque": (lambda: None, lambda x: collections.deque([*(x.held or ()), x.updates], 2)),
    "a set": (set, lambda x: x.held.add(frozenset({x.updates}))),
    "values": (
        tuple,
        lambda x: (Path("a"), datetime.date(2000, 1, 2), torch.Size([2]), torch.half, range(3), 1j),
    ),
    "a function": (lambda: torch.tanh, lambda x: nn.functional.relu),
}


@pytest.mark.parametrize("name", CASES)
def test_an_attribute_comes_back_as_it_was_and_goes_on_alike(resumed, name):
    learner = trained(holding(*CASES[name]))
    again = resumed(resumed(learner))
    for _ in range(2):
        assert again.held == learner.held and repr(again.held) == repr(learner.held)
        again.update(BATCH), learner.update(BATCH)
    assert [(x.name, x.value) for x in Stage] == [("EARLY", 1), ("LATE", 2)]


GENERATORS = {
    "python": (random.Random, lambda x: x.gauss()),
    "numpy": (np.random.default_rng, lambda x: x.random()),
    "old numpy": (np.random.RandomState, lambda x: x.randn()),
    "torch": (torch.Generator, lambda x: torch.rand((), generator=x).item()),
    "a bound method": (lambda: np.random.default_rng().random, lambda x: x()),
    "a partial": (lambda: functools.partial(random.Random().uniform, 0, 1), lambda x: x()),
}


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize("name", GENERATORS)
def test_a_random_generator_goes_on_where_it_was(resumed, name, late):
    make, draw = GENERATORS[name]

    def change(learner):
        draw(generator := learner.held or make())
        return generator

    learner = trained(holding((lambda: None) if late else make, change))
    again = resumed(resumed(learner))
    assert [draw(again.held) for _ in range(3)] == [draw(learner.held) for _ in range(3)]


@pytest.mark.parametrize("optimizer", ["torch", "ours"])
def test_a_network_and_an_optimiser_that_are_made_later_go_on_exactly(resumed, optimizer):
    class Lazy(Regression):
        helper, warm = None, False

        def prepare(self, model, batch):
            if self.helper is None:
                self.helper, self.past = nn.Sequential(nn.Linear(3, 1), nn.Tanh()), []
                self.own = self.make_optimizer(self.helper)
                if optimizer == "torch":
                    self.own = torch.optim.Adam([*self.helper.parameters(), model.bias], 0.1)
                    self.scheduler = torch.optim.lr_scheduler.StepLR(self.own, 1, 0.5)
            self.own.zero_grad()
            with torch.enable_grad():
                (error := (self.helper(batch.x) - model.bias).square().mean()).backward()
            self.own.step()
            if optimizer == "torch":
                self.scheduler.step()
            self.past.append(copy.deepcopy(model))
            self.log("all", error + self.warm + sum(x.bias for x in self.past))
            self.warm = True
            return batch

    learner = trained(Lazy)
    again = resumed(resumed(learner))
    assert [again.update(BATCH) for _ in range(3)] == [learner.update(BATCH) for _ in range(3)]


def test_a_copy_of_a_whole_model_comes_back(resumed):
    learner = trained(holding(list, lambda x: x.held.append(ppo_model())))
    first, second = (x.held[1] for x in (learner, resumed(learner)))
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)
    assert first.observation_space == second.observation_space and first is not second


def test_what_was_shared_is_shared_again(resumed):
    def change(learner):
        new, table = Slotted(), np.zeros((2, 2))
        learner.others = [new, new, learner.held, table, table[1], learner.modules["default"]]
        halve(learner.held)

    again = resumed(trained(holding(Slotted, change)))
    new, twin, held, table, row, model = again.others
    row += 1
    assert new is twin and held is again.held and model is again.modules["default"]
    assert held.value == 0.25 and table.tolist() == [[0, 0], [1, 1]]


def test_loading_an_earlier_state_undoes_what_came_after_it():
    learner = trained(holding(Slotted, lambda x: halve(x.held)), 0)
    state = checkpoints.snapshot(learner.state_dict())
    learner.update(BATCH)
    learner.extra = 1
    learner.load_state_dict(state)
    assert learner.held.value == 1 and not hasattr(learner, "extra")


@pytest.mark.parametrize(
    ("start", "change"),
    [
        (itertools.count, lambda x: None),
        (lambda: (x for x in "ab"), lambda x: None),
        (lambda: {"hash": hashlib.sha256()}, lambda x: None),
        (io.BytesIO, lambda x: x.held.writelines([b"a"])),
        (list, lambda x: x.held.append(lambda: 1)),
    ],
)
def test_what_cannot_be_rebuilt_is_refused_unless_the_class_saves_it(resumed, start, change):
    with pytest.raises(asyncrl.ConfigError, match=r"Holding\.held.* state_dict"):
        trained(holding(start, change)).state_dict()

    class Saving(holding(start, change)):
        def state_dict(self):
            return super().state_dict() | {"own": 1}

    assert resumed(trained(Saving)).updates == 2


def test_a_run_refuses_it_before_any_training(train, tmp_path):
    class Counting(asyncrl.PPO):
        def __init__(self, *args):
            super().__init__(*args)
            self.ticks = itertools.count()

    with pytest.raises(Exception, match=r"Counting\.ticks holds a count.* state_dict"):
        train(Counting, env=Counter)
    assert asyncrl.Run(tmp_path / "run-0").summary["updates"] == 0


def test_a_callback_keeps_its_objects_and_opens_its_files_again(train):
    @dataclasses.dataclass(slots=True)
    class Local:
        batches: int

    class Noting(asyncrl.Callback):
        seen = None

        def on_start(self, metrics):
            self.file, self.ticks = (self.run_dir / "notes").open("a"), itertools.count()
            self.model = self.learner.modules["default"]

        def on_batch(self, metrics):
            self.seen = Local(self.seen.batches + 1 if self.seen else 1)
            self.file.write(str(self.seen.batches))

        def on_end(self, metrics):
            self.file.close()

    run = asyncrl.resume(train(env=Counter, callbacks=Noting), stop={"steps": 160}, quiet=True)
    assert (run.dir / "notes").read_text() == "12345"


def test_a_state_of_the_first_format_loads_and_leaves_an_enum_whole():
    class Earlier(Regression):
        def __init__(self, *args):
            super().__init__(*args)
            self.stage, self.recent = Stage.EARLY, collections.deque(maxlen=2)
            self.parts = {"a": [0, 0]}

        def prepare(self, model, batch):
            self.helper = getattr(self, "helper", None) or nn.Linear(1, 1, bias=False)
            return batch

    data = {"stage._value_": 2, "stage._name_": "LATE", "stage._sort_order_": 1}
    data |= {"recent": [1, 2], "parts": {"a": [3, 4]}, "calls": 5}
    changed = {path: {"data": x} for path, x in data.items()}
    changed["helper"] = {"state_dict": {"weight": torch.full((1, 1), 7.0)}}
    learner = trained(Earlier, 0)
    attributes = {"changed": changed, "constant": {}, "config": 0}
    learner.load_state_dict(learner.state_dict() | {"attributes": attributes})
    learner.update(BATCH)
    assert learner.stage is Stage.LATE and Stage.EARLY.value == 1
    assert (learner.recent.maxlen, learner.parts, learner.calls) == (2, {"a": [3, 4]}, 5)
    assert list(learner.recent) == [1, 2] and learner.helper.weight == 7


@pytest.mark.parametrize(
    "description",
    [
        {"name": ["builtins:print"]},
        {"method": [{"call": [f"{Path.__module__}:{type(Path()).__name__}", ["a"]]}, "touch"]},
    ],
)
def test_the_state_of_a_shipped_learner_cannot_name_code_to_run(description):
    learner = asyncrl.PPO(ppo_model())
    state = learner.state_dict()
    state["attributes"]["changed"]["log"] = {"assigned": description}
    with pytest.raises(asyncrl.ConfigError, match=r"PPO\.log cannot be rebuilt"):
        learner.load_state_dict(state)


def test_a_saved_object_with_two_forms_is_refused():
    table = [{"tensor": [torch.zeros(1), True, False, False], "object": ["", {"sum": 0}]}]
    attributes = Attributes(SimpleNamespace(), ())
    with pytest.raises(ConfigError, match="describes nothing that can be rebuilt"):
        attributes.load({"": {"table": table}, "x": {"assigned": {"made": [0]}}})
