"""Copies a run to MLflow or Weights & Biases while it trains. Training calls `in_process` to start
a process that runs mlflow.py or wandb.py, and that process calls `follow`."""

import contextlib
import select
import shlex
import subprocess
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from asyncrl.runs.metrics import Row
from asyncrl.runs.run import Run
from asyncrl.runs.secrets import scrub

_SECONDS_PER_SYNC = 5
_LONGEST_PAUSE = 300
_SECONDS_TO_FINISH = 30


def rows_of(run: Run) -> list[Row]:
    """The rows to send. An evaluation or a recording has one, with the figures of its summary."""
    head = run.head
    if head.kind in ("evaluation", "recording") and head.outcome.return_mean is not None:
        figures = {k: x for k, x in run.summary.items() if x is not None and k != "format"}
        return [{"env_steps": 0} | figures]
    return run.metrics


def numbers(row: Row) -> Row:
    return {key: x for key, x in row.items() if isinstance(x, int | float)}


@contextlib.contextmanager
def in_process(
    module: str, folder: Path, target: str | None, *, option: str, name: str
) -> Iterator[None]:
    """Run `module` in its own process during the block, so that no server can slow training.

    `target` is the server or project; with none, nothing runs. `option` is the flag by which
    `asyncrl runs mirror` takes the target, and `name` is what a warning calls it.
    """
    if not target:
        yield
        return
    command = [sys.executable, "-P", "-m", module, str(folder), target]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True)
    try:
        yield
    finally:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.communicate(timeout=_SECONDS_TO_FINISH)
        process.kill()
        if process.wait():
            again = shlex.join(["asyncrl", "runs", "mirror", str(folder), option, target])
            print(f"warning: {name} lacks some of this run. To send it: {again}", file=sys.stderr)


def follow(sync: Callable[[bool], None], name: str) -> bool:
    """Call `sync(ended)` every few seconds until stdin closes. Return whether the last worked."""
    ended, working, pause = False, True, _SECONDS_PER_SYNC
    while True:
        try:
            sync(ended)
            working = True
        except Exception as error:
            if working:
                cause = scrub(str(error) or repr(error))[:200]
                print(
                    f"warning: {name} is not taking the run, which goes on: {cause}",
                    file=sys.stderr,
                )
            working = False
        if ended:
            return working
        # Each failed start of W&B leaves a folder of logs.
        pause = _SECONDS_PER_SYNC if working else min(2 * pause, _LONGEST_PAUSE)
        ended = bool(select.select([sys.stdin], [], [], pause)[0])
