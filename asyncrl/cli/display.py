"""What `asyncrl train` draws in a terminal: progress, time left, speed and the return curve."""

from pathlib import Path

import numpy as np
from rich.console import Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from asyncrl.config.plan import Plan
from asyncrl.runs.metrics import Row
from asyncrl.training.display import Display

_HEIGHT, _WIDEST = 6, 100
_EIGHTHS = " ▁▂▃▄▅▆▇█"


class LiveDisplay(Display):
    def start(self, plan: Plan, folder: Path, earlier: list[Row], step: int) -> None:
        super().start(plan, folder, earlier, step)
        self._curve = [_point(row) for row in earlier if row["return_mean"] is not None]
        self._live = Live(Text("Starting..."), auto_refresh=False)
        self._live.start(refresh=True)

    def show(self, row: Row) -> None:
        self.evaluation = row.get("eval/return_mean", self.evaluation)
        if row["return_mean"] is not None:
            self._curve.append(_point(row))
        width = min(self._live.console.width, _WIDEST)
        done, steps = self.fraction(row), self.steps(row)
        bar = Table.grid(padding=(0, 1))
        size = max(width - len(steps) - 2, 1)
        bar.add_row(steps, "" if done is None else ProgressBar(1, done, width=size))
        self._live.update(Group(self._chart(width), bar, Text(self.figures(row))), refresh=True)

    def close(self) -> None:
        self._live.stop()

    def _chart(self, width: int) -> Text:
        if len(self._curve) < 2 or self._live.console.options.ascii_only:
            return Text()
        steps, returns = np.array(self._curve).T
        curve = np.interp(np.linspace(steps[0], steps[-1], max(width - 11, 1)), steps, returns)
        low, high = curve.min(), curve.max()
        levels = 1 + (curve - low) / (high - low or 1) * (_HEIGHT * 8 - 1)
        labels = {_HEIGHT - 1: f"{high:,.5g}", _HEIGHT // 2: "return", 0: f"{low:,.5g}"}
        lines = []
        for line in reversed(range(_HEIGHT)):
            blocks = (_EIGHTHS[x] for x in np.clip(levels - 8 * line, 0, 8).round().astype(int))
            lines.append(Text.assemble(f"{labels.get(line, ''):>9} ", ("".join(blocks), "cyan")))
        return Text("\n").join(lines)


def _point(row: Row) -> tuple[int, float]:
    return row["env_steps"], row["return_mean"]
