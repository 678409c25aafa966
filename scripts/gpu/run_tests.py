"""Runs the tests that need a GPU side by side, until they end or a deadline does.

Each result goes to tests.jsonl as it comes. Other arguments are pytest's.
"""

import argparse
import contextlib
import json
import os
import sys
import threading
from collections import Counter
from pathlib import Path

import psutil
import pytest

from asyncrl import cpu

ROOT = Path(__file__).parents[2]
_MOST_WORKERS = 12
"""Each holds a CUDA context, and starts compilers and runs of its own."""


class Journal:
    """A plugin of pytest. The file's first line names the tests, and each other has a result."""

    def __init__(self, file: Path) -> None:
        self._file, self._lock = file, threading.Lock()
        self._tests: list[str] = []
        self._outcomes: dict[str, str] = {}
        file.write_text("")

    def pytest_xdist_node_collection_finished(self, ids: list[str]) -> None:
        if not self._tests:
            self._tests = list(ids)
            self._write({"collected": self._tests})

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self._record(report, seconds=round(report.duration, 1))

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self._record(report)

    def close(self) -> str:
        """Records the tests that have no result, and gives a summary that names them."""
        for test in self._tests:
            if test not in self._outcomes:
                self._outcomes[test] = "not run"
                self._write({"test": test, "outcome": "not run"})
        outcomes = dict(self._outcomes)
        lines = [f"{x.upper()} {test}" for test, x in outcomes.items() if x != "passed"]
        counts = ", ".join(f"{n} {x}" for x, n in Counter(outcomes.values()).items())
        return "\n".join([*lines, f"{counts or 'No test ran'}. The results are in {self._file}."])

    def _record(self, report: pytest.TestReport | pytest.CollectReport, **more: float) -> None:
        self._outcomes[report.nodeid] = report.outcome
        details = {} if report.passed else {"details": report.longreprtext + report.capstderr}
        self._write({"test": report.nodeid, "outcome": report.outcome, **more, **details})

    def _write(self, row: dict) -> None:
        with self._lock, self._file.open("a") as file:
            file.write(json.dumps(row) + "\n")


def marked_files() -> list[str]:
    """The other files import packages that the machine may lack."""
    files = sorted(ROOT.glob("tests/**/test_*.py"))
    return [str(file) for file in files if "mark.gpu" in file.read_text()]


def cut_off(journal: Journal, seconds: float) -> None:
    """Ends every process at once, because a test that hangs in CUDA cannot be interrupted."""
    family = psutil.Process().children(recursive=True)
    print(f"\nThe limit of {seconds:g} s has passed.\n{journal.close()}", flush=True)
    for process in family:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    os._exit(1)


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--results", type=Path, required=True, metavar="FOLDER")
    parser.add_argument("--seconds", type=float, required=True, help="the deadline")
    given, others = parser.parse_known_args(argv)
    given.results.mkdir(parents=True, exist_ok=True)
    journal = Journal(given.results.resolve() / "tests.jsonl")
    deadline = threading.Timer(given.seconds, cut_off, (journal, given.seconds))
    deadline.daemon = True
    deadline.start()
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # The machine may have any others.
    options = ["-p", "xdist", "-p", "timeout", "-p", "no:cacheprovider", "-m", "gpu", "--tb=short"]
    options += [f"--numprocesses={min(cpu.cores(), _MOST_WORKERS)}", "--dist=worksteal", "-rN"]
    options += ["--continue-on-collection-errors"]
    named = any(x.partition("::")[0].endswith(".py") for x in others)
    status = pytest.main([*options, *others, *([] if named else marked_files())], [journal])
    deadline.cancel()
    print(journal.close())
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
