"""Nothing slow holds up the event loop that issues tickets."""

import os
import signal
import threading
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import asyncrl
from asyncrl.families import replay_store
from asyncrl.runs import checkpoints, digests, replay_file
from asyncrl.training import checkpointer
from tests.probes import Counter

SLOW = [
    (digests, "of"),
    (digests, "append"),
    (checkpointer, "subject_of"),
    (checkpoints.Checkpoints, "save_as"),
    (replay_file.ReplayFiles, "add"),
    (replay_file.ReplayFiles, "commit"),
    (asyncrl.DQN, "state_dict"),
]


class Noting(asyncrl.DQN):
    """In the learner's process, it notes the thread of each slow call before the last batch."""

    class Config(asyncrl.DQN.Config):
        notes: str = ""

    def __init__(self, *args):
        super().__init__(*args)
        replay_store._UNSAVED_BYTES = 1
        for owner, name in SLOW:
            setattr(owner, name, self.noted(name, getattr(owner, name)))

    def noted(self, name, function):
        def call(*args):
            if self.updates < 200:
                with Path(self.config.notes).open("a") as file:
                    print(name, threading.get_native_id() == os.getpid(), file=file)
            return function(*args)

        return call


def test_hashes_checkpoints_and_replay_files_are_made_on_other_threads(replay_train, tmp_path):
    replay_train(
        Noting,
        env=Counter,
        launcher="local",
        algo={"notes": str(tmp_path / "notes")},
        checkpoint={"seconds": 0},
        eval={"every": 16, "episodes": 1},
        stop={"steps": 320},
    )
    assert set((tmp_path / "notes").read_text().splitlines()) == {f"{x} False" for _, x in SLOW}


class OnASlowDisk(asyncrl.DQN):
    def __init__(self, *args):
        super().__init__(*args)
        replay_store._UNSAVED_BYTES, add = 1, replay_file.ReplayFiles.add
        replay_file.ReplayFiles.add = lambda *args: (time.sleep(0.03), add(*args))


class Measuring(asyncrl.Sampler):
    def sample(self, size):
        return asyncrl.Batch(super().sample(size), held=np.full(size, len(self.replay)))


class Checking(OnASlowDisk):
    def loss(self, model, batch):
        assert batch.held.min() >= model.env_steps
        return super().loss(model, batch)


def test_a_slow_disk_holds_up_the_run_so_that_counted_steps_are_in_replay(replay_train):
    settings = {"launcher": "local", "repeatable": False, "replay": {"sampler": Measuring}}
    run = replay_train(
        Checking, env=Counter, algo={"updates_per_step": 0.1}, stop={"steps": 400}, **settings
    )
    assert run.summary["updates"] == 36


class Interrupted(asyncrl.Callback):
    """It asks for a checkpoint, and the run is stopped while the state is copied for it."""

    def on_batch(self, metrics):
        self.save("mine")
        self.is_asking = True

    def state_dict(self):
        if vars(self).pop("is_asking", False):
            os.kill(psutil.Process().parent().ppid(), signal.SIGINT)
            time.sleep(1)

    def load_state_dict(self, state):
        pass


def test_a_stop_during_the_copy_loses_no_checkpoint_that_a_callback_asked_for(shell, tmp_path):
    words = f"train env=cartpole callbacks={__name__}.Interrupted run.dir=run"
    shell("asyncrl", *words.split(), code=130)
    assert (tmp_path / "run/checkpoints/mine.pt").exists()


def test_a_replay_file_that_cannot_be_written_ends_the_run(replay_train, monkeypatch):
    def add(*_):
        raise OSError("the disk broke")

    monkeypatch.setattr(replay_store, "_UNSAVED_BYTES", 1)
    monkeypatch.setattr(replay_file.ReplayFiles, "add", add)
    with pytest.raises(asyncrl.PartFailed, match="the disk broke"):
        replay_train("dqn", env=Counter)
