"""Draws learning curves and scores with matplotlib, at the size of a paper's column or page, for
`asyncrl runs plot`, `asyncrl runs compare` and the web registry."""

import math
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from asyncrl.extras import require
from asyncrl.runs.curves import Series
from asyncrl.runs.entries import span

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

FORMATS = ".png", ".svg", ".pdf"
COLUMN, PAGE = 3.25, 6.75
"""The widths of a paper's column and page, in inches."""

# Okabe and Ito's palette, without yellow. Seven colours and four dashes pair up in 28 ways.
_COLOURS = "#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"
_DASHES = "-", (0, (4, 1.5)), (0, (1, 1)), (0, (5, 1.2, 1, 1.2))
_MARKERS = "o", "s", "^", "D"
_FONT = 8
_LETTERS_PER_INCH = 15
_LINE = 0.155
"""The height of a line of text, in inches."""
_TEXT: dict[str, Any] = {"fontsize": _FONT, "parse_math": False}


class Panel(NamedTuple):
    title: str
    series: Sequence[Series]
    value: str
    """The label of the axis that shows what is measured."""
    x: str = ""


def of_curves(panels: Sequence[Panel], width: float | None = None) -> "Figure":
    width, columns, rows = _layout(panels, width)
    counts: dict[str, list[int]] = {}
    for each in (x for panel in panels for x in panel.series):
        counts.setdefault(each.label, []).extend(x.shape[-1] for x in each.tasks)
    several = any(max(found) > 1 for found in counts.values())
    names = [
        _wrap(label + f" ({span(n)} seed{'s' * (max(n) > 1)})" * several, width - 0.5)
        for label, n in counts.items()
    ]
    longest = max((len(line) for name in names for line in name.splitlines()), default=1)
    across = max(1, min(len(names), int(width / (longest / _LETTERS_PER_INCH + 0.55))))
    caption = _wrap(_caption(panels, "Line", "Band", "Thin lines"), 1.1 * width)
    lines = math.ceil(len(names) / across) + "".join(names).count("\n") + len(caption.splitlines())
    height = rows * (0.9 + 0.42 * min(width / columns, 4.5)) + _LINE * lines + 0.1
    figure, grid = _figure(width, height, rows, columns, panels)
    handles = {}
    for axes, panel in zip(grid, panels, strict=True):
        for each in panel.series:
            handles[each.label] = _draw_curve(axes, each, sorted(counts).index(each.label))
        axes.set_xlabel(panel.x, **_TEXT)
        axes.set_ylabel(_wrap(panel.value, max(1.75, 0.5 * width / columns)), **_TEXT)
        axes.xaxis.set_major_formatter(_tick_label)
        axes.locator_params(axis="x", nbins=4 if width / columns < 2.5 else 6)
        axes.set_xlim(left=0)
        axes.grid(alpha=0.25, linewidth=0.5)
    _legend(figure, [handles[x] for x in counts], names, caption, across)
    return figure


def of_scores(panels: Sequence[Panel], width: float | None = None) -> "Figure":
    labels = list(dict.fromkeys(x.label for panel in panels for x in panel.series))
    width, columns, rows = _layout(panels, width)
    names = [_wrap(x, min(0.53 * width, 2)) for x in labels]
    tallest = max((x.count("\n") + 1 for x in names), default=1)
    caption = _wrap(_caption(panels, "Mark", "Bar", "Dots"), 1.1 * width)
    height = rows * (0.8 + len(names) * (0.1 + 0.13 * tallest))
    height += _LINE * len(caption.splitlines())
    figure, grid = _figure(width, height, rows, columns, panels)
    for number, (axes, panel) in enumerate(zip(grid, panels, strict=True)):
        for each in panel.series:
            _draw_score(axes, each, labels.index(each.label), sorted(labels).index(each.label))
        shown = [""] * len(names) if number % columns else names
        axes.set_yticks(range(len(names)), shown, **_TEXT)
        axes.set_ylim(len(names) - 0.4, -0.6)
        axes.set_xlabel(_wrap(panel.value, 0.8 * width / columns), **_TEXT)
        axes.locator_params(axis="x", nbins=4)
        axes.tick_params(axis="y", length=0)
        axes.grid(axis="x", alpha=0.25, linewidth=0.5)
    _legend(figure, [], [], caption, 1)
    return figure


def save(figure: "Figure", path: Path) -> None:
    """The same figure gives the same bytes. A PDF has no Type 3 fonts, which journals refuse."""
    undated = {".pdf": {"CreationDate": None}, ".svg": {"Date": None}}.get(path.suffix)
    with require("matplotlib", "A plot").rc_context({"pdf.fonttype": 42, "svg.hashsalt": "0"}):
        figure.savefig(path, dpi=300, metadata=undated)


