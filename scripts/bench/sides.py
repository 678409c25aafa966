"""Runs one side of a workload once, from the shell, and gives its figures."""

import dataclasses
import json
import statistics
import sys
import tempfile
import threading
import time
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import figures
import shell
from job import WINDOW, Job
from shell import HERE, ROOT

PEERS = {
    "Stable-Baselines3": "sb3",
    "RLlib": "rllib",
    "Tianshou": "tianshou",
    "Sample Factory": "sample_factory",
    "TorchRL": "torchrl",
}
_LISTENERS = "RLlib", "Sample Factory"
_NO_REPORTING = {"RAY_USAGE_STATS_ENABLED": "0", "WANDB_MODE": "disabled", "HF_HUB_OFFLINE": "1"}

Figures = dict[str, Any]


def asyncrl(overrides: str, job: Job, seed: int, timeout: float) -> Figures:
    """Of the job, only its length applies. The rest is in the overrides."""
    with tempfile.TemporaryDirectory() as folder:
        run = Path(folder, "run")
        command = [sys.executable, "-m", "asyncrl", "train", *overrides.split(), f"seed={seed}"]
        command += [f"stop.steps={job.steps}", f"stop.window={WINDOW}", f"run.dir={run}"]
        command += [f"stop.seconds={job.seconds}"] if job.seconds else []
        metrics, over = run / "metrics.jsonl", threading.Event()
        with ThreadPoolExecutor() as threads:
            first_row = threads.submit(_time_of_first_write, metrics, over)
            try:
                finished = shell.run(command, Path(folder), timeout)
            finally:
                over.set()
        rows = [json.loads(line) for line in metrics.read_text().splitlines()]
        summary = json.loads((run / "summary.json").read_text())
    start = first_row.result() - rows[0]["seconds"]  # Its own clock starts with training.
    curve = [[row["env_steps"], start + row["seconds"], row["return_mean"]] for row in rows]
    lags = [row["policy_lag"] for row in rows if "policy_lag" in row]
    return _figures(curve, job, finished) | {
        "policy_lag": statistics.fmean(lags) if lags else None,
        "evaluation": summary["best_eval_return"],
    }


def peer(name: str, job: Job, seed: int, timeout: float) -> Figures:
    command = [*shell.ISOLATED * (name in _LISTENERS), install(name), f"peer_{PEERS[name]}.py"]
    with tempfile.TemporaryDirectory() as folder:
        job = dataclasses.replace(job, seed=seed, folder=folder)
        command.append(json.dumps(dataclasses.asdict(job)))
        private = {"HOME": folder, "TMPDIR": folder, **_NO_REPORTING}
        finished = shell.run(command, Path(folder), timeout, "curve.json", **private)
        return _figures(json.loads(Path(folder, "curve.json").read_text()), job, finished)


def script(command: list[str], timeout: float, isolated: bool = False) -> Figures:
    """One that measures something by itself, and prints an object on a line of its own."""
    with tempfile.TemporaryDirectory() as folder:
        shell.run([*shell.ISOLATED * isolated, sys.executable, *command], Path(folder), timeout)
        lines = Path(folder, "output.log").read_text().splitlines()
    return json.loads([line for line in lines if line.startswith("{")][-1])


def install(name: str) -> Path:
    """The Python of the peer's own environment, which is rebuilt when its pins change."""
    home, pins = ROOT / ".bench" / PEERS[name], HERE / "pins" / f"{PEERS[name]}.txt"
    stamp = home / "pins.txt"
    if not (stamp.exists() and stamp.read_text() == pins.read_text()):
        print(f"Installing {name}", flush=True)
        venv.create(home, clear=True, with_pip=True, symlinks=True)
        pip = [home / "bin/python", "-m", "pip", "install", "--quiet"]
        for packages in (["--constraint", pins, "torch"], ["--requirement", pins]):
            shell.run([*pip, *packages], home, 1800)
        stamp.write_text(pins.read_text())
    return home / "bin/python"


def _figures(curve: figures.Curve, job: Job, finished: shell.Finished) -> Figures:
    curve = [[steps, clock - finished.began, score] for steps, clock, score in curve]
    if sum(steps >= job.warm_up for steps, _, _ in curve) < 2:
        raise shell.Failed("made no update after its warm-up")
    return figures.of_curve(curve, job.warm_up) | {"megabytes": finished.megabytes}


def _time_of_first_write(file: Path, over: threading.Event) -> float:
    while not (file.exists() and file.stat().st_size) and not over.wait(0.01):
        pass
    return time.time()
