import atexit
import gc
import itertools
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import hypothesis
import psutil
import pytest
import torch

import asyncrl
from asyncrl.config.overrides import merge
from tests.language import make_model
from tests.probes import Recorder, algorithm_named

ROOT = Path(__file__).parent.parent

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    phases=[hypothesis.Phase.generate],  # Shrinking a failed training run takes minutes.
)
hypothesis.settings.load_profile("seeded")

torch.set_num_threads(1)
# A dry run calls sinfo. With no settings, SLURM's commands reach no cluster but the tests' own.
if "slurm-" not in os.environ.get("SLURM_CONF", ""):
    os.environ["SLURM_CONF"] = os.devnull
# A background job ignores Ctrl-C, and the commands that the tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_finish():
    gc.freeze()  # Or every full collection would walk all that the tests have imported.


def pytest_sessionfinish(session):
    """A process that has used moolib ends as a part does, without finalising Python.

    moolib closes the peers that are left while Python is being finalised, which can crash.
    """

    def leave():
        sys.stdout.flush()
        os._exit(session.exitstatus)

    if "moolib" in sys.modules:
        atexit.register(leave)


@pytest.fixture(autouse=True, scope="session")
def home_of_shared_fixtures(tmp_path_factory):
    os.environ["ASYNCRL_HOME"] = str(tmp_path_factory.mktemp("home"))


_SMALL = {
    "launcher": "inline",
    "algo": {"rollout": 8, "batch_size": 32, "epochs": 1},
    "actors": {"loops": 4},
    "stop": {"steps": 128},
    "run": {"log_seconds": 0},
    "faults": {"restarts": 0},
}


_SMALL_REPLAY = _SMALL | {
    "algo": {
        "rollout": 4,
        "train_every": 16,
        "batch_size": 32,
        "learning_starts": 32,
        "updates_per_step": 1,
    },
    "model": {"hidden": [16]},
}


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    """Each test tracks its runs apart from the user's, and from those of other tests."""
    monkeypatch.setenv("ASYNCRL_HOME", str(folder := tmp_path_factory.mktemp("home")))
    return folder


@pytest.fixture
def replay_train(tmp_path):
    """As `train`, for an off-policy algorithm."""
    numbers = itertools.count()

    def run(algo, /, **settings):
        small = merge(_SMALL_REPLAY, {"run": {"dir": tmp_path / f"replay-run-{next(numbers)}"}})
        cls = algorithm_named(algo) if isinstance(algo, str) else algo
        if issubclass(cls, asyncrl.REDQ):
            small = merge(small, {"algo": {"critics": 4, "policy_delay": 1}})
        return asyncrl.train(algo, quiet=True, **merge(small, settings))

    return run


@pytest.fixture
def train(tmp_path):
    """`asyncrl.train`, small and inline unless told otherwise."""
    numbers = itertools.count()

    def run(algo="ppo", /, **settings):
        folder = {"run": {"dir": tmp_path / f"run-{next(numbers)}"}}
        return asyncrl.train(algo, quiet=True, **merge(merge(_SMALL, folder), settings))

    return run


@pytest.fixture
def record(train):
    """Train, and give the run with the batches that its learner got."""

    def run(algo=Recorder, /, **settings):
        Recorder.batches.clear()
        return train(algo, **settings), list(Recorder.batches)

    return run


@pytest.fixture
def isolated():
    """moolib would listen on any other interface."""
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "Use make test-moolib."


class Shell:
    """Runs commands as a user would: outside the checkout, with a temporary folder of their own."""

    def __init__(self, folder, temp):
        self.folder, self.temp, self.started = folder, temp, []
        path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
        inherited = os.environ.get("PYTHONPATH")  # `make test-gpu` may have put its wheels there.
        imports = os.pathsep.join(filter(None, [str(ROOT), str(ROOT / "examples"), inherited]))
        self.env = os.environ | {"PATH": path, "PYTHONPATH": imports, "TMPDIR": str(temp)}

    def start(self, *words):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        process = psutil.Popen(
            list(map(str, words)), cwd=self.folder, env=self.env, start_new_session=True, **pipes
        )
        self.started.append(process)
        return process

    def __call__(self, *words, code=0, stdin=None):
        result = subprocess.run(
            list(map(str, words)),
            cwd=self.folder,
            env=self.env,
            input=stdin,
            capture_output=True,
            text=True,
        )
        assert result.returncode == code, result.stdout + result.stderr
        return result

    def wait_until(self, condition, seconds=60):
        """For what another process does and cannot announce."""
        deadline = time.monotonic() + seconds
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.02)


@pytest.fixture
def shell(tmp_path):
    with tempfile.TemporaryDirectory() as temp:
        shell = Shell(tmp_path, Path(temp))
        yield shell
        for process in shell.started:
            if process.poll() is None:
                process.kill()
            process.communicate()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a language model."""
    return make_model(tmp_path_factory.mktemp("tiny"))
