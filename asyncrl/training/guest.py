"""Parts that take part in a run from another machine: those of other nodes, and `asyncrl join`."""

import dataclasses
import itertools
import time
from collections.abc import Callable, Iterator

from asyncrl.errors import ConfigError, PartFailed
from asyncrl.launch.launcher import Interrupt, Launcher, silence_limit
from asyncrl.rpc.directory import own_address
from asyncrl.runs import Run, jobs
from asyncrl.runs.faults import Faults
from asyncrl.training.stage import LIVE, Stage, read_pulse, read_stage
from asyncrl.training.wiring import Maker, Wiring

_LOOK_SECONDS = 0.2
_SECONDS_TO_APPEAR = 10
_SECONDS_PER_SQUEUE = 20


def serve_node(
    run: Run,
    launcher: Launcher,
    choose: Callable[[Wiring], dict[str, Maker]],
    warned: Callable[[], bool] = lambda: False,
) -> None:
    """For a node of a SLURM job. It waits out restarts and requeues, until the run has ended.

    Once its own job has been `warned` to stop, it goes as soon as the run has saved.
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

    for stage in _stages(run, over):
        try:
            _attend(stage, launcher, choose(Wiring(stage)))
        except PartFailed as error:
            stage.report(error)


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

    for stage in _stages(run, over):
        if stage.plan.offline:
            raise ConfigError(f"{run.dir} learns from a dataset, and has no use for actors.")
        network = stage.plan.config.network
        own_address(interface := interface or network.interface)
        network.interface, numbers = interface, list(itertools.islice(_claim(stage), processes))
        stage = dataclasses.replace(stage, faults=Faults(run.dir, stage.faults.budget))
        makers, joined = Wiring(stage).actors(numbers, afar=True), True
        print(f"Joining {run.dir} as {', '.join(makers)}. Ctrl-C leaves it.", flush=True)
        _attend(stage, launcher, makers)
    if not joined:
        raise ConfigError(f"{run.dir} is not being trained now, so there is nothing to join.")
    print("The run has stopped.")


def _stages(run: Run, over: Callable[[float], bool]) -> Iterator[Stage]:
    """Each stage that is seen to be alive. `over` gets the seconds since the last sign of life."""
    last, changed, attended = read_pulse(run.dir), time.monotonic(), None
    while not (over(time.monotonic() - changed) or Interrupt.pending()):
        time.sleep(_LOOK_SECONDS)
        if (pulse := read_pulse(run.dir)) and pulse != last:
            last, stage = pulse, read_stage(run.dir, pulse)
            if stage and stage.name != attended and stage.is_on():
                attended = stage.name
                yield stage
            changed = time.monotonic()


def _attend(stage: Stage, launcher: Launcher, makers: dict[str, Maker]) -> None:
    job, limit = Wiring(stage).job(makers), silence_limit(stage.plan.scene.timeout)
    last, changed, looked = None, time.monotonic(), 0.0

    def is_over() -> bool:
        nonlocal last, changed, looked
        if time.monotonic() < looked + _LOOK_SECONDS:
            return False
        looked = time.monotonic()
        if (pulse := read_pulse(stage.run)) != last:
            last, changed = pulse, looked
        return not stage.is_on() or bool(limit and looked > changed + limit)

    job.is_over = is_over
    launcher.run(job)


def _claim(stage: Stage) -> Iterator[int]:
    """Actor numbers that nobody has had in this stage. Evaluation has the one after the run's."""
    for number in itertools.count(stage.plan.config.actors.processes + 1):
        try:
            (stage.folder / f"actor-{number}").mkdir()
        except FileExistsError:
            continue
        yield number
