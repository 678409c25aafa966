"""Parts that take part in a run from another machine: those of other nodes, and `asyncrl join`."""

import dataclasses
import itertools
import time
from collections.abc import Callable, Iterator

from asyncrl.errors import ConfigError, PartFailed
from asyncrl.launch.launcher import Interrupt, Job, Launcher, silence_limit
from asyncrl.launch.rendezvous import LOOK_SECONDS, Meeting, read_heartbeat
from asyncrl.rpc.directory import own_address
from asyncrl.runs import Run, jobs
from asyncrl.runs.faults import Faults
from asyncrl.training.attempt import LIVE, Attempt
from asyncrl.training.wiring import job_of_actors

_SECONDS_TO_APPEAR = 10
_SECONDS_PER_SQUEUE = 20


def serve_node(
    run: Run,
    launcher: Launcher,
    make_job: Callable[[Attempt], Job],
    warned: Callable[[], bool] = lambda: False,
    in_another_job: bool = False,
) -> None:
    """Serve one node of a SLURM job through restarts and requeues, until the run has ended.

    Once its own job has been `warned` to stop, it goes as soon as the run has saved. A node that
    is `in_another_job` than the learner ends its parts while the first node is silent. Any other
    keeps them, since they may be ranks or shards, and SLURM ends it if the first node dies.
    """
    asked = time.monotonic()

    def over(silence: float) -> bool:
        nonlocal asked
        if min(silence, time.monotonic() - asked) > _SECONDS_PER_SQUEUE:
            asked = time.monotonic()
            if jobs.is_abandoned(run.dir):
                return True
        status = run.summary["status"]
        return status in ("finished", "failed") or (status == "interrupted" and warned())

    for attempt in _attempts(run, over):
        try:
            _attend(attempt, launcher, make_job(attempt), leaves_in_silence=in_another_job)
        except PartFailed as error:
            Meeting(attempt.folder).report(error)


def join(run: Run, launcher: Launcher, processes: int, interface: str | None = None) -> None:
    """Add actors until the run ends or this is interrupted. Their failures end only this."""
    config = run.config
    slurm = config["launcher"] == "slurm" and config["slurm"]
    spread = slurm and (slurm["nodes"] > 1 or slurm["actor_partition"])
    if not (config.get("network", {}).get("listen") or spread):
        raise ConfigError(
            f"{run.dir} does not listen for actors. Start or resume it with network.listen=true."
        )
    limit, joined = silence_limit(config["faults"]["timeout"]), False

    def over(silence: float) -> bool:
        if not joined:
            return silence > _SECONDS_TO_APPEAR
        return not (run.dir / LIVE).exists() or bool(limit and silence > limit)

    for attempt in _attempts(run, over):
        if not attempt.plan.has_actors:
            what = "steps its env itself" if attempt.plan.has_loops else "learns from a dataset"
            raise ConfigError(f"{run.dir} {what}, and has no use for actors.")
        if not attempt.plan.unrepeatable:
            raise ConfigError(f"{run.dir} has fixed actors. Resume it with repeatable=false.")
        network = attempt.plan.config.network
        own_address(interface := interface or network.interface)
        network.interface, numbers = interface, list(itertools.islice(_claim(attempt), processes))
        attempt = dataclasses.replace(attempt, faults=Faults(run.dir, attempt.faults.budget))
        joined = True
        print(
            f"Joining {run.dir} as {', '.join(f'actor-{x}' for x in numbers)}. Ctrl-C leaves it.",
            flush=True,
        )
        _attend(attempt, launcher, job_of_actors(attempt, numbers), leaves_in_silence=True)
    if not joined:
        raise ConfigError(f"{run.dir} is not being trained now, so there is nothing to join.")
    print("The run has stopped.")


def _attempts(run: Run, over: Callable[[float], bool]) -> Iterator[Attempt]:
    """Each attempt that is seen to be alive, and again if it goes on after a silence.

    `over` gets the seconds of silence.
    """
    last, changed = read_heartbeat(run.dir / LIVE), time.monotonic()
    while not (over(time.monotonic() - changed) or Interrupt.pending()):
        time.sleep(LOOK_SECONDS)
        if (heartbeat := read_heartbeat(run.dir / LIVE)) and heartbeat != last:
            last, meeting = heartbeat, Meeting(run.dir / LIVE / heartbeat.split()[0])
            attempt = meeting.work()
            if attempt and not (meeting.has("over") or meeting.has("failure")):
                yield attempt
            changed = time.monotonic()


def _attend(attempt: Attempt, launcher: Launcher, job: Job, leaves_in_silence: bool) -> None:
    silence = silence_limit(attempt.plan.spec.timeout) if leaves_in_silence else None
    Meeting(attempt.folder).attend(job, silence)
    launcher.run(job)


def _claim(attempt: Attempt) -> Iterator[int]:
    """Actor numbers that nobody has had in this attempt. Evaluation has the one after the run's."""
    for number in itertools.count(attempt.plan.config.actors.processes + 1):
        try:
            (attempt.folder / f"actor-{number}").mkdir()
        except FileExistsError:
            continue
        yield number
