"""Writes the stored results into benchmarks.md, each between `<!-- NAME -->` and `<!-- end -->`.

python scripts/bench/report.py docs
"""

import json
import re
import sys
from pathlib import Path

import matplotlib
import plots
import sections
from sections import Section
from standings import Results, Standings
from workloads import TASKS, WORKLOADS

SECTIONS = {
    "ppo-solve": sections.solve,
    "memory": sections.memory,
    "lag": sections.lag,
    "scaling": sections.scaling,
    "replay": sections.replay,
    "rpc": sections.rpc,
    "rpc-moolib": sections.rpc,
    **dict.fromkeys(TASKS, sections.scores),
}
PLOTS = {"ppo-solve": plots.curves, "lag": plots.curves, "scaling": plots.scaling}
STYLE = {"axes.spines.top": False, "axes.spines.right": False, "savefig.dpi": 100}


def write(results: Results, docs: Path) -> None:
    everything = [Standings(name, results) for name in WORKLOADS]
    texts, losses = {}, []
    for standings in everything:
        name, section = standings.name, describe(standings)
        texts[name] = "\n\n".join(section.blocks)
        losses += [f"- [`{name}`](#{name}): {loss}" for loss in section.losses]
        if name in PLOTS and standings.runs:
            PLOTS[name](standings).savefig(docs / f"benchmarks-{name}.png")
    texts["losses"], texts["overview"] = "\n".join(losses) or "None in the stored results.", ""
    if races := [x for x in everything if x.workload.must and x.runs]:
        plots.bars(races).savefig(docs / "benchmarks.png")
        texts["overview"] = "![The medians and ranges of the tables below](benchmarks.png)"
    page = re.sub(
        r"(?s)<!-- ([\w-]+) -->.*?<!-- end -->",
        lambda match: f"<!-- {match[1]} -->\n\n{texts[match[1]]}\n\n<!-- end -->",
        (docs / "benchmarks.md").read_text(),
    )
    (docs / "benchmarks.md").write_text(page)


def describe(standings: Standings) -> Section:
    name, result = standings.name, standings.result
    stored = name in standings.results
    has_table = standings.runs or name in TASKS or (name == "memory" and stored)
    section = SECTIONS.get(name, sections.speed)(standings) if has_table else Section()
    for side, reasons in standings.failures.items():
        share = f"{len(reasons)} of {len(result['runs'][side])} runs"
        section.blocks.append(f"**Failed:** {side}, in {share}: `{reasons[-1].replace('`', '')}`")
    if stored:
        section.blocks.append(f"Measured on: {result['machine']}.")
    else:
        section.blocks.append("Not run: no result is stored.")
    return section


if __name__ == "__main__":
    matplotlib.rcParams.update(STYLE)
    folder = Path(sys.argv[1])
    write(json.loads((folder / "benchmarks.json").read_text()), folder)
