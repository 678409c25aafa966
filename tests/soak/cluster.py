"""A run on several hosts, with this process in the place of SLURM. It needs root."""

import contextlib
import os
import signal
import sys
import time
from pathlib import Path

import psutil

import asyncrl
from asyncrl.cluster.submission import _prepare
from asyncrl.config.compose import Composer
from asyncrl.config.overrides import parse
from asyncrl.training.session import Session
from scripts.bench.hosts import INTERFACE, make_hosts

_NODE = "import pathlib, asyncrl.cluster.node as n; n.main(pathlib.Path('run').absolute(), 'run')"
_WITH_OWN_SHM = "sh", "-c", 'mount --bind shm /dev/shm && exec "$@"', "sh"
"""Other programs on this machine may use its /dev/shm."""
_SECONDS_TO_CLEAR = 1.5
"""SLURM ends what a dead task has left. Until then the learner tries to save."""


def send(process, number):
    """Whether the process was alive to get the signal."""
    with contextlib.suppress(psutil.NoSuchProcess):
        if process.status() != psutil.STATUS_ZOMBIE:
            process.send_signal(number)
            return True
    return False


class Cluster:
    """Each node has a task, as under srun. A host after the last node runs `asyncrl join`."""

    def __init__(self, shell, hosts, words):
        self.hosts, self.folder, self._environment = hosts, shell.folder, shell.env
        words = [*words, "launcher=slurm", f"network.interface={INTERFACE}"]
        (overrides,) = parse([*words, f"run.dir={shell.folder / 'run'}"])
        session = Session.new(Composer().compose(overrides))
        self.run: asyncrl.Run = _prepare(session, [[shell.temp]])
        self.nodes, self.layout = session.plan.nodes, session.plan.layout()
        self.tasks: dict[int, psutil.Popen] = {}
        self.is_down = True
        """Whether the nodes' tasks have been ended, and have yet to start again."""
        (self.folder / "shm").mkdir()

    def processes(self, *hosts):
        """The live processes of those hosts, or of all."""
        spaces = {Path("/run/netns", x.namespace).stat().st_ino for x in hosts or self.hosts}
        found = []
        for pid in psutil.pids():
            with contextlib.suppress(OSError, psutil.NoSuchProcess):
                if Path(f"/proc/{pid}/ns/net").stat().st_ino in spaces:
                    found.append(psutil.Process(pid))
        return found

    def parts(self):
        """The live process of each part, which has the part's name."""
        found = {}
        for process in self.processes():
            with contextlib.suppress(ProcessLookupError, psutil.NoSuchProcess):
                if os.getsid(process.pid) != process.pid == os.getpgid(process.pid):
                    found[process.name()] = process
        return found

    def shared_files(self):
        """The size of each file of shared memory that the run's processes hold."""
        sizes = {}
        for process in self.processes():
            with contextlib.suppress(FileNotFoundError, ProcessLookupError, PermissionError):
                for path in Path(f"/proc/{process.pid}/fd").iterdir():
                    with contextlib.suppress(FileNotFoundError):
                        if path.readlink().name.startswith("memfd:asyncrl-"):
                            status = path.stat()
                            sizes[status.st_ino] = status.st_size
        return list(sizes.values())

    def lose(self, *hosts):
        """End all the processes of those hosts at once, with no chance to clean up."""
        self.is_down |= any(host.number < self.nodes for host in hosts)
        while processes := self.processes(*hosts):
            for number in signal.SIGSTOP, signal.SIGKILL:
                for process in processes:
                    send(process, number)

    def tend(self):
        """Do as a batch script does when a task has died: end the others, and start all again."""
        tasks = [self.tasks[x] for x in range(self.nodes) if x in self.tasks]
        if not self.is_down:
            assert all(task.poll() is None for task in tasks), "A node's task ended."
            return
        for task in tasks:
            send(task, signal.SIGKILL)
            task.wait()
        nodes, deadline = self.hosts[: self.nodes], time.monotonic() + _SECONDS_TO_CLEAR
        while self.processes(*nodes) and time.monotonic() < deadline:
            time.sleep(0.1)
        self.lose(*nodes)
        self.is_down = False
        for node in range(self.nodes):
            place = {"SLURM_PROCID": str(node), "SLURM_NTASKS": str(self.nodes)}
            self._start(node, [sys.executable, "-c", _NODE], place)

    def invite(self):
        """Have the guest, if there is one, join the run unless it is there."""
        guest = self.tasks.get(self.nodes)
        if self.hosts[self.nodes :] and not (guest and guest.poll() is None):
            self._start(self.nodes, ["asyncrl", "join", "run"], {})

    def _start(self, number, command, environment):
        with (self.folder / f"host-{number}.log").open("a") as log:
            self.tasks[number] = psutil.Popen(
                [*self.hosts[number].prefix, *_WITH_OWN_SHM, *command],
                cwd=self.folder,
                env=self._environment | environment,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )


@contextlib.contextmanager
def make_cluster(shell, hosts, words):
    with make_hosts(hosts) as made:
        cluster = Cluster(shell, made, words)
        try:
            yield cluster
        finally:
            for task in cluster.tasks.values():
                send(task, signal.SIGKILL)
            cluster.lose(*made)
            for number, task in cluster.tasks.items():
                task.wait()
                lines = (shell.folder / f"host-{number}.log").read_text().splitlines()
                print(f"The last output of host {number}:", *lines[-30:], sep="\n")
