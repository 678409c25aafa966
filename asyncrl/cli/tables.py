"""Plain tables and numbers for the terminal."""

import shutil
import sys
from collections.abc import Iterable, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text


def plain(value: object) -> str:
    """Other people's text cannot move the cursor or change the colours."""
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1e5 else f"{value:,.5g}"
    if isinstance(value, int):
        return f"{value:,}"
    text = "-" if value is None else str(value)
    return "".join(x if x.isprintable() or x == "\n" else repr(x)[1:-1] for x in text)


def print_table(names: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """A column of text folds if it must. Ids and numbers never do."""
    rows, columns = list(rows), []
    for i, name in enumerate(names):
        numbers = all(isinstance(row[i], int | float | None) for row in rows)
        rigid = numbers or all(len(plain(row[i])) <= 16 for row in rows)
        columns.append(
            Column(
                Text(plain(name)),
                justify="right" if numbers else "left",
                no_wrap=rigid,
                overflow="fold",
            )
        )
    table = Table(
        *columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True
    )
    for row in rows:
        table.add_row(*(Text(plain(cell)) for cell in row))
    width = max(shutil.get_terminal_size().columns, 80) if sys.stdout.isatty() else 1000
    Console(width=width).print(table)
