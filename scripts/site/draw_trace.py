"""Draws the start of a file from `asyncrl trace` as a picture, for the docs.

python scripts/site/draw_trace.py trace.json docs/overlap.png MILLISECONDS
"""

import json
import sys
from collections import defaultdict
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.patches import Patch

SHOWN = {
    ("stage", "update"): ("update", "C2"),
    ("thread", "act"): ("forward pass", "C1"),
    ("work", "env"): ("env step", "C0"),
    ("work", "rpc"): ("RPC", "C3"),
}
"""The label and the colour of the spans that are drawn, by their track and their name."""


def main(trace: str, output: str, milliseconds: str) -> None:
    events = json.loads(Path(trace).read_text())["traceEvents"]
    names = {x["tid"]: x["args"]["name"] for x in events if x["ph"] == "M"}
    rows = defaultdict(list)
    for x in events:
        if x["ph"] == "X" and (style := SHOWN.get((names[x["tid"]], x["name"]))):
            rows[names[x["pid"]].split()[0]].append(((x["ts"] / 1e3, x["dur"] / 1e3), style[1]))

    figure = Figure(figsize=(8, 2.6), layout="constrained")
    axes = figure.subplots()
    for y, row in enumerate(rows.values()):
        bars, colours = zip(*row, strict=True)
        axes.broken_barh(bars, (y - 0.4, 0.8), facecolor=colours, linewidth=0, snap=False)
    axes.set_yticks(range(len(rows)), list(rows))
    axes.set(xlim=(0, float(milliseconds)), ylim=(len(rows) - 0.4, -0.6), xlabel="milliseconds")
    legend = [Patch(color=colour, label=label) for label, colour in SHOWN.values()]
    figure.legend(handles=legend, loc="outside upper center", ncols=len(legend), frameon=False)
    figure.savefig(output, dpi=110)


if __name__ == "__main__":
    main(*sys.argv[1:])
