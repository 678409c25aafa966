"""A sweep's table of trials: live in a terminal, and as plain lines elsewhere."""

import sys
import time
from collections import Counter
from typing import Any

from rich import box
from rich.console import Console, Group
from rich.live import Live
from rich.table import Column, Table
from rich.text import Text

from asyncrl.cli.tables import plain, print_table
from asyncrl.experiments.board import UNDER_WAY, Board, Standing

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

    def show(self, board: Board) -> None:
        if time.monotonic() < self._looked + _SECONDS_PER_FRAME:
            return
        standings, self._looked = board.standings(), time.monotonic()
        if not sys.stdout.isatty():
            return self._say_changes(board, standings)
        if self._live is None:
            self._live = Live(auto_refresh=False, transient=True)
            self._live.start()
        self._live.update(_frame(board, standings, self._live.console), refresh=True)

    def finish(self, board: Board) -> None:
        if self._live:
            self._live.stop()
        if not (standings := board.standings()):
            return
        print_table(_names(board), map(_cells, standings))
        self.say(_tally(standings))
        for each in (each for each in standings if each.error):
            self.say(plain(f"Trial {each.trial} failed. {each.error}".replace(" \n", "\n")))

    def _say_changes(self, board: Board, standings: list[Standing]) -> None:
        due = time.monotonic() > self._said_at + _SECONDS_PER_LINE
        for each in standings if self._statuses is not None else ():
            changed = (self._statuses or {}).get(each.trial) != each.status
            if each.status not in ("waiting", "starting") and (
                changed or (due and each.status == "running")
            ):
                trial, status, steps, score, settings = map(plain, _cells(each))
                metric = _names(board)[3]
                self.say(f"Trial {trial}: {status}, step {steps}, {metric} {score}  {settings}")
                self._said_at = time.monotonic()
        self._statuses = {each.trial: each.status for each in standings}


def _frame(board: Board, standings: list[Standing], console: Console) -> Group:
    """If they do not all fit, it has the trials under way and those nearest to them."""
    going = [i for i, each in enumerate(standings) if each.status in UNDER_WAY] or [0]
    nearest = sorted(range(len(standings)), key=lambda i: min(abs(i - j) for j in going))
    *names, last = _names(board)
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
        cells = [Text(plain(x), no_wrap=True, overflow="ellipsis") for x in _cells(standings[i])]
        cells[1].stylize(_COLOURS.get(standings[i].status, "dim"))
        table.add_row(*cells)
    return Group(table, Text(_tally(standings)))


def _names(board: Board) -> list[str]:
    return ["trial", "status", "steps", board.journal.metric or "return", "settings"]


def _cells(standing: Standing) -> list[Any]:
    trial, status, steps, total, score, settings, _ = standing
    done = f"{steps or 0:,}" + (f"/{total:,}" if total else "")
    words = (f"{key.removeprefix('algo.')}={x}".replace(", ", ",") for key, x in settings.items())
    return [trial, status, done, score, " ".join(words)]


def _tally(standings: list[Standing]) -> str:
    counts = Counter(each.status for each in standings)
    return ", ".join(f"{count} {status}" for status, count in counts.items()) + "."
