"""Formats values and tables for the commands that list runs and repositories."""

import shutil
import sys
from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console, JustifyMethod
from rich.table import Table
from rich.text import Text


def plain(value: object) -> str:
    """Format a value. Control characters are escaped, since the text may be someone else's."""
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1e5 else f"{value:,.5g}"
    if isinstance(value, int):
        return f"{value:,}"
    text = "-" if value is None else str(value)
    return "".join(x if x.isprintable() or x == "\n" else repr(x)[1:-1] for x in text)


def print_table(names: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """A column of long text is wrapped to fit the terminal. Ids and numbers are never wrapped."""
    rows = list(rows)
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for i, name in enumerate(names):
        numbers = all(isinstance(row[i], int | float | None) for row in rows)
        rigid = numbers or all(len(plain(row[i])) <= 16 for row in rows)
        side: JustifyMethod = "right" if numbers else "left"
        table.add_column(Text(plain(name)), justify=side, no_wrap=rigid, overflow="fold")
    for row in rows:
        table.add_row(*(Text(plain(cell)) for cell in row))
    width = max(shutil.get_terminal_size().columns, 80) if sys.stdout.isatty() else 1000
    Console(width=width).print(table)
