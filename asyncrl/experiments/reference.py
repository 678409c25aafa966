"""The user's reference scores: a CSV file of `task,low,high`."""

import csv
import io
import math
import re
from pathlib import Path
from typing import NamedTuple

from asyncrl.errors import ConfigError

_COLUMNS = "task", "low", "high"
_LARGEST = 10**6


class Scale(NamedTuple):
    """The scores of a task that count as 0 and as 1."""

    low: float
    high: float


def read(path: Path) -> dict[str, Scale]:
    text = _text(path)
    separator = max(",;\t", key=text.lstrip().partition("\n")[0].count)
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    try:
        rows = [
            (reader.line_num, [x.strip() for x in row]) for row in reader if "".join(row).strip()
        ]
    except csv.Error as error:
        raise ConfigError(f"{path}, line {reader.line_num} is not CSV: {error}.") from None
    header = [name.lower() for name in rows[0][1]] if rows else []
    if any(header.count(name) != 1 for name in _COLUMNS):
        found = separator.join(header)[:80]
        raise ConfigError(f"{path} must start with the line task,low,high. It has {found!r}.")
    scales: dict[str, Scale] = {}
    for line, row in rows[1:]:
        where = f"{path}, line {line}"
        if len(row) != len(header):
            raise ConfigError(
                f"{where} has {len(row)} values for {len(header)} columns. "
                "Give one for each, and write numbers as in 1234.5."
            )
        task, *numbers = (row[header.index(name)] for name in _COLUMNS)
        low, high = (_number(x, separator, where) for x in numbers)
        if task in scales:
            raise ConfigError(f"{where} gives {task!r} a second time. Keep one of them.")
        if low >= high:
            raise ConfigError(f"{where}: low ({low:g}) must be below high ({high:g}).")
        scales[task] = Scale(low, high)
    return scales


def _text(path: Path) -> str:
    if not path.is_file():
        raise ConfigError(f"There is no file {path}. --reference takes a CSV of task,low,high.")
    if path.stat().st_size > _LARGEST:
        raise ConfigError(f"{path} is too large: the limit is {_LARGEST / 1e6:g} MB.")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text. Save it as CSV in UTF-8.") from None


def _number(text: str, separator: str, where: str) -> float:
    # Spreadsheets use semicolons where a point sets off thousands.
    if separator == ";" and re.fullmatch(r"-?[1-9]\d{0,2}\.\d{3}", text):
        raise ConfigError(
            f"{where}: {text} is ambiguous. Write {text.replace('.', '')} or {text}0."
        )
    try:
        if math.isfinite(number := float(text.replace("\N{MINUS SIGN}", "-"))):
            return number
    except ValueError:
        pass
    raise ConfigError(f"{where}: {text!r} is not a number. Write it as in -1234.5.")
