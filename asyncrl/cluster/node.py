"""What each node of a SLURM job runs."""

import contextlib
import signal
import sys
import threading
from pathlib import Path

from asyncrl.cluster.join import serve_node
from asyncrl.config.trust import using
from asyncrl.launch import slurm
from asyncrl.launch.launcher import Interrupt
from asyncrl.launch.local import LocalLauncher
from asyncrl.launch.signals import STOP_SIGNALS, WARNING
from asyncrl.runs import Run, snapshot
from asyncrl.runs.folder import mark_failed
from asyncrl.training.display import Display
from asyncrl.training.session import Session
from asyncrl.training.wiring import job_of_node


def main(folder: Path, kind: str) -> None:
    """Run this node's parts. `kind` is `run`, or `actors` for a job that has only actors."""
    node, _ = slurm.own_node()
    follows = kind == "run" and node > 0
    run = Run(folder)
    snapshot.use_code(folder / "code")
    with (
        using(run, trust=True),  # Whoever submitted it has given that.
        contextlib.closing(LocalLauncher(["asyncrl.training.wiring"])) as launcher,
        # Its ranks are needed until the learner has saved, so it goes when the learner does.
        Interrupt(signals=() if follows else STOP_SIGNALS) as interrupt,
    ):
        warned = threading.Event()
        for number in {*STOP_SIGNALS} - {signal.SIGINT} if follows else ():
            signal.signal(number, lambda *_: warned.set())
        try:
            if kind == "actors":
                serve_node(
                    run,
                    launcher,
                    lambda attempt: job_of_node(attempt, attempt.plan.nodes + node),
                    in_another_job=True,
                )
            elif follows:
                serve_node(run, launcher, lambda attempt: job_of_node(attempt, node), warned.is_set)
            else:
                _train(run, launcher)
                return
        except KeyboardInterrupt as stop:
            print(f"Interrupted. {str(stop).partition(' To go on')[0]}", flush=True)
        if interrupt.requested:
            interrupt.requested = False
            if not node:
                _requeue(run, warned=WARNING in interrupt.heard)


def _requeue(run: Run, warned: bool) -> None:
    try:
        if slurm.requeue_if_ending(warned):
            print("The job has been requeued.", flush=True)
        elif slurm.is_running():
            sys.exit(1)  # Only its tasks were stopped, and its batch script starts them again.
    except slurm.NoAnswer as error:
        print(f"error: The job was not requeued. {error}\nTo go on: asyncrl resume {run.dir}")


def _train(run: Run, launcher: LocalLauncher) -> None:
    try:
        session = Session.resumed(run, [], "last", in_job=True)
    except Exception as error:
        mark_failed(run.dir, run.summary, error)
        raise
    session.run(launcher, Display())
