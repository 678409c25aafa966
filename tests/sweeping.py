"""What the tests of sweeps and searches share."""

import contextlib
import json
import os
import time
from pathlib import Path

import psutil

from tests.probes import Counter

ENV = "env=tests.sweeping.Paid"
SMALL = [ENV, "actors.loops=2", "algo.rollout=8", "algo.batch_size=32", "algo.epochs=1"]
SMALL += ["model.hidden=[4]", "stop.window=4", "run.log_seconds=0", "faults.restarts=0"]


class Paid(Counter):
    """Its return is `pay`. Files in the current folder make it slow, or make it fail."""

    def __init__(self, pay=1.0, name=None):
        super().__init__(length=4)
        self.pay, self.name = pay, name

    def step(self, action):
        if self.total == 0 and self.name is not None:
            Path(f"cores-{self.name}").write_text(json.dumps(sorted(os.sched_getaffinity(0))))
        if Path(f"break-{self.name}").exists():
            raise OSError("the simulator is down")
        if Path(f"exit-{self.name}").exists():
            os._exit(3)
        if Path(f"slow-{self.name}").exists() or (Path("slow-poor").exists() and self.pay < 0.5):
            time.sleep(0.01)
        obs, _, *rest = super().step(action)
        return obs, self.pay / 4, *rest


def summary(folder):
    path = Path(folder, "summary.json")
    return json.loads(path.read_text()) if path.exists() else {"env_steps": 0, "status": None}


def trials(root):
    return json.loads(Path(root, "sweep.json").read_text())["trials"]


def saved_steps(folder):
    return max((int(x.stem[5:]) for x in Path(folder).glob("checkpoints/step-*.pt")), default=0)


def kill(process, whole_tree):
    """With SIGKILL. Gives the processes that it had started."""
    children = process.children(recursive=True)
    for each in [process, *children * whole_tree]:
        with contextlib.suppress(psutil.NoSuchProcess):
            each.kill()
    process.wait()
    return children


def have_gone(processes):
    def is_alive(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
        return False

    return not any(map(is_alive, processes))
