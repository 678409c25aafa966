"""Writes the stored results into the docs, each table between `<!-- NAME -->` and `<!-- end -->`.

python scripts/bench/report.py docs
"""

import json
import math
import re
import sys
from pathlib import Path

import figures
import tables
from matplotlib.figure import Figure
from standings import Results, Standings
from workloads import WORKLOADS


def write(results: Results, docs: Path) -> None:
    fill(docs / "benchmarks.md", speeds=tables.speeds(results), costs=tables.costs(results))
    races = [Standings(name, results) for name, x in WORKLOADS.items() if x.must]
    if races := [x for x in races if x.runs]:
        bars(races).savefig(docs / "benchmarks.png", dpi=100)


def fill(page: Path, **texts: str) -> None:
    def marked(match: re.Match[str]) -> str:
        return f"<!-- {match[1]} -->\n\n{texts[match[1]]}\n\n<!-- end -->"

    page.write_text(re.sub(r"(?s)<!-- (\w+) -->.*?<!-- end -->", marked, page.read_text()))


def bars(races: list[Standings]) -> Figure:
    heights = [len(standings.runs) + 0.5 for standings in races]
    figure = Figure(figsize=(8, 0.2 * sum(heights) + 0.6 * len(heights)), layout="constrained")
    grid = figure.subplots(len(heights), height_ratios=heights, squeeze=False)
    for (axes,), standings in zip(grid, races, strict=True):
        for side, runs in standings.runs.items():
            median, low, high = figures.spread(runs, standings.workload.figure)
            if median == math.inf:
                axes.text(0, axes.barh(side, 0)[0].get_center()[1], " never", va="center")
                continue
            colour = "tab:blue" if side.startswith("asyncrl") else "0.65"
            error = [[median - low], [high - median if high < math.inf else 0]]
            axes.barh(side, median, xerr=error, color=colour)
        unit = "seconds to solve, less is better" if standings.less_is_better else "steps/s"
        unit = "tokens/s" if standings.name.startswith("grpo") else unit
        unit = "simulations/s" if standings.name == "search" else unit
        axes.invert_yaxis()
        axes.spines[["top", "right"]].set_visible(False)
        axes.set_title(f"{standings.name}: {unit}", loc="left", fontsize=10)
    return figure


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    write(json.loads((folder / "benchmarks.json").read_text()), folder)
