"""Runs benchmarks and rewrites their results in docs/. Leave the machine otherwise idle.

python scripts/bench/run.py [WORKLOAD ...]
"""

import argparse
import json
import signal
import subprocess
import sys
import time

import rounds
from shell import HERE, ROOT, machine
from standings import Results
from workloads import ON_A_GPU, WORKLOADS

RESULTS = ROOT / "docs" / "benchmarks.json"


def publish(results: Results) -> int:
    lines = (f" {json.dumps(key)}: {json.dumps(x)}" for key, x in results.items())
    RESULTS.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    # Apart, so that a fault in the report does not cost the workloads that are left.
    return subprocess.run([sys.executable, HERE / "report.py", RESULTS.parent]).returncode


def has_cuda() -> bool:
    check = "import sys, torch; sys.exit(not torch.cuda.is_available())"
    return subprocess.run([sys.executable, "-c", check]).returncode == 0


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=" ".join(WORKLOADS))
    parser.add_argument("--seeds", type=int, metavar="N", help="run no side more than N times")
    arguments = parser.parse_args(argv)
    chosen = arguments.workloads or [x for x in WORKLOADS if x not in ON_A_GPU]
    if unknown := set(chosen) - set(WORKLOADS):
        parser.error(f"unknown workload {min(unknown)}; choose from {', '.join(WORKLOADS)}")
    if arguments.seeds is not None and arguments.seeds < 1:
        parser.error(f"--seeds is {arguments.seeds}, but must be at least 1")
    if (on_a_gpu := [x for x in chosen if x in ON_A_GPU]) and not has_cuda():
        sys.exit(
            f"{' and '.join(on_a_gpu)} cannot run: torch finds no CUDA device. Use a machine with "
            "an NVIDIA GPU and a CUDA build of torch. The stored results are unchanged."
        )
    results, status = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}, 0
    try:
        for name in chosen:
            began = time.monotonic()
            results[name] = {"machine": machine(), **rounds.measure(name, results, arguments.seeds)}
            status = publish(results)
            print(f"{name} took {(time.monotonic() - began) / 60:.1f} minutes.", flush=True)
    except KeyboardInterrupt:
        publish(results)  # It may have come while the page was being written.
        print("Interrupted. The workloads that had finished are saved.")
        return 130
    return status


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the side in hand is ended.
    sys.exit(main(sys.argv[1:]))
