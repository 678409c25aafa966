"""Starts a session where its `launcher` says: in this process, on this machine or on SLURM."""

import contextlib
from typing import Any

from asyncrl.cluster.submission import submit
from asyncrl.launch.launcher import Launcher
from asyncrl.launch.program import open_launcher
from asyncrl.training.display import Display
from asyncrl.training.session import Session


def start(session: Session, display: Display, local: Launcher | None = None) -> Any:
    """The Run, or None after SLURM's dry run. `local` is a local launcher that is already open."""
    name = session.plan.config.launcher
    if name == "slurm":
        return next(iter(submit([session], display.say)), None)
    if name == "local" and local:
        return session.run(local, display)
    with contextlib.closing(open_launcher(name, ["asyncrl.training.wiring"])) as launcher:
        return session.run(launcher, display)