def _layout(panels: Sequence[Panel], width: float | None) -> tuple[float, int, int]:
    """Return the figure's width, and its numbers of columns and rows of panels."""
    width = width or (COLUMN if len(panels) == 1 else PAGE)
    rows = math.ceil(len(panels) / max(1, int(width / 2.2)))
    return width, math.ceil(len(panels) / rows), rows


def _figure(
    width: float, height: float, rows: int, columns: int, panels: Sequence[Panel]
) -> "tuple[Figure, list[Axes]]":
    figure = require("matplotlib.figure", "A plot").Figure((width, height), layout="constrained")
    grid = [figure.add_subplot(rows, columns, i + 1) for i in range(len(panels))]
    for axes, panel in zip(grid, panels, strict=True):
        axes.set_title(_wrap(panel.title, 0.8 * width / columns), **_TEXT, fontweight="bold")
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(labelsize=_FONT - 1, length=2.5)
        axes.set_axisbelow(True)
        for axis in (axes.xaxis, axes.yaxis):
            axis.get_offset_text().set_fontsize(_FONT - 1)
        axes.ticklabel_format(useOffset=False)
    return figure, grid


def _draw_curve(axes: "Axes", series: Series, number: int) -> "Line2D":
    (middle, low, high), colour = series.estimate, _COLOURS[number % len(_COLOURS)]
    if low is not None and len(series.x) == 1:
        axes.vlines(series.x, low, high, color=colour, alpha=0.2, linewidth=6)
    elif low is not None:
        axes.fill_between(series.x, low, high, color=colour, alpha=0.2, linewidth=0)
    elif _has_few_seeds(series):
        axes.plot(series.x, np.hstack(series.tasks), color=colour, alpha=0.5, linewidth=0.5)
    marker = _MARKERS[number % len(_MARKERS)] if len(series.x) < 12 else ""
    dashes = _DASHES[number % len(_DASHES)]
    return axes.plot(series.x, middle, marker=marker, ms=3, color=colour, ls=dashes, lw=1.3)[0]


def _draw_score(axes: "Axes", series: Series, row: int, number: int) -> None:
    (middle, low, high), colour = series.estimate, _COLOURS[number % len(_COLOURS)]
    if low is not None:
        axes.barh(row, high - low, 0.5, low, color=colour, alpha=0.4)
    scores = np.concatenate(series.tasks)
    axes.plot(scores, np.full(len(scores), row), "o", color=colour, markersize=2.5, mew=0)
    axes.vlines(middle, row - 0.32, row + 0.32, color="black", linewidth=1.3, zorder=3)
    axes.use_sticky_edges = False


def _has_few_seeds(series: Series) -> bool:
    return series.estimate.low is None and sum(x.shape[-1] for x in series.tasks) > 1


def _caption(panels: Sequence[Panel], middle: str, interval: str, runs: str) -> str:
    every = [x for panel in panels for x in panel.series]
    banded = [x for x in every if x.estimate.low is not None]
    few, scores = any(map(_has_few_seeds, every)), any(x.x is None for x in every)
    method = "stratified " * any(len(x.tasks) > 1 for x in banded) + "bootstrap"
    sentences = {
        f"{middle}: interquartile mean.": banded or few or scores,
        f"{interval}: 95% {method} interval over seeds.": banded,
        f"{runs}: single runs.": few or scores,
    }
    return " ".join(text for text, holds in sentences.items() if holds)


def _legend(
    figure: "Figure", handles: "list[Line2D]", names: list[str], caption: str, columns: int
) -> None:
    if names or caption:
        legend = figure.legend(
            handles,
            names,
            loc="outside lower center",
            ncols=columns,
            frameon=False,
            fontsize=_FONT,
            title=caption or None,
            title_fontsize=_FONT - 1,
            borderpad=0,
            labelspacing=0.3,
            handlelength=2.4,
        )
        legend.get_title().set(color="0.3", multialignment="center")
        for text in legend.get_texts():
            text.set_parse_math(False)


def _wrap(text: str, inches: float) -> str:
    return textwrap.fill(text, max(12, int(inches * _LETTERS_PER_INCH)), max_lines=8)


def _tick_label(value: float, _: object) -> str:
    """Abbreviate a number, as in 250k."""
    size, suffix = next((x for x in ((1e9, "B"), (1e6, "M"), (1e3, "k")) if value >= x[0]), (1, ""))
    return f"{value / size:g}{suffix}"
