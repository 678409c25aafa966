"""Runs one side of a workload once, from the shell, and gives its figures."""

import dataclasses
import functools
import json
import sys
import tempfile
import time
import venv
from pathlib import Path
from typing import Any

import figures
import shell
from job import EPISODES, Job
from shell import HERE, ROOT
from window import Window

from asyncrl.runs.metrics import MetricsFile

PEERS = {
    "Stable-Baselines3": "sb3",
    "SBX": "sbx",
    "sb3-contrib": "sb3_contrib",
    "RLlib": "rllib",
    "Tianshou": "tianshou",
    "Sample Factory": "sample_factory",
    "TorchRL": "torchrl",
    "TRL": "trl",
    "LeanRL": "leanrl",
    "OpenSpiel": "openspiel",
    "RLtools": "rltools",
    "Rejax": "rejax",
}
_COMPILING = 300
"""Seconds that asyncrl gets beyond a workload's time-out."""
_LISTENERS = "RLlib", "Sample Factory"
_NO_REPORTING = {"RAY_USAGE_STATS_ENABLED": "0", "WANDB_MODE": "disabled", "HF_HUB_OFFLINE": "1"}

Figures = dict[str, Any]


def asyncrl(overrides: str, job: Job, seed: int, timeout: float) -> Figures:
    """Of the job, only its length and warm-up apply. The rest is in the overrides."""
    with tempfile.TemporaryDirectory() as folder:
        run, window = Path(folder, "run"), Window(job.warm_up, job.seconds)
        command = [sys.executable, "-m", "asyncrl", "train", *overrides.split(), f"seed={seed}"]
        command += [f"stop.steps={job.steps}", f"stop.window={EPISODES}", f"run.dir={run}"]
        metrics, cache = MetricsFile(run), _compile_cache().name
        tokens = 0

        def follow() -> bool:
            nonlocal tokens
            # A row's own `seconds` leaves out start-up and compiling, so the clock is ours.
            for row in metrics.read_new():
                compiling = row.get("compile_seconds") or 0.0
                tokens += round(row.get("learner/tokens", 0))  # With a row for each batch.
                window.add(tokens or row["env_steps"], time.time(), row["return_mean"], compiling)
            return window.over

        # torch keeps its precompiled headers under TMPDIR, wherever the rest of its cache is.
        caches = {"TORCHINDUCTOR_CACHE_DIR": cache, "TMPDIR": cache}
        finished = shell.run(command, Path(folder), timeout + _COMPILING, until=follow, **caches)
        follow()
        summary = json.loads((run / "summary.json").read_text())
    return _figures(window, job, finished) | {"compiled": summary.get("compiled", False)}


def peer(name: str, job: Job, seed: int, timeout: float) -> Figures:
    command = [*shell.ISOLATED * (name in _LISTENERS), install(name), f"peer_{PEERS[name]}.py"]
    with tempfile.TemporaryDirectory() as folder:
        job = dataclasses.replace(job, seed=seed, folder=folder, model=_fetch(job.model))
        command.append(json.dumps(dataclasses.asdict(job)))
        private = {"HOME": folder, "TMPDIR": folder, **_NO_REPORTING}
        finished = shell.run(command, Path(folder), timeout, "curve.json", **private)
        window = Window(job.warm_up, job.seconds)
        for point in json.loads(Path(folder, "curve.json").read_text()):
            window.add(*point)
    return _figures(window, job, finished)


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
        if "torch==" in pins.read_text():
            shell.run([*pip, "--constraint", pins, "torch"], home, 1800)
        shell.run([*pip, "--requirement", pins], home, 1800)
        stamp.write_text(pins.read_text())
    return home / "bin/python"


def _fetch(model: str) -> str:
    """Its folder, because peers run offline."""
    import huggingface_hub  # Here, because an offline machine with a GPU may lack it.

    return model and huggingface_hub.snapshot_download(
        model, allow_patterns=["*.json", "*.txt", "*.safetensors"]
    )


@functools.cache
def _compile_cache() -> tempfile.TemporaryDirectory:
    """Empty when this process starts, so that its first run of each model compiles cold."""
    return tempfile.TemporaryDirectory()


def _figures(window: Window, job: Job, finished: shell.Finished) -> Figures:
    if not window.curve or (job.seconds and not window.over):
        raise shell.Failed("stopped before it had been timed in full")
    measured = figures.of_window(window, finished.began)
    if measured["steps_per_second"]:
        measured["steps_per_second"] *= job.simulations
    timed = finished.most_megabytes(since=window.start[1] if window.start else 0.0)
    return measured | {"megabytes": timed, "peak_megabytes": finished.most_megabytes()}
