"""A setting that is changed during a run takes effect and is resumed, or is refused by name."""

import pytest
import torch
from torch import nn

import asyncrl
from asyncrl.runs import checkpoints
from tests.batches import fragments, ppo_model
from tests.learners.test_own_state import BATCH, ByFormula, Halving, Regression, rate_of, restored
from tests.probes import Counter


def changing(at=64, **settings):
    class Changing(asyncrl.Callback):
        def on_batch(self, metrics):
            if metrics["env_steps"] == at:
                vars(self.learner.config).update(settings)
            self.log("clip", getattr(self.learner.config, "clip", 0))

    return Changing


def parameters(run):
    return [x.detach() for x in asyncrl.load(run).model.parameters()]


@pytest.mark.parametrize("count", [1, 2])
def test_a_rate_of_zero_stops_learning_also_after_a_resume(train, count):
    settings = {"env": Counter, "learners": {"count": count}}
    run = train(callbacks=changing(lr=0.0, clip=0.1), stop={"steps": 64}, **settings)
    before = parameters(run)
    asyncrl.resume(run, stop={"steps": 128}, quiet=True)
    torch.testing.assert_close(parameters(run), before, rtol=0, atol=0)
    assert [row["learner/lr"] for row in run.metrics] == [1e-3, 1e-3, 0, 0]
    asyncrl.resume(run, stop={"steps": 160}, algo={"lr": 0.01}, quiet=True)
    assert (run.metrics[-1]["learner/lr"], run.metrics[-1]["callback/clip"]) == (0.01, 0.1)


def test_the_rate_of_an_off_policy_run_changes(replay_train):
    run = replay_train("dqn", env=Counter, callbacks=changing(lr=0.25), stop={"steps": 96})
    assert run.metrics[-1]["learner/lr"] == pytest.approx(0.25)


@pytest.mark.parametrize("cls", [Halving, ByFormula])
def test_a_scheduled_rate_moves_in_proportion_also_through_zero(cls):
    learner, rates = cls(nn.Linear(3, 1), {"lr": 0.08}), []
    for learner.config.lr in (0.08, 0.04, 0.04, 0.0, 0.16):
        rates.append(rate_of(learner))
    assert rates == pytest.approx([0.08, 0.04, 0.02, 0, 0.04])
    assert rate_of(restored(learner, lr=0.08)) == pytest.approx(0.04)


def test_a_rate_rises_from_zero_and_is_not_changed_twice_if_it_is_also_set_by_hand():
    learner = Regression(nn.Linear(3, 1), {"lr": 0})
    learner.config.lr = 0.1
    assert learner.update(BATCH)["lr"] == 0.1
    learner = Regression(nn.Linear(3, 1), {"lr": 0.2})
    learner.config.lr = learner.optimizers["default"].param_groups[0]["lr"] = 0.1
    assert learner.update(BATCH)["lr"] == 0.1


def test_a_new_gamma_also_scales_the_rewards():
    changed, made = asyncrl.PPO(ppo_model()), asyncrl.PPO(ppo_model(), {"gamma": 0.5})
    changed.config.gamma = 0.5
    for learner in (changed, made):
        learner.update(fragments())
    assert changed.modules["default"].reward_scale == made.modules["default"].reward_scale


def test_what_a_callback_sets_or_freezes_at_the_first_start_is_resumed(train):
    class Once(asyncrl.Callback):
        def on_start(self, metrics):
            if not metrics["env_steps"]:
                self.learner.note = 3
                next(self.learner.modules["default"].parameters()).requires_grad_(False)

        def on_batch(self, metrics):
            self.log("note", self.learner.note)

    before = parameters(run := train(env=Counter, callbacks=Once))
    asyncrl.resume(run, stop={"steps": 160}, quiet=True)
    assert run.metrics[-1]["callback/note"] == 3 and torch.equal(parameters(run)[0], before[0])


class Own(asyncrl.PPO):
    class Config(asyncrl.PPO.Config):
        width: int = 4
        weight: float = 1.0

    def __init__(self, *args):
        super().__init__(*args)
        self.size = self.config.width

    def loss(self, model, batch):
        self.log("weight", self.config.weight)
        return super().loss(model, batch)


def test_a_setting_of_ones_own_is_resumed(train):
    run = train(Own, env=Counter, callbacks=changing(weight=2.0))
    assert asyncrl.resume(run, stop={"steps": 160}, quiet=True).metrics[-1]["learner/weight"] == 2


@pytest.mark.parametrize(
    ("algo", "settings", "message"),
    [
        ("ppo", {"batch_size": 64}, r"algo\.batch_size was changed from 32 to 64"),
        ("ppo", {"rollout": 4}, r"algo\.rollout was changed"),
        ("ppo", {"learning_rate": 0}, r"config\.learning_rate.*no such setting"),
        ("ppo", {"lr": -1.0}, r"algo\.lr=-1\.0 is out of range"),
        (Own, {"width": 8}, r"Own\.__init__ reads it only once"),
        ("dqn", {"gamma": 0.5}, r"algo\.gamma was changed"),
        ("dqn", {"epsilon": 0.5}, r"algo\.epsilon was changed"),
    ],
)
def test_a_change_that_would_not_work_is_refused_and_not_saved(
    train, replay_train, tmp_path, algo, settings, message
):
    with pytest.raises(Exception, match=message):
        (replay_train if algo == "dqn" else train)(
            algo, env=Counter, callbacks=changing(**settings), checkpoint={"seconds": 0}
        )
    for path in tmp_path.glob("*/checkpoints/*.pt"):
        assert "settings" not in checkpoints.read(path)["learner"]


def test_a_schedule_may_leave_its_range_after_the_last_batch(train):
    assert train(env=Counter, callbacks=changing(128, clip=0.0)).summary["status"] == "finished"
