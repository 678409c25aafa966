"""The commands `asyncrl top` and `asyncrl trace`, which look into a live run by its folder."""

import contextlib
import functools
import os
import re
import shlex
import sys
import time
from argparse import Namespace
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
from rich.console import Console
from rich.live import Live
from rich.text import Text

from asyncrl.cli.top_display import draw
from asyncrl.errors import ConfigError
from asyncrl.launch import chrome_trace
from asyncrl.launch.readings import Reading
from asyncrl.launch.viewer import Viewer
from asyncrl.runs import Run, jobs
from asyncrl.runs.files import absolute, replacing
from asyncrl.runs.folder import LIVE, WATCH
from asyncrl.training.overview import Overview, overview, trouble

_REFRESH_SECONDS = 1.0
_SECONDS_PER_SQUEUE = 5.0
_MOST_WARNINGS = 5


class _NotYetLive(ConfigError):
    """The run is queued or starting, so it is worth waiting for."""


def run_top(arguments: Namespace) -> None:
    run = Run(arguments.run)
    if not (arguments.once or arguments.json) and sys.stdout.isatty():
        return _follow(run, arguments.seconds, arguments.all)
    view = look(run, arguments.seconds)
    if arguments.json:
        print(msgspec.json.encode(view).decode())
    else:
        console = Console(width=None if sys.stdout.isatty() else 120)
        with console.capture() as drawn:
            console.print(draw(view, os.path.relpath(run.dir), console.width, arguments.all))
        print(*(line.rstrip() for line in drawn.get().splitlines()), sep="\n")


def run_trace(arguments: Namespace) -> None:
    run = Run(arguments.run)
    path = absolute(arguments.to or time.strftime("trace-%Y%m%d-%H%M%S.json"))
    if path.is_dir() or not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise ConfigError(f"Cannot write the file {path}. Give another with --to.")
    readings, window = _viewer(run).trace(arguments.seconds)
    _check_answered(run, readings)
    with replacing(path, durable=False) as file:
        file.write(chrome_trace.encode(_in_order(readings), window))
    warnings = [f"No spans: {trouble(x)}" for x in readings if not x.figures]
    if short := [
        x.figures.time for x in readings if x.figures and chrome_trace.is_cut_short(x, window)
    ]:
        warnings.append(
            f"The spans of {len(short)} of the parts end early, the first after "
            f"{max(min(short) - window.start, 0):.2g} s. Each part keeps {window.most_spans:,} "
            "spans at most, and stops when another trace begins."
        )
    for warning in warnings[-_MOST_WARNINGS:]:
        print(f"warning: {warning}", file=sys.stderr)
    recorded = sum(bool(x.figures) for x in readings)
    print(
        f"Wrote {arguments.seconds:g} s of {recorded} of the {len(readings)} parts to "
        f"{os.path.relpath(path)}. Open it at https://ui.perfetto.dev."
    )


def look(run: Run, seconds: float) -> Overview:
    """Read the run's parts twice, so many seconds apart."""
    viewer = _viewer(run)
    first = _read(run, viewer)
    time.sleep(seconds)
    return overview([first, _read(run, viewer)], _restarts(run))


def _follow(run: Run, seconds: float, every_part: bool) -> None:
    """Draw the run until it ends or Ctrl-C is pressed. It waits through queues and restarts."""
    name, has_been_live = os.path.relpath(run.dir), False
    live = Live(Text(f"Asking the parts of {name}..."), auto_refresh=False)
    with contextlib.suppress(KeyboardInterrupt), live:
        live.refresh()
        while True:
            try:
                for view in _overviews(run, seconds):
                    has_been_live = True
                    live.update(draw(view, name, live.console.width, every_part), refresh=True)
            except _NotYetLive as reason:
                has_been_live = True
                live.update(Text(f"{reason} Waiting for it."), refresh=True)
                time.sleep(_SECONDS_PER_SQUEUE if jobs.ids(run.dir) else _REFRESH_SECONDS)
            except ConfigError as reason:
                if not has_been_live:
                    live.update(Text())
                    raise
                return live.update(Text(str(reason)), refresh=True)


def _overviews(run: Run, seconds: float) -> Iterator[Overview]:
    """An overview of the last `seconds` about once a second, for as long as the attempt lives."""
    viewer, history = _viewer(run), deque[tuple[float, list[Reading]]]()
    while True:
        history.append((time.monotonic(), _read(run, viewer)))
        while len(history) > 2 and history[-1][0] - history[1][0] >= seconds:
            history.popleft()
        if len(history) > 1:
            yield overview([readings for _, readings in history], _restarts(run))
        time.sleep(_REFRESH_SECONDS)


def _read(run: Run, viewer: Viewer) -> list[Reading]:
    _check_answered(run, readings := viewer.read())
    return _in_order(readings)


def _viewer(run: Run) -> Viewer:
    _check_live(run)
    if (run.dir / LIVE).exists() and not os.access(run.dir / LIVE, os.R_OK | os.W_OK | os.X_OK):
        raise ConfigError(f"Only the user who started {run.dir} can watch it.")
    if not (rolls := list((run.dir / LIVE).glob(f"*/{WATCH}/*.roll"))):
        raise _NotYetLive(f"{os.path.relpath(run.dir)} has yet to start its parts.")
    return Viewer(rolls[0].parent)


def _check_answered(run: Run, readings: Sequence[Reading]) -> None:
    if all(reading.state == "unreachable" for reading in readings):
        _check_live(run)
    if not readings:
        raise _NotYetLive(f"{os.path.relpath(run.dir)} is stopping or restarting.")


def _check_live(run: Run) -> None:
    """Say why there is nothing to watch, if that is so."""
    name, summary = os.path.relpath(run.dir), run.summary
    states = jobs.live(run.dir)
    status = jobs.status_of(run, summary["status"], states)
    listed = ", ".join(f"job {job} is {state}" for job, state in states.items())
    at = f"at step {summary.get('env_steps', 0):,}"
    resume = f"To go on: asyncrl resume {shlex.quote(name)}"
    if status == "queued":
        raise _NotYetLive(f"{name} is queued: {listed}.")
    if status == "finished":
        raise ConfigError(f"{name} has finished, {at}. Its summary.json says where the time went.")
    if status == "failed":
        raise ConfigError(f"{name} failed, {at}. The cause is in {name}/logs/error.log.")
    if status == "interrupted":
        raise ConfigError(f"{name} was interrupted, {at}. {resume}")
    if status == "stopped without warning":
        raise ConfigError(f"{name} was killed or lost its machine, {at}. {resume}")


def _in_order(readings: Sequence[Reading]) -> list[Reading]:
    """The learner comes first and the actors last, and actor-9 comes before actor-10."""

    def key(reading: Reading) -> tuple[bool, bool, str]:
        padded = re.sub(r"\d+", lambda number: number[0].zfill(9), name := reading.name)
        return not name.startswith("learner"), name.startswith("actor-"), padded

    return sorted(readings, key=key)


def _restarts(run: Run) -> Counter[str]:
    paths = (run.dir / "logs" / "faults").glob("*.json")
    return Counter(_part_of_fault(path) for path in paths)


@functools.cache
def _part_of_fault(path: Path) -> str:
    return msgspec.json.decode(path.read_bytes())["part"]
