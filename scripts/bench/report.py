"""The tables and the plot of docs/benchmarks.md."""

import re
import statistics
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from workloads import PEER, WORKLOADS

UNITS = {"steps_per_second": ("steps/s", ",.0f"), "wall": ("seconds from the shell", ".1f")}


def write(results: dict[str, Any], docs: Path) -> None:
    """Each table goes between `<!-- NAME -->` and `<!-- end -->`."""
    page = (docs / "benchmarks.md").read_text()
    for name, result in results.items():
        own = {"rpc": _rpc_rows, "rpc-moolib": _rpc_rows, "replay": _replay_rows}.get(name)
        rows = own(result["runs"]) if own else _rows(name, result["runs"])
        rows.insert(1, ["---", *["---:"] * (len(rows[0]) - 1)])
        table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
        text = f"<!-- {name} -->\n{table}\nMeasured on: {result['machine']}.\n<!-- end -->"
        page = re.sub(f"(?s)<!-- {name} -->.*?<!-- end -->", text, page)
    (docs / "benchmarks.md").write_text(page)
    _plot({name: results[name]["runs"] for name in WORKLOADS if name in results}, docs)


def _spreads(name: str, runs: dict[str, Any]) -> dict[str, tuple[float, float, float]]:
    """The median, least and greatest figure of each side."""
    figures = {side: [x[WORKLOADS[name].figure] for x in each] for side, each in runs.items()}
    return {side: (statistics.median(x), min(x), max(x)) for side, x in figures.items()}


def _rows(name: str, runs: dict[str, Any]) -> list[list[str]]:
    figure, spreads = WORKLOADS[name].figure, _spreads(name, runs)
    unit, form = UNITS[figure]
    fastest = min if figure == "wall" else max
    peer = fastest(spread[0] for side, spread in spreads.items() if side.startswith(PEER))
    rows = [["side", unit, "range", "ratio to the peer", "mean return at the end"]]
    for side, (median, low, high) in spreads.items():
        scores = [run["return_mean"] for run in runs[side]]
        score = "-" if None in scores else f"{statistics.median(scores):.0f}"
        span = f"{low:{form}} to {high:{form}}"
        rows.append([side, f"{median:{form}}", span, f"{median / peer:.2f}", score])
    return rows


def _rpc_rows(runs: dict[str, Any]) -> list[list[str]]:
    rows = [["payload", "round trip, µs", "bare", "ratio", "calls/s", "bare", "ratio"]]
    for payload, sides in runs.items():
        rows.append([payload])
        for figure in ("round_trip_us", "calls_per_second"):
            ours, bare = sides["asyncrl"][figure], sides["bare"][figure]
            rows[-1] += [f"{ours:,.0f}", f"{bare:,.0f}", f"{ours / bare:.2f}"]
    return rows


def _replay_rows(runs: dict[str, Any]) -> list[list[str]]:
    rows = [["", "100,000 steps", "1,000,000 steps", "ratio"]]
    for call, (small, large) in runs["microseconds"].items():
        rows.append([f"{call}, µs", f"{small:,.0f}", f"{large:,.0f}", f"{large / small:.2f}"])
    return [*rows, ["bytes for a step of Pong", f"{runs['bytes_per_atari_step']:,.0f}", "", ""]]


def _plot(results: dict[str, Any], docs: Path) -> None:
    if not results:
        return
    heights = [len(runs) + 0.5 for runs in results.values()]
    figure = Figure(figsize=(8, 0.26 * sum(heights) + 0.75 * len(heights)), layout="constrained")
    grid = figure.subplots(len(results), height_ratios=heights, squeeze=False)
    for (axes,), (name, runs) in zip(grid, results.items(), strict=True):
        spreads = _spreads(name, runs)
        medians = [median for median, _, _ in spreads.values()]
        errors = list(zip(*((x - low, high - x) for x, low, high in spreads.values()), strict=True))
        colours = ["0.65" if PEER in side else "tab:blue" for side in spreads]
        axes.barh(list(spreads), medians, xerr=errors, color=colours)
        axes.invert_yaxis()
        axes.set_title(f"{name}: {UNITS[WORKLOADS[name].figure][0]}", loc="left", fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(docs / "benchmarks.png", dpi=100)
