"""Envs step while the model server computes, in real processes."""

import os
import time

import pytest

import asyncrl
from tests.probes import Counter


@pytest.mark.parametrize(
    ("groups", "overlaps"), [(2, True), (1, False)], ids=["async", "lock-step"]
)
def test_envs_step_while_a_forward_pass_is_in_flight(train, tmp_path, groups, overlaps):
    steps, seen = tmp_path / "steps", tmp_path / "seen"
    steps.touch()

    class Announcing(Counter):
        def step(self, action):
            time.sleep(0.02)
            with steps.open("a") as file:
                file.write(".")
            return super().step(action)

    class Slow(asyncrl.ActorCritic):
        def act(self, inputs, deterministic):
            before = steps.stat().st_size
            time.sleep(0.05)
            with seen.open("a") as file:
                print(os.getpid(), steps.stat().st_size - before, file=file)
            return super().act(inputs, deterministic)

    class SlowPPO(asyncrl.PPO):
        Model = Slow

    # One fragment for each Loop and no lag, so that the lock-step control stays in step.
    algo = {"rollout": 12, "batch_size": 48, "max_lag": 0}
    settings = {"inference": "server", "launcher": "local", "stop": {"steps": 1}}
    train(SlowPPO, env=Announcing, algo=algo, actors={"groups": groups}, **settings)
    pids, during = zip(*(map(int, x.split()) for x in seen.read_text().splitlines()), strict=True)
    assert set(pids) != {os.getpid()}
    assert sum(during) >= 12 if overlaps else sum(during) == 0
