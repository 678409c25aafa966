"""Runs benchmarks and rewrites their results in docs/. Leave the machine otherwise idle.

python scripts/bench/run.py [WORKLOAD ...]
"""

import argparse
import json
import os
import platform
import re
from pathlib import Path
from typing import Any

import replay
import report
import rpc
from sides import ROOT
from workloads import WORKLOADS

RESULTS = ROOT / "docs" / "benchmarks.json"
PARTS = {"rpc": rpc.run, "rpc-moolib": rpc.run_moolib, "replay": replay.run}


def measure(name: str) -> dict[str, Any]:
    if name in PARTS:
        return PARTS[name]()
    workload = WORKLOADS[name]
    runs: dict[str, Any] = {side: [] for side in workload.sides}
    for seed in range(workload.repeats):  # The sides alternate, so that drift hits them alike.
        for side, run in workload.sides.items():
            runs[side].append({key: x and round(x, 2) for key, x in run(seed).items()})
            print(f"{name}, {side}, seed {seed}: {runs[side][-1]}", flush=True)
    return runs


def machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{model[1] if model else platform.machine()}, {len(os.sched_getaffinity(0))} cores"


def main() -> None:
    names = [*WORKLOADS, *PARTS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=" ".join(names))
    chosen = parser.parse_args().workloads or [name for name in names if name != "rpc-moolib"]
    if unknown := set(chosen) - set(names):
        parser.error(f"unknown workload {min(unknown)}; choose from {', '.join(names)}")
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    for name in chosen:
        results[name] = {"machine": machine(), "runs": measure(name)}
        RESULTS.write_text(json.dumps(results, indent=1) + "\n")
        report.write(results, ROOT / "docs")


if __name__ == "__main__":
    main()
