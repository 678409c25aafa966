"""A sweep's table of trials: live in a terminal, and as plain lines elsewhere."""

import sys
import time
from collections import Counter

from rich import box
from rich.console import Console, Group
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from asyncrl.cli.tables import plain, print_table
from asyncrl.experiments.sweep_folder import UNDER_WAY, SweepFolder, TrialRow

_SECONDS_PER_FRAME = 0.5
_SECONDS_PER_LINE = 30.0
_LINES_BESIDE_ROWS = 5
_COLOURS = {"running": "cyan", "finished": "green", "failed": "red"}


class SweepDisplay:
    def __init__(self) -> None:
        self._live: Live | None = None
        self._looked = 0.0
        self._said_at = time.monotonic()
        self._statuses: dict[str, str] | None = None

    def say(self, text: str) -> None:
        print(text, flush=True)

    def show(self, sweep: SweepFolder) -> None:
        if time.monotonic() < self._looked + _SECONDS_PER_FRAME:
            return
        rows, self._looked = sweep.rows(), time.monotonic()
        if not sys.stdout.isatty():
            return self._say_changes(sweep, rows)
        if self._live is None:
            self._live = Live(auto_refresh=False, transient=True)
            self._live.start()
        self._live.update(_frame(sweep, rows, self._live.console), refresh=True)

    def finish(self, sweep: SweepFolder) -> None:
        if self._live:
            self._live.stop()
        if not (rows := sweep.rows()):
            return
        print_table(_names(sweep), map(_cells, rows))
        self.say(_tally(rows))
        for each in (each for each in rows if each.error):
            self.say(plain(f"Trial {each.entry.dir} failed. {each.error}".replace(" \n", "\n")))

    def _say_changes(self, sweep: SweepFolder, rows: list[TrialRow]) -> None:
        due = time.monotonic() > self._said_at + _SECONDS_PER_LINE
        before, self._statuses = self._statuses, {x.entry.dir: x.status for x in rows}
        if before is None:
            return
        for each in rows:
            changed = before.get(each.entry.dir) != each.status
            is_news = changed or (due and each.status == "running")
            if is_news and each.status not in ("waiting", "starting"):
                trial, status, steps, score, settings = map(plain, _cells(each))
                metric = _names(sweep)[3]
                self.say(f"Trial {trial}: {status}, step {steps}, {metric} {score}  {settings}")
                self._said_at = time.monotonic()


def _frame(sweep: SweepFolder, rows: list[TrialRow], console: Console) -> Group:
    """If the rows do not all fit, show the trials under way and the rows nearest to them."""
    going = [i for i, each in enumerate(rows) if each.status in UNDER_WAY] or [0]
    nearest = sorted(range(len(rows)), key=lambda i: min(abs(i - j) for j in going))
    *names, last = _names(sweep)
    table = Table(
        *(Column(x, justify="right" if i > 1 else "left") for i, x in enumerate(names)),
        Column(last, ratio=1),
        box=box.SIMPLE_HEAD,
        show_edge=False,
        pad_edge=False,
        collapse_padding=True,
        expand=True,
    )
    for i in sorted(nearest[: max(console.height - _LINES_BESIDE_ROWS, 1)]):
        cells = [Text(plain(x), no_wrap=True, overflow="ellipsis") for x in _cells(rows[i])]
        cells[1].stylize(_COLOURS.get(rows[i].status, "dim"))
        table.add_row(*cells)
    return Group(table, Text(_tally(rows)))


def _names(sweep: SweepFolder) -> list[str]:
    return ["trial", "status", "steps", sweep.journal.metric or "return", "settings"]


def _cells(row: TrialRow) -> list[object]:
    total, settings = row.entry.steps, row.entry.settings
    done = f"{row.env_steps:,}" + (f"/{total:,}" if total else "")
    words = (f"{key.removeprefix('algo.')}={x}".replace(", ", ",") for key, x in settings.items())
    return [row.entry.dir, row.status, done, row.score, " ".join(words)]


def _tally(rows: list[TrialRow]) -> str:
    counts = Counter(each.status for each in rows)
    return ", ".join(f"{count} {status}" for status, count in counts.items()) + "."
