"""Trains and scores what docs/scores.md lacks, a run on each core, and rewrites that page.

python scripts/bench/scores.py claims|published [--matching REGEX] [--again]
"""

import argparse
import functools
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import figures
from report import fill
from score_tasks import CLAIMS, DEMONSTRATORS, MIXED, PUBLISHED, Claim, Task
from shell import HERE, ROOT
from tables import table

from asyncrl import cpu

PAGE, STORED, RUNS = ROOT / "docs/scores.md", ROOT / "docs/scores.json", ROOT / ".bench/scores"
Scores = dict[str, dict[str, float]]
"""By task and by seed."""
_lock = threading.Lock()


def run(*words: object) -> str:
    places = {"ASYNCRL_HOME": RUNS / "home", "MINARI_DATASETS_PATH": RUNS / "datasets"}
    environment = os.environ | {key: str(x) for key, x in places.items()}
    command = [sys.executable, "-m", *map(str, words)]
    options = {"cwd": HERE, "env": environment, "stdout": subprocess.PIPE, "text": True}
    return subprocess.run(command, check=True, **options).stdout


def train(name: str, overrides: str) -> Path:
    shutil.rmtree(folder := RUNS / re.sub(r"[^\w.=]+", "-", name), ignore_errors=True)
    run("asyncrl", "train", *overrides.split(), "learners.threads=1", f"run.dir={folder}")
    return folder


@functools.cache
def record_dataset() -> None:
    if (RUNS / "datasets" / MIXED).exists():
        return
    shutil.rmtree(RUNS / "datasets", ignore_errors=True)
    for steps, episodes in DEMONSTRATORS.items():
        folder = train(f"demonstrator-{steps}", f"algo=sac env=pendulum stop.steps={steps}")
        run("asyncrl", "record", folder, f"after{steps}-v0", "--stochastic", "--episodes", episodes)
    run("minari.cli", "combine", *(f"after{x}-v0" for x in DEMONSTRATORS), "--dataset-id", MIXED)


def score(task: Task, seed: int) -> float:
    if MIXED in task.overrides:
        with _lock:
            record_dataset()
    folder = train(f"{task.key} {seed}", f"{task.key} seed={seed}")
    result = json.loads(run("asyncrl", "eval", folder, "--json", "--episodes", task.episodes))
    figures = result | {"success": result["metrics"].get("info/is_success")}
    return round(figures[task.figure], 3)


def shown(task: Task, scores: Scores) -> str:
    if not (values := list(scores.get(task.key, {}).values())):
        return "not run"
    mean, half = figures.interval(values)
    form = ".0%" if task.figure == "success" else ",.0f" if abs(mean) >= 50 else ".2f"
    interval = f" ± {half:{form}}" if len(values) > 1 else ""
    return f"{mean:{form}}{interval} ({len(values)})"


def holds(claim: Claim, scores: Scores) -> bool | None:
    """None until every seed has been run."""
    tasks = [task for task in (claim.task, claim.control) if task]
    if any(len(scores.get(task.key, {})) < task.seeds for task in tasks):
        return None
    own, *control = (statistics.fmean(scores[task.key].values()) for task in tasks)
    under = claim.most is None or control[0] < claim.most
    return under and all(own > x for x in [claim.least, *control] if x is not None)


def write(scores: Scores, page: Path) -> None:
    def row(claim: Claim) -> list[str]:
        task, control = claim.task, claim.control
        bar = f"{claim.least:.0%}" if task.figure == "success" else f"{claim.least}"
        against = f"`{control}`, {shown(control, scores)}" if control else bar
        verdict = {True: "yes", False: "**no**", None: ""}[holds(claim, scores)]
        return [f"`{task}`", f"{task.steps:,}", shown(task, scores), against, verdict]

    claims = table(["run", "steps", "score (seeds)", "to beat", "holds"], list(map(row, CLAIMS)))
    rows = [[f"`{x}`", f"{x.steps:,}", shown(x, scores), text] for x, text in PUBLISHED.items()]
    fill(page, claims=claims, published=table(["run", "steps", "score (seeds)", "published"], rows))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["claims", "published"])
    parser.add_argument("--matching", default="", metavar="REGEX", help="of a run's overrides")
    parser.add_argument("--again", action="store_true", help="also run those that have a score")
    arguments = parser.parse_args()
    claimed = [task for claim in CLAIMS for task in (claim.task, claim.control) if task]
    tasks = dict.fromkeys(claimed if arguments.table == "claims" else PUBLISHED)
    tasks = [task for task in tasks if re.search(arguments.matching, task.key)]

    def measure(task: Task, seed: int) -> None:
        if arguments.again or str(seed) not in json.loads(STORED.read_text()).get(task.key, {}):
            print(f"{task.key} seed={seed}: {(value := score(task, seed))}", flush=True)
            with _lock:
                scores = json.loads(STORED.read_text())
                scores.setdefault(task.key, {})[str(seed)] = value
                STORED.write_text(json.dumps(scores, indent=1, sort_keys=True) + "\n")
                write(scores, PAGE)

    with ThreadPoolExecutor(cpu.cores()) as pool:
        jobs = [(task, seed) for task in tasks for seed in range(task.seeds)]
        list(pool.map(lambda job: measure(*job), jobs))
    write(scores := json.loads(STORED.read_text()), PAGE)
    return any(claim.task in tasks and holds(claim, scores) is False for claim in CLAIMS)


if __name__ == "__main__":
    sys.exit(main())
