"""Runs benchmarks and rewrites their results in docs/. Leave the machine otherwise idle.

python scripts/bench/run.py [WORKLOAD ...]
"""

import argparse
import json
import signal
import subprocess
import sys
import time
from typing import Any

from shell import HERE, ROOT, Failed, machine
from standings import Standings
from workloads import BY_NAME_ONLY, WORKLOADS, Side

RESULTS = ROOT / "docs" / "benchmarks.json"
FAILURES = 2
"""After this many, a side's other seeds are left out."""


def measure(name: str, results: dict[str, Any]) -> dict[str, Any]:
    if name == "gpu-pong" and not has_cuda():
        return {"runs": {}, "skipped": "torch finds no CUDA device"}
    workload, rival = WORKLOADS[name], rival_of(name, results)
    sides = workload.sides | rival
    runs: dict[str, list[Any]] = {side: [] for side in sides}
    for seed in range(workload.seeds):  # The sides alternate, so that drift hits them alike.
        for side in in_turn(list(sides)):
            if sum("failed" in x for x in runs[side]) < FAILURES:
                runs[side].append(attempt(sides[side], seed, workload.timeout))
                shown = {key: x for key, x in runs[side][-1].items() if key != "curve"}
                print(f"{name}, {side}, seed {seed}: {shown}", flush=True)
    return {"runs": runs} | ({"rivals": list(rival)} if workload.rival_from else {})


def in_turn(sides: list[str]) -> list[str]:
    """The side that is held to the targets runs just before the peers, with least time to drift."""
    judged, *others = sides
    variants = [side for side in others if side.startswith("asyncrl")]
    return [*variants, judged, *(side for side in others if side not in variants)]


def rival_of(name: str, results: dict[str, Any]) -> dict[str, Side]:
    if not (source := WORKLOADS[name].rival_from):
        return {}
    sides = WORKLOADS[source].sides
    best = source in results and Standings(source, results[source]).fastest()
    if best not in sides:
        print(f"Run {source} first, for a peer to compare with.")
        return {}
    return {best: sides[best]}


def attempt(run: Side, seed: int, timeout: float) -> dict[str, Any]:
    try:
        return json.loads(json.dumps(run(seed, timeout)), parse_float=lambda x: round(float(x), 2))
    except Failed as error:
        return {"failed": str(error)}


def has_cuda() -> bool:
    check = "import sys, torch; sys.exit(not torch.cuda.is_available())"
    return subprocess.run([sys.executable, "-c", check]).returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=" ".join(WORKLOADS))
    chosen = parser.parse_args().workloads or [x for x in WORKLOADS if x not in BY_NAME_ONLY]
    if unknown := set(chosen) - set(WORKLOADS):
        parser.error(f"unknown workload {min(unknown)}; choose from {', '.join(WORKLOADS)}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the side in hand is ended.
    results, status = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}, 0
    for name in chosen:
        began = time.monotonic()
        results[name] = {"machine": machine(), **measure(name, results)}
        lines = (f" {json.dumps(key)}: {json.dumps(x)}" for key, x in results.items())
        RESULTS.write_text("{\n" + ",\n".join(lines) + "\n}\n")
        # Apart, so that a fault in the report does not cost the workloads that are left.
        status = subprocess.run([sys.executable, HERE / "report.py", RESULTS.parent]).returncode
        print(f"{name} took {(time.monotonic() - began) / 60:.1f} minutes.", flush=True)
    return status


if __name__ == "__main__":
    sys.exit(main())
