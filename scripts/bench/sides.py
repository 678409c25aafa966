"""Runs one side of a workload once, from the shell, and gives its figures."""

import json
import subprocess
import sys
import tempfile
import time
import venv
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
PEER_PACKAGES = [
    "stable-baselines3==2.9.*",
    "ale-py",
    "envpool",
    "gymnasium[mujoco]",
    "opencv-python-headless",
]

Figures = dict[str, float]


def asyncrl(overrides: str, seed: int) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "asyncrl", "train", *overrides.split()]
        _, seconds = _timed([*command, f"seed={seed}", f"run.dir={folder}"])
        summary = json.loads(Path(folder, "summary.json").read_text())
    return {key: summary[key] for key in ("steps_per_second", "return_mean")} | {"wall": seconds}


def sb3(workload: str, steps: int, threads: int, seed: int) -> Figures:
    options = f"{workload} --steps {steps} --threads {threads} --seed {seed}"
    output, seconds = _timed([str(_peer_python()), "peer_sb3.py", *options.split()])
    return json.loads(output.splitlines()[-1]) | {"wall": seconds}


def sb3_sac(steps: int, learning_starts: int, threads: int, seed: int) -> Figures:
    options = f"--steps {steps} --learning-starts {learning_starts} --threads {threads}"
    command = [str(_peer_python()), "peer_sb3_sac.py", *options.split(), "--seed", str(seed)]
    output, seconds = _timed(command)
    return json.loads(output.splitlines()[-1]) | {"wall": seconds}


def _timed(command: list[str]) -> tuple[str, float]:
    began = time.perf_counter()
    output = subprocess.run(command, cwd=HERE, check=True, stdout=subprocess.PIPE, text=True).stdout
    return output, time.perf_counter() - began


def _peer_python() -> Path:
    """An environment of the peer's own, with the same torch and envs as ours."""
    home = ROOT / ".bench" / "sb3"
    stamp = home / "installed.txt"
    if not (stamp.exists() and stamp.read_text().split() == PEER_PACKAGES):
        venv.create(home, with_pip=True, symlinks=True)
        pip = [home / "bin/pip", "install", "--quiet", "--constraint", ROOT / "constraints.txt"]
        subprocess.run([*pip, "torch"], check=True)
        subprocess.run([*pip, *PEER_PACKAGES], check=True)
        stamp.write_text(" ".join(PEER_PACKAGES))
    return home / "bin/python"
