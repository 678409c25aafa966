"""One process per part on this machine, supervised until the last has gone."""

import contextlib
import os
import shutil
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from asyncrl.launch.child import PartSpec
from asyncrl.launch.forkserver import Forkserver
from asyncrl.launch.launcher import Interrupt, Job
from asyncrl.launch.network import Network
from asyncrl.launch.supervisor import Supervisor, pickled

_LONGEST_TEMP_DIR = 60
"""Leaves room for our folder and file names in a socket's path."""


class LocalLauncher:
    """Starts importing `preload` at once, beside whatever its owner does before `run`."""

    def __init__(self, preload: Sequence[str] = ()) -> None:
        fits = len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_TEMP_DIR
        self._folder = tempfile.mkdtemp(prefix="asyncrl-", dir=None if fits else "/tmp")
        if "torch" in sys.modules:
            preload = ["torch", *preload]
        self._preload = preload
        self._forkserver = Forkserver(preload, self._folder)

    def run(self, job: Job) -> dict[str, object]:
        pickles = {part.name: pickled(part) for part in job.parts}
        if job.spins != self._forkserver.spins:
            self._forkserver.close()
            self._forkserver = Forkserver(self._preload, self._folder, job.spins)
        with (
            Interrupt() as interrupt,
            tempfile.TemporaryDirectory(prefix="", dir=self._folder) as sockets,
            contextlib.closing(Supervisor(self._forkserver, job)) as supervisor,
            supervisor.responder.serving(job.watch, pickles),
        ):
            network = job.network or Network(Path(sockets), transport=job.transport)
            network = replace(network, sockets=Path(sockets), neighbours=frozenset(pickles))
            surroundings = network, job.timeout, list(sys.path), Path.cwd(), dict(os.environ)
            for name, part in pickles.items():
                supervisor.start(PartSpec(name, part, *surroundings))
            return supervisor.run(interrupt)

    def close(self) -> None:
        self._forkserver.close()
        shutil.rmtree(self._folder, ignore_errors=True)
