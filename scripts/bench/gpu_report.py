"""The results of the workloads on a GPU, which are written as they come."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import figures
from sides import PEERS
from standings import Results, Standings
from tables import number, table
from workloads import ENVS_ALONE, STOCK, SUBCLASS, WORKLOADS, Target

from asyncrl.runs.files import replacing

NOT_RUN = "not run: "
_HEADER = ["workload", "side", "steps/s", "range", "turns", "timed, s", "warm-up, s", "CUDA graphs"]


class Report:
    """bench.json has the form of docs/benchmarks.json."""

    def __init__(self, folder: Path, names: Iterable[str], machine: str, rehearsal: bool) -> None:
        self._folder, self._machine, self._rehearsal = folder, machine, rehearsal
        about = {"machine": machine} | ({"rehearsal": True} if rehearsal else {})
        self._results: Results = {
            name: about | {"runs": {side: [] for side in WORKLOADS[name].sides}} for name in names
        }
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "bench.log").write_text("")
        self._write()

    def add(self, name: str, side: str, run: dict[str, Any]) -> None:
        run = {key: round(x, 2) if isinstance(x, float) else x for key, x in run.items()}
        self._results[name]["runs"][side].append(run)
        self._write()
        print(f"{name}, {side}: {run}", flush=True)

    def log(self, name: str, side: str, output: str) -> None:
        with (self._folder / "bench.log").open("a") as file:
            file.write(f"==== {name}, {side}\n{output}\n")

    def is_sound(self, name: str, side: str) -> bool:
        """Whether the side has a figure, and has not failed."""
        standings = Standings(name, self._results)
        reasons = standings.failures.get(side, [])
        return side in standings.runs and all(x.startswith(NOT_RUN) for x in reasons)

    def text(self) -> str:
        races = [Standings(name, self._results) for name in self._results]
        rows = [_row(x, side) for x in races for side in x.runs]
        notes = [f"- `{x.name}`, {note}." for x in races for note in (*_verdicts(x), *_gaps(x))]
        kind = "A rehearsal, whose figures mean nothing," if self._rehearsal else "Measured"
        return "\n".join([table(_HEADER, rows), "", *notes, "", f"{kind} on {self._machine}.", ""])

    def _write(self) -> None:
        texts = {"bench.json": json.dumps(self._results, indent=1) + "\n", "bench.md": self.text()}
        for name, text in texts.items():
            with replacing(self._folder / name) as file:
                file.write(text.encode())


def _row(standings: Standings, side: str) -> list[str]:
    runs = standings.runs[side]
    median, low, high = map(number, figures.spread(runs, "steps_per_second"))
    seconds = [number(standings.median(side, x)) for x in ("timed", "warm_up")]
    graphs = {None: "", True: "yes", False: "no"}[runs[-1].get("cuda_graphs")]
    return [
        f"`{standings.name}`",
        side,
        median,
        f"{low} to {high}",
        str(len(runs)),
        *seconds,
        graphs,
    ]


def _verdicts(standings: Standings) -> list[str]:
    workload, verdicts = standings.workload, []
    absent = [x for x in workload.sides if x in PEERS and x not in standings.runs]
    for side in SUBCLASS, STOCK:
        if (ratio := standings.ratio(side, workload.must.of)) is not None:
            text = f"{side}: {ratio:.2f} times {standings.fastest(workload.must.of)}"
            if (share := standings.ratio(side, ENVS_ALONE)) is not None:
                text += f", and {share:.0%} of {ENVS_ALONE}"
            must, aim = (
                _verdict(standings, x, side, absent) for x in (workload.must, workload.aim)
            )
            verdicts.append(f"{text}. The must of {must}, and the aim of {aim}")
    return verdicts


def _verdict(standings: Standings, target: Target, side: str, absent: list[str]) -> str:
    if not standings.meets(target, side)[1]:
        return f"{target.ratio:g} is **missed**"
    return f"{target.ratio:g} is " + (f"open without {' and '.join(absent)}" if absent else "met")


def _gaps(standings: Standings) -> list[str]:
    gaps = [f"{side}: {why}" for side, reasons in standings.failures.items() for why in reasons]
    return gaps + [f"{side}: not timed" for side, x in standings.result["runs"].items() if not x]
