"""Times lists and leaderboards with 10,000 runs, and writes the table of docs/sharing.md."""

import os
import random
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import httpx
import msgspec

import asyncrl
from asyncrl import cpu
from asyncrl.registry.web.database import Database
from asyncrl.runs import index, record, tracking

RUNS = 10_000
PAGE = Path(__file__).parent.parent / "docs/sharing.md"
COMMAND = [sys.executable, "-m", "asyncrl"]


def fill() -> str:
    """Copies of one real run, all on one leaderboard, and half of them evaluations."""
    real = asyncrl.train("ppo", env="cartpole", stop={"steps": 2000}, quiet=True).dir
    first, database, records = tracking.hashed(real), Database(Path("registry")), []
    for path, artifact in first.artifacts.items():
        shutil.copy(real / path, database.path(artifact.sha256))
    for number in range(RUNS):
        own = msgspec.structs.replace(first, id=random.randbytes(8).hex())
        own.created += f"{number:05d}"
        own.outcome = msgspec.structs.replace(own.outcome, return_mean=random.uniform(0, 500))
        if number % 2:
            own.kind, own.inputs = "evaluation", [record.Input(records[-1].id, "evaluated")]
        records.append(own)
        (folder := Path("copies", own.id).absolute()).mkdir(parents=True)
        (folder / record.NAME).write_bytes(msgspec.json.format(msgspec.json.encode(own)))
        shutil.copy(real / "summary.json", folder)
        index.add(folder, own.id)
    database.add(records)
    return records[0].id


def seconds(call: Callable[[], object]) -> float:
    def once() -> float:
        began = time.perf_counter()
        call()
        return time.perf_counter() - began

    return statistics.median(once() for _ in range(5))


def measure() -> dict[str, float]:
    id, serve = fill(), [*COMMAND, "registry", "serve", "--port", "0"]
    with subprocess.Popen(serve, stdout=subprocess.PIPE, text=True) as server:
        try:
            web = httpx.Client(base_url=(url := server.stdout.readline().split()[-1]))
            pages = {"the home page": "/", "a run's page": f"/runs/{id}"}
            pages |= {"a search": "/?q=ppo+lr%3D2e-3", "the list of groups": "/?view=groups"}
            pages["a leaderboard of 5,000 rows, first page"] = "/leaderboard?env=CartPole-v1"
            pages["its last page"] = "/leaderboard?env=CartPole-v1&page=100"
            calls = {k: lambda x=x: web.get(x).raise_for_status() for k, x in pages.items()}
            for name, words in {" --from URL": ["--from", url], "": []}.items():
                listing = [*COMMAND, "runs", "list", *words]
                calls[f"`asyncrl runs list{name}`"] = lambda x=listing: subprocess.check_output(x)
            return {name: seconds(call) for name, call in calls.items()}
        finally:
            server.terminate()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ["ASYNCRL_HOME"] = folder
        rows = "".join(f"| {name} | {1000 * x:,.0f} |\n" for name, x in measure().items())
    table = f"| with {RUNS:,} runs, on {cpu.cores()} cores | ms |\n|---|---:|\n{rows}"
    print(table)
    marked = f"<!-- registry -->\n{table}\n<!-- end -->"
    PAGE.write_text(re.sub("(?s)<!-- registry -->.*?<!-- end -->", marked, PAGE.read_text()))
