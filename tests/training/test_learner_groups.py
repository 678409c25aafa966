"""Runs with `learners.count` above 1."""

import psutil
import pytest
import torch

import asyncrl
from tests.games import Comings
from tests.probes import Counter, continuous


def with_agreement(name):
    """An algorithm whose ranks each save their state after every update."""

    class Witnessed(getattr(asyncrl, name.upper())):
        class Config(getattr(asyncrl, name.upper()).Config):
            folder: str = ""

        def update(self, *args):
            metrics = super().update(*args)
            rank = getattr(getattr(self._ranks, "_link", None), "rank", 0)
            torch.save(self.state_dict(), f"{self.config.folder}/rank-{rank}.pt")
            return metrics

    return Witnessed


@pytest.mark.parametrize(
    "name", ["ppo", "impala", "appo", "dqn", "ddpg", "td3", "sac", "redq", "tqc", "xqc"]
)
@pytest.mark.slow
def test_every_algorithms_ranks_stay_equal_and_one_learner_can_resume(
    train, replay_train, tmp_path, name
):
    on_policy = name in ("ppo", "impala", "appo")
    run = (train if on_policy else replay_train)(
        with_agreement(name),
        env=Counter if on_policy or name == "dqn" else continuous(Counter),
        algo={"folder": str(tmp_path), "normalize_reward": True},
        learners={"count": 2},
        replay={"prioritized": not on_policy},
        launcher="local" if name in ("ppo", "dqn") else "inline",
    )
    states = [torch.load(tmp_path / f"rank-{rank}.pt") for rank in range(2)]
    torch.testing.assert_close(*states, rtol=0, atol=0)
    assert states[0]["modules"]["default"]["preprocess.parts.0.moments.count"] == 128
    assert run.summary["updates"] == (4 if on_policy else 96)
    asyncrl.resume(run, learners={"count": 1}, stop={"steps": 192}, launcher="inline", quiet=True)
    assert run.summary["updates"] == (6 if on_policy else 160)  # No second warm-up.
    assert not (run.dir / ".ranks").exists()


def test_policies_that_some_ranks_lack_are_trained(train):
    algo = {"rollout": 2, "batch_size": 2}
    settings = {"algo": algo, "actors": {"loops": 1}, "stop": {"steps": 12}}
    run = train(env=Comings, policies="separate", learners={"count": 3}, **settings)
    assert run.summary["updates"] == 6


def test_a_dead_rank_ends_the_run_and_is_named(shell, tmp_path):
    (tmp_path / "dying.py").write_text(
        "import os, asyncrl\n"
        "class Dying(asyncrl.PPO):\n"
        "    def finish(self, model, batch):\n"
        "        if self._ranks._link.rank:\n"
        "            os.kill(os.getpid(), 9)\n"
    )
    words = "algo=dying.Dying env=cartpole learners.count=2 faults.restarts=0 run.dir=run"
    assert (
        "learner-1 was killed by signal 9"
        in shell("asyncrl", "train", *words.split(), code=1).stderr
    )
    assert asyncrl.Run(tmp_path / "run").summary["status"] == "failed"
    assert not [x for x in psutil.process_iter(["cwd"]) if x.info["cwd"] == str(tmp_path)]


def test_a_callbacks_change_to_a_shipped_learner_reaches_every_rank(train):
    class Rescaling(asyncrl.Callback):
        def on_batch(self, metrics):
            first, second = self.learner.call("get_weights")
            torch.testing.assert_close(first, second, rtol=0, atol=0)
            self.log("coef", sum(self.learner.call("__getattribute__", "coef")))
            next(self.learner.modules["default"].parameters()).data.mul_(2)

        def on_start(self, metrics):
            self.learner.coef = 3

    run = train(env=Counter, callbacks=Rescaling, learners={"count": 2})
    assert [row["callback/coef"] for row in run.metrics] == [6] * 4
