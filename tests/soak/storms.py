"""Injects faults into a run in storms, and waits after each storm until the run is whole again.

A storm's faults come at once or a moment apart, so that later ones hit the recovery from earlier
ones. Half of the storms have only faults that need no restart, since a restart would hide a hang.
"""

import contextlib
import itertools
import random
import re
import signal
import statistics
import time
import uuid
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import NamedTuple

import psutil

from asyncrl.launch.launcher import silence_limit
from tests.soak.cluster import send

_PATIENCE = 180
"""A run that is not whole so many seconds after a storm has hung."""
_BRIEF = 0.8
"""A stall or a cut of up to so many seconds is within every time-out."""


class Fault(NamedTuple):
    action: str
    target: str
    """A kind of part, or `env`, `link`, `node`, `guest`, `task` or `everything`."""


class Repair(NamedTuple):
    due: float
    undo: Callable[[], object]


def kind_of(part):
    """`learner` is rank 0 alone."""
    return "rank" if part.startswith("learner-") else re.sub(r"(-guest)?-\d+$", "", part)


class Storms:
    def __init__(self, cluster, seed, timeout):
        self.cluster, self.limit = cluster, silence_limit(timeout)
        self.counts = Counter()
        """The faults that have hit something that was alive."""
        self.recoveries = defaultdict(list)
        """For mild and severe storms, the seconds from the last fault until the run was whole."""
        self.shared = []
        """The sizes of the files of shared memory, after each storm."""
        self._random, self._repairs, self._cut = random.Random(seed), [], set()
        (cluster.folder / "errors").mkdir()

    def inject(self, count, severe, most_in_a_storm):
        """`severe` has the faults that come on top of the kills and stalls of each kind of part."""
        self.wait_until_whole()
        kinds = {*map(kind_of, self.cluster.layout.node_of), "relay", "lease"}
        vital = sorted(kinds & {"learner", "rank", "replay"})
        mild = [Fault("raise", "env"), Fault("cut briefly", "link")] * 2
        for kind in sorted(kinds.difference(vital)):
            mild += [Fault(x, kind) for x in ("kill", "kill", "kill", "stall", "stop")]
        mild += [Fault("stall briefly", kind) for kind in (*vital, "node")]
        severe = [*severe, *(Fault(x, y) for y in vital for x in ("kill", "kill", "stall", "stop"))]
        decks = {"mild": self._deal(mild), "severe": self._deal(severe)}
        for number in itertools.count():
            if not (left := count - self.counts.total()):
                return
            sort = "severe" if number % 2 else "mild"
            size = min(self._random.randint(most_in_a_storm // 2, most_in_a_storm), left)
            for place in range(size):
                is_severe = sort == "severe" and place % 4 == 0
                self._hit(next(decks["severe" if is_severe else "mild"]))
                self._pause(self._random.choice([0, 0, 0.1, 1]) * self._random.random())
            began = time.monotonic()
            self.wait_until_whole()
            self.recoveries[sort].append(time.monotonic() - began)
            self.shared.append(self.cluster.shared_files())

    def wait_until_whole(self):
        """Until no part is dead or stopped, and new episodes of every actor have been trained."""
        cluster, parts = self.cluster, set(self.cluster.layout.node_of)
        self._wait(lambda: not (self._repairs or cluster.is_down), "repairs")
        self._wait(lambda: not any((cluster.folder / "errors").iterdir()), "an env to raise")

        def are_running():
            found = cluster.parts()
            with contextlib.suppress(psutil.NoSuchProcess):
                states = {x.status() for x in found.values()}
                return parts <= found.keys() and psutil.STATUS_STOPPED not in states

        self._wait(are_running, "all parts to run")
        actors = {f"loop/{x}" for x in parts if kind_of(x) == "actor"}
        heard, last = Counter(), len(cluster.run.metrics)

        def have_all_acted():
            """Each does so twice, because its first episode may have ended before the storm."""
            nonlocal last
            rows = cluster.run.metrics
            heard.update(name for row in rows[last:] for name in actors & row.keys())
            last = len(rows)
            return all(heard[name] > 1 for name in actors)

        self._wait(have_all_acted, "every actor's episodes")
        cluster.invite()

    def report(self):
        lines = [f"{n:5} {' '.join(fault)}" for fault, n in sorted(self.counts.items())]
        for sort, seconds in self.recoveries.items():
            lines.append(
                f"{len(seconds)} {sort} storms: whole after {statistics.median(seconds):.1f} s, "
                f"and at most {max(seconds):.1f} s"
            )
        lines.append(f"Files of shared memory: {[len(x) for x in self.shared]}")
        lines.append(f"Their kilobytes: {[sum(x) >> 10 for x in self.shared]}")
        return "\n".join(lines)

    def _deal(self, faults):
        while True:
            yield from self._random.sample(faults, len(faults))

    def _hit(self, fault):
        """The fault waits for a target. Its choices are drawn first, so that a seed fixes them."""
        choice, share = self._random.randrange(2**30), self._random.random()
        seconds = share * (_BRIEF if fault.action.endswith("briefly") else 1.5 * self.limit)
        self._wait(lambda: self._try(fault, choice, seconds), f"a target to {' '.join(fault)}")
        self.counts[fault] += 1

    def _try(self, fault, choice, seconds):
        cluster, (action, target) = self.cluster, fault
        if cluster.is_down or not (parts := cluster.parts()):
            return False
        node = cluster.hosts[choice % cluster.nodes]
        if target == "env":
            (cluster.folder / "errors" / uuid.uuid4().hex).touch()
        elif target == "link":
            if (host := cluster.hosts[choice % len(cluster.hosts)]) in self._cut:
                return False
            if not set(parts.values()) & set(cluster.processes(host)):
                cluster.invite()
                return False
            (stack := contextlib.ExitStack()).enter_context(host.cut())
            self._cut.add(host)
            stack.callback(self._cut.remove, host)
            self._repairs.append(Repair(time.monotonic() + seconds, stack.close))
        elif target == "task":
            cluster.is_down = send(cluster.tasks[node.number], signal.SIGKILL)
        elif action == "lose":
            hosts = {"node": [node], "guest": cluster.hosts[-1:], "everything": cluster.hosts}
            if not set(parts.values()) & set(cluster.processes(*hosts[target])):
                cluster.invite()
                return False
            cluster.lose(*hosts[target])
        elif target == "node":
            return self._stall(cluster.processes(node), seconds)
        else:
            if not (names := sorted(x for x in parts if kind_of(x) == target)):
                return False
            process = parts[target := names[choice % len(names)]]
            if action.startswith("stall"):
                is_hit = self._stall([process], seconds)
            else:  # A part that is stopped for good must be noticed and replaced.
                is_hit = send(process, signal.SIGKILL if action == "kill" else signal.SIGSTOP)
            if not is_hit:
                return False
        print(f"{time.time():.1f}: {action} {target}, host {node.number}, {seconds:.1f} s")
        return True

    def _stall(self, processes, seconds):
        stopped = [x for x in processes if send(x, signal.SIGSTOP)]
        due = time.monotonic() + seconds
        self._repairs.append(Repair(due, lambda: [send(x, signal.SIGCONT) for x in stopped]))
        return bool(stopped)

    def _pause(self, seconds):
        end = time.monotonic() + seconds
        self._wait(lambda: time.monotonic() >= end, "time to pass")

    def _wait(self, condition, what):
        deadline = time.monotonic() + _PATIENCE
        while not condition():
            assert time.monotonic() < deadline, f"The run hung. This was waiting for {what}."
            time.sleep(0.15)
            for repair in [x for x in self._repairs if x.due < time.monotonic()]:
                self._repairs.remove(repair)
                repair.undo()
            self.cluster.tend()
