"""A run that is interrupted, orphaned or robbed of its folder."""

import os
import resource
import shutil
import signal
import subprocess
import time

import pytest

import asyncrl
from asyncrl.runs import checkpoints
from tests.probes import Counter

OWN = """
import asyncrl
from gymnasium.envs.classic_control import CartPoleEnv

class Chatty(CartPoleEnv):
    def step(self, action):
        print("step")
        return super().step(action)

class Printing(asyncrl.PPO):
    def loss(self, model, batch):
        print("loss")
        return super().loss(model, batch)

class Counts(asyncrl.Remote):
    def state_dict(self):
        return {"count": 7}

    def load_state_dict(self, state):
        pass
"""


def saved(run):
    return checkpoints.read(checkpoints.Checkpoints(run.dir).find())


@pytest.fixture
def live(shell, tmp_path):
    def start(words):
        (tmp_path / "own.py").write_text(OWN)
        env = "env=CartPole-v1" * ("env." not in words)
        command = f"asyncrl train {env} stop.steps=1e9 compile=false run.dir=run {words}"
        process = shell.start("sh", "-c", f"exec {command} >output")
        metrics = tmp_path / "run/metrics.jsonl"
        shell.wait_until(lambda: metrics.exists() and "learner/loss" in metrics.read_text())
        return process, asyncrl.Run(tmp_path / "run")

    return start


@pytest.mark.parametrize(
    "words",
    [
        "algo=own.Printing env.factory=own.Chatty services.counts=own.Counts learners.count=2",
        "algo=dqn replay.server=true inference=server actors.processes=2 eval.every=500",
        pytest.param("", marks=pytest.mark.slow),
        pytest.param("algo=dqn learners.count=2", marks=pytest.mark.slow),
        pytest.param("network.listen=true network.interface=lo", marks=pytest.mark.slow),
    ],
)
def test_when_the_launcher_is_killed_the_parts_save_and_exit(live, shell, words):
    process, run = live(words)
    family, steps = process.children(recursive=True), run.metrics[-1]["env_steps"]
    process.kill()
    shell.wait_until(lambda: not any(x.is_running() and x.status() != "zombie" for x in family))
    assert run.summary["status"] == "interrupted" and not (run.dir / "logs/faults").exists()
    assert saved(run)["progress"]["env_steps"] == run.summary["env_steps"] >= steps
    assert saved(run)["services"] == ({"counts": {"count": 7}} if "Counts" in words else {})
    assert (run.dir / "replay.npz").exists() == ("dqn" in words)


@pytest.mark.parametrize(("pause", "batches"), [(0, 3), (0.6, 2)])
def test_an_interrupted_batch_is_finished_or_else_taken_back(train, tmp_path, pause, batches):
    launcher = os.getpid()

    class Interrupting(asyncrl.PPO):
        def loss(self, model, batch):
            if self.updates == 17:
                os.kill(launcher, signal.SIGINT)
            time.sleep(pause if self.updates >= 17 else 1.1 * (self.updates == 15))
            time.sleep(0.06 * (self.updates >= 17))
            return super().loss(model, batch)

    with pytest.raises(KeyboardInterrupt, match=f"Saved at step {32 * batches}"):
        train(Interrupting, env=Counter, launcher="local", algo={"epochs": 8})
    run = asyncrl.Run(tmp_path / "run-0")
    assert (run.summary["env_steps"], run.summary["updates"]) == (32 * batches, 8 * batches)
    assert saved(run)["learner"]["optimizers"]["default"]["step"][0] == 8 * batches


