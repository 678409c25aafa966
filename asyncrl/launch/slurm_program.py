"""A Program as a SLURM job. The caller hosts the nodes' meeting, and each node runs some parts."""

import contextlib
import functools
import math
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import cloudpickle

from asyncrl.errors import ConfigError, PartFailed
from asyncrl.launch import slurm
from asyncrl.launch.launcher import FAILURE_GRACE, STOP_GRACE, Failure, Interrupt, Job
from asyncrl.launch.local import LocalLauncher
from asyncrl.launch.network import Network
from asyncrl.launch.output import Output
from asyncrl.launch.rendezvous import LOOK_SECONDS, Meeting
from asyncrl.launch.signals import WARNING
from asyncrl.launch.slurm_config import SlurmConfig
from asyncrl.launch.supervisor import pickled

SILENCE_SECONDS = 300.0
"""The nodes give up on a caller, or on a link between them, that has been silent for so long."""


def place(names: list[str], pins: dict[str, int], nodes: int) -> list[list[str]]:
    """The parts of each node. A part that is not pinned goes to the node that has the fewest."""
    placed: list[list[str]] = [[] for _ in range(nodes)]
    for name, node in pins.items():
        if node >= nodes:
            raise ConfigError(f"{name} is pinned to node {node}. Set slurm.nodes={node + 1}.")
        placed[node].append(name)
    for name in names:
        if name not in pins:
            min(placed, key=len).append(name)
    if [] in placed:
        raise ConfigError(f"Node {placed.index([])} would have no part to run. Lower slurm.nodes.")
    return placed


def run_on_slurm(
    job: Job, config: SlurmConfig, pins: dict[str, int], folder: Path, interface: str | None
) -> dict[str, object]:
    """The result of each lead, once the job has left the queue. A dry run gives none."""
    pickles = {part.name: pickled(part) for part in job.parts}
    placed = place(list(pickles), pins, config.nodes)
    cpus = config.cpus or max(map(len, placed))
    parameters = config.parameters("asyncrl-program", cpus, requeue=False)
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise ConfigError(f"Cannot write in {folder}. Pass a folder that the nodes see as folder=.")
    script = slurm.batch_script(folder, parameters, 1)
    if config.dry_run:
        print(script)
        return {}
    slurm.check([script])
    files = tempfile.TemporaryDirectory(prefix=".asyncrl-", dir=folder, ignore_cleanup_errors=True)
    with Interrupt(), files as private:
        meeting = Meeting(Path(private, "meeting"))
        meeting.folder.mkdir()
        meeting.host([[pickles[name] for name in names] for names in placed], job)
        network = Network(meeting.folder, True, interface, SILENCE_SECONDS, job.transport)
        node = functools.partial(_run_node, network, job.leads)
        (number,) = slurm.submit(Path(private), parameters, [node])
        return _Submitted(number, meeting, config.nodes).results(job.on_tick)


class _Submitted:
    """The caller's view of its job."""

    def __init__(self, number: str, meeting: Meeting, nodes: int) -> None:
        self._number, self._meeting, self._nodes = number, meeting, range(nodes)
        self._outputs: dict[int, Output] = {}
        self._left = False

    def results(self, beat: Callable[[], None]) -> dict[str, object]:
        meeting = self._meeting

        def has_results() -> bool:
            return all(meeting.has(f"results-{node}") for node in self._nodes)

        def is_over() -> bool:
            beat()
            return has_results() or meeting.has("over") or Interrupt.pending()

        try:
            print(f"Submitted the program as job {self._number}.", file=sys.stderr)
            self._wait(is_over=is_over)
        finally:
            self._stop()
        if failure := meeting.read("failure"):
            raise failure
        if Interrupt.pending():
            raise KeyboardInterrupt
        if not has_results():
            raise PartFailed(self._explain_end())
        posted = [meeting.read(f"results-{node}") for node in self._nodes]
        return {name: result for results in posted for name, result in results.items()}

    def _stop(self) -> None:
        """Nodes that have started get time to stop their parts in order. Then SLURM ends them."""
        self._meeting.end()
        grace = 4 * FAILURE_GRACE + (0 if self._meeting.has("failure") else STOP_GRACE)
        try:
            self._wait(grace if self._outputs else 0)
        finally:
            if not self._left:
                slurm.cancel(self._number)
        self._wait(STOP_GRACE)
        for node, output in self._outputs.items():
            (self._meeting.folder / f"output-{node}").open().close()  # NFS then sees its full size.
            output.close()

    def _wait(self, seconds: float = math.inf, is_over: Callable[[], bool] = lambda: False) -> None:
        """Relay what the parts print, for at most so long and while the job is in the queue."""
        began = asked = time.monotonic()
        seconds_per_squeue = 10 if seconds == math.inf else 1
        while not (self._left or is_over()) and time.monotonic() < began + seconds:
            if time.monotonic() > asked + seconds_per_squeue:
                self._left, asked = slurm.has_left(self._number), time.monotonic()
            time.sleep(LOOK_SECONDS)
            for node in self._nodes:
                if node not in self._outputs and self._meeting.has(name := f"output-{node}"):
                    self._outputs[node] = Output(os.open(self._meeting.folder / name, os.O_RDONLY))
            for output in self._outputs.values():
                output.relay()

    def _explain_end(self) -> str:
        private = self._meeting.folder.parent
        logs = [x.read_text(errors="replace") for x in sorted(private.glob("*_log.out"))]
        if not logs:
            return (
                f"Job {self._number} left no log, so it was cancelled or its nodes cannot see "
                f"{private.parent}. Pass a folder that they share as folder=."
            )
        return (
            f"Job {self._number} ended before the program did: it was preempted or cancelled, "
            "reached slurm.minutes, or lost a node. The end of each node's log:\n"
        ) + "\n".join(line for log in logs for line in log.splitlines()[-10:])


def _run_node(network: Network, leads: set[str]) -> None:
    """Run this node's parts, and share their outcome with the caller and the other nodes."""
    meeting, (node, nodes) = Meeting(network.folder), slurm.own_node()
    job = Job(list(map(cloudpickle.loads, meeting.work()[node])), leads)
    job.transport, job.network = network.transport, network if nodes > 1 else None
    own_leads = leads & {part.name for part in job.parts}

    def share() -> None:
        outcome = job.outcome
        if outcome.failure:
            meeting.report(outcome.failure)
        elif failure := meeting.read("failure"):
            outcome.add_failure(Failure.RAISED, failure)
        elif Interrupt.pending() or job.is_over():
            meeting.end()  # What a lead returns after it was cancelled is no result.
        elif own_leads <= outcome.results.keys() and not meeting.has(f"results-{node}"):
            meeting.post(f"results-{node}", {name: outcome.results[name] for name in own_leads})

    meeting.attend(job, network.timeout)
    job.on_tick = share
    job.on_end = lambda: meeting.post(f"stopped-{node}")
    job.may_stop = lambda: all(meeting.has(f"stopped-{other}") for other in range(nodes))
    with (
        contextlib.suppress(PartFailed, KeyboardInterrupt),  # `share` has told the caller.
        Interrupt() as interrupt,
        (meeting.folder / f"output-{node}").open("w", encoding="utf-8") as output,
        contextlib.redirect_stdout(output),
        contextlib.redirect_stderr(output),
        contextlib.closing(LocalLauncher()) as launcher,
    ):
        launcher.run(job)
    meeting.end()
    if WARNING in interrupt.heard:
        print("SLURM warned that the time limit is near. Raise slurm.minutes.")
