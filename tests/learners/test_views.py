"""State that is in no `state_dict` and on no Learner: that of classes, layers and added modules."""

import copy
import json
import warnings

import pytest
import torch
from torch import nn

import asyncrl
from asyncrl.runs import checkpoints
from tests.learners.test_own_state import BATCH, Regression
from tests.probes import Counter


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.dropout = nn.Linear(3, 1), nn.Dropout(0.0)
        self.calls, self.sizes, self.total, self.gain = 0, [], torch.zeros(()), 1.0

    def forward(self, x):
        self.calls += 1
        self.sizes.append(len(x))
        self.total = self.total + x.sum()
        return self.gain * self.layer(self.dropout(x))


def restored(learner):
    new = type(learner)(Counting())
    new.load_state_dict(checkpoints.snapshot(learner.state_dict()))
    return new


def test_the_plain_attributes_of_a_model_and_of_a_learners_own_network_are_resumed():
    class WithOwn(Regression):
        def __init__(self, *args):
            super().__init__(*args)
            self.own = Counting()

        def finish(self, model, batch):
            self.own(batch.x)
            model.dropout.p += 0.25

    learner = WithOwn(Counting())
    for _ in range(2):
        learner.update(BATCH)
    with warnings.catch_warnings(action="error"):
        again = restored(restored(learner))
    for network in again.modules["default"], again.own:
        assert (network.calls, network.sizes) == (2, [8, 8])
        assert network.total.item() == pytest.approx(2 * BATCH.x.sum())
    assert again.modules["default"].dropout.p == 0.5


def test_loading_an_earlier_state_takes_back_what_a_layer_has_counted():
    learner = Regression(Counting())
    earlier = checkpoints.snapshot(learner.state_dict())
    learner.update(BATCH)
    learner.load_state_dict(earlier)
    assert (learner.modules["default"].calls, learner.modules["default"].sizes) == (0, [])


def test_a_change_to_a_model_that_actors_would_not_get_is_named():
    learner = Regression(Counting())
    learner.update(BATCH)
    learner.modules["default"].gain = 2.0
    with pytest.warns(UserWarning, match=r"modules\[default\]\.gain .* make it a buffer"):
        assert restored(learner).modules["default"].gain == 2


def test_what_a_layer_holds_and_cannot_be_rebuilt_is_named_and_stops_nothing():
    class Caching(Counting):
        def forward(self, x):
            self.rows = iter(range(len(x)))
            return super().forward(x)

    learner = Regression(Caching())
    learner.update(BATCH)
    with pytest.warns(UserWarning, match=r"modules\[default\]\.rows holds a range_iterator"):
        assert restored(learner).modules["default"].calls == 1


def test_a_changed_attribute_of_a_class_that_other_code_shares_is_named():
    class Keeping(Regression):
        sizes = []  # noqa: RUF012

        def finish(self, model, batch):
            self.sizes.append(len(batch.x))

    learner = Keeping(Counting())
    learner.update(BATCH)
    with pytest.warns(UserWarning, match=r"class attribute Keeping\.sizes holds state"):
        learner.state_dict()


@pytest.mark.slow
def test_the_class_attributes_of_a_learner_and_of_a_callback_are_resumed(train):
    class Tallying(asyncrl.PPO):
        batches = 0

        def finish(self, model, batch):
            type(self).batches += 1

    class Noting(asyncrl.Callback):
        seen = []  # noqa: RUF012

        def on_batch(self, metrics):
            self.seen.append(self.learner.batches)
            (self.run_dir / "seen.json").write_text(json.dumps(self.seen))

    run = train(Tallying, env=Counter, callbacks=Noting, launcher="local", stop={"steps": 64})
    asyncrl.resume(run, stop={"steps": 128}, quiet=True)
    assert json.loads((run.dir / "seen.json").read_text()) == [1, 2, 3, 4]


def test_a_copy_of_the_policy_that_was_added_during_a_run_is_resumed(train):
    class Anchored(asyncrl.PPO):
        def finish(self, model, batch):
            if "anchor" not in self.modules:
                self.add_module("anchor", copy.deepcopy(model))
                self.freeze_module("anchor")

    def anchor():
        saved = checkpoints.read(checkpoints.Checkpoints(run.dir).find())
        return saved["learner"]["modules"]["anchor"]["value_head.weight"]

    run = train(Anchored, env=Counter)
    before = anchor()
    asyncrl.resume(run, stop={"steps": 256}, quiet=True)
    assert run.summary["env_steps"] == 256 and anchor().equal(before)


def test_a_saved_module_that_the_learner_lacks_is_named():
    learner = Regression(Counting())
    learner.add_module("teacher", nn.Linear(2, 2))
    with pytest.warns(UserWarning, match="module 'teacher' is left out"):
        restored(learner)