def slow_to_copy(pause):
    """Its state takes as long to copy as a large model's. A SIGTERM comes in its third batch."""
    launcher = os.getpid()

    class Large(asyncrl.PPO):
        def state_dict(self):
            time.sleep(0.5)
            return super().state_dict()

        def loss(self, model, batch):
            if self.updates == 8:
                os.kill(launcher, signal.SIGTERM)
            time.sleep(pause(self.updates // 4))
            return super().loss(model, batch)

    return Large


@pytest.mark.parametrize(
    ("pause", "steps", "updates"),
    [
        pytest.param(lambda batch: 0.4 * (batch == 2), 96, [12], id="finished"),
        pytest.param(lambda batch: 0.8 * bool(batch), 64, [8], id="long", marks=pytest.mark.slow),
        pytest.param(
            lambda batch: 5 * (batch == 2), 64, [9, 10], id="suddenly long", marks=pytest.mark.slow
        ),
    ],
)
def test_a_stop_loses_no_batch_but_the_one_in_hand(train, tmp_path, pause, steps, updates):
    with pytest.raises(KeyboardInterrupt, match=f"Saved at step {steps}"):
        train(slow_to_copy(pause), env=Counter, launcher="local", algo={"epochs": 4})
    run = asyncrl.Run(tmp_path / "run-0")
    assert run.summary["env_steps"] == steps and run.summary["updates"] in updates
    assert saved(run)["learner"]["optimizers"]["default"]["step"][0] == run.summary["updates"]


def test_short_batches_do_not_each_pay_for_a_copy_of_the_state(train):
    copies = []

    class Watched(asyncrl.PPO):
        def state_dict(self):
            copies.append(self.updates)
            time.sleep(0.3)
            return super().state_dict()

    train(Watched, env=Counter, stop={"steps": 640})
    assert set(copies) == {0, 20}


def test_a_checkpoint_that_a_callback_asks_for_as_the_run_is_stopped_is_written(train, tmp_path):
    launcher = os.getpid()

    class Last(asyncrl.Callback):
        def on_batch(self, metrics):
            self.save("wanted")
            os.kill(launcher, signal.SIGTERM)
            time.sleep(0.6)

    with pytest.raises(KeyboardInterrupt):
        train(env=Counter, callbacks=Last, launcher="local")
    assert (tmp_path / "run-0/checkpoints/wanted.pt").exists()


@pytest.mark.slow
@pytest.mark.parametrize("how", ["moved", "deleted"])
def test_a_folder_that_vanishes_is_named(live, tmp_path, how):
    process, run = live("env.factory=own.Chatty")
    run.dir.rename(tmp_path / "elsewhere")
    if how == "deleted":
        shutil.rmtree(tmp_path / "elsewhere", ignore_errors=True)
    error = process.communicate()[1]
    assert process.returncode == 1 and f"{run.dir} vanished" in error and "Traceback" not in error


def test_a_file_that_grows_too_large_is_named(shell):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))

    words = ["asyncrl", "train", "env=cartpole", "run.dir=run"]
    options = {"cwd": shell.folder, "env": shell.env, "capture_output": True, "text": True}
    result = subprocess.run(words, preexec_fn=limit, **options)
    assert result.returncode == 1
    assert f"File too large, so {shell.folder}/run/checkpoints/step-" in result.stderr


def test_an_empty_summary_stops_neither_evaluation_nor_resume(train):
    run = train(env=Counter)
    (run.dir / "summary.json").write_text("")
    assert asyncrl.evaluate(run, 1)["env_steps"] == run.summary["env_steps"] == 128
    assert asyncrl.resume(run, stop={"steps": 160}, quiet=True).summary["updates"] == 5


@pytest.mark.slow
def test_a_part_that_is_lost_during_a_stop_does_not_fail_the_run(train, tmp_path):
    launcher = os.getpid()

    class LosesARank(asyncrl.PPO):
        def finish(self, model, batch):
            if self.updates == 3:
                os.kill(launcher, signal.SIGINT)
                time.sleep(0.8)  # The stop has then reached the learner.
                raise asyncrl.Unavailable("A rank died.")

    with pytest.raises(KeyboardInterrupt):
        train(LosesARank, env="CartPole-v1", launcher="local", run={"dir": tmp_path / "run"})
    assert asyncrl.Run(tmp_path / "run").summary["status"] == "interrupted"
