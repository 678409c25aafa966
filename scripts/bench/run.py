"""Runs benchmarks and rewrites their results in docs/. Leave the machine otherwise idle.

python scripts/bench/run.py [WORKLOAD ...]
"""

import argparse
import json
import signal
import subprocess
import sys
import time
from pathlib import Path

import rounds
import tables
from shell import HERE, ROOT, machine
from sides import PEERS
from standings import Results
from workloads import FULL_SECONDS, ON_A_GPU, SECONDS, WORKLOADS

RESULTS = ROOT / "docs" / "benchmarks.json"
REHEARSING = SECONDS < FULL_SECONDS


def publish(results: Results) -> int:
    if REHEARSING:
        return 0
    lines = (f" {json.dumps(key)}: {json.dumps(x)}" for key, x in results.items())
    RESULTS.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    # Apart, so that a fault in the report does not cost the workloads that are left.
    return subprocess.run([sys.executable, HERE / "report.py", RESULTS.parent]).returncode


def measured_on_a_gpu(file: Path) -> Results:
    if not file.is_file():
        sys.exit(f"There is no file {file}. Give the bench.json that `make bench-gpu` wrote.")
    results = json.loads(file.read_text())
    if any(result.get("rehearsal") for result in results.values()):
        sys.exit(f"{file} is of a rehearsal, so its figures cannot be published.")
    return results


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=" ".join(WORKLOADS))
    parser.add_argument("--seeds", type=int, metavar="N", help="run no side more than N times")
    parser.add_argument("--without", nargs="+", default=[], choices=PEERS, help="peers to skip")
    parser.add_argument(
        "--only", nargs="+", default=[""], metavar="SIDE", help="run the sides that start so"
    )
    parser.add_argument("--add", type=Path, metavar="FILE", help="publish a GPU's bench.json")
    arguments = parser.parse_args(argv)
    chosen = arguments.workloads or [x for x in WORKLOADS if x not in ON_A_GPU]
    if unknown := set(chosen) - set(WORKLOADS):
        parser.error(f"unknown workload {min(unknown)}; choose from {', '.join(WORKLOADS)}")
    if arguments.seeds is not None and arguments.seeds < 1:
        parser.error(f"--seeds is {arguments.seeds}, but must be at least 1")
    if on_a_gpu := [x for x in chosen if x in ON_A_GPU]:
        parser.error(f"run {on_a_gpu[0]} by `make bench-gpu`, and give its bench.json to --add")
    sides = [side for name in chosen for side in WORKLOADS[name].sides]
    for start in arguments.only:
        if not any(side.startswith(start) for side in (*sides, *PEERS)):
            parser.error(f"no side starts with {start}; choose from {'; '.join(sides)}")
    if arguments.add and REHEARSING:
        parser.error("BENCH_SECONDS makes this a rehearsal, which publishes nothing, so unset it")
    if arguments.add and (arguments.workloads or arguments.seeds):
        parser.error("--add runs nothing, so it takes no other arguments")
    results, status = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}, 0
    if arguments.add:
        return publish(results | measured_on_a_gpu(arguments.add))
    try:
        for name in chosen:
            began = time.monotonic()
            choice = tuple(arguments.without), tuple(arguments.only)
            result = rounds.measure(name, results, arguments.seeds, *choice)
            results[name] = {"machine": machine(), **result}
            status = publish(results)
            if REHEARSING:
                latest = {name: results[name]}
                print(tables.speeds(latest), tables.costs(latest), sep="\n\n")
            print(f"{name} took {(time.monotonic() - began) / 60:.1f} minutes.", flush=True)
    except KeyboardInterrupt:
        publish(results)  # It may have come while the page was being written.
        print("Interrupted. The workloads that had finished are saved.")
        return 130
    return status


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the side in hand is ended.
    sys.exit(main(sys.argv[1:]))
