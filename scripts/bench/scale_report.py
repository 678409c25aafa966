"""Writes the tables of sizing.md from sizing.json, which `scale.py` has written.

python scripts/bench/scale_report.py docs
"""

import sys
from pathlib import Path

import msgspec
from report import fill
from scale_cases import (
    ACTORS,
    ALGORITHMS,
    CASES,
    GRID,
    HOSTS,
    RANKS,
    RATE,
    SERVERS,
    SHARDS,
    STEADY,
    Case,
    Cost,
    Result,
)
from scale_estimate import estimate
from tables import number, table

MUST = 0.9
"""The share of the ideal rate that a run must reach."""
QUIET = 0.2
"""With more cores than this in use by other programs, a rate says little."""

Results = dict[str, Result]


def write(results: Results, docs: Path) -> None:
    fill(
        docs / "sizing.md",
        rates=rates(results),
        costs=costs(results),
        weights=weights(results),
        splits=splits(results),
        estimate=table(["need", "measured cost", "estimate"], estimate(results)),
    )


def rates(results: Results) -> str:
    rows = [
        [algo.upper(), str(hosts), *(_rate(results[Case(algo, x, hosts).name]) for x in ACTORS)]
        for algo in ALGORITHMS
        for hosts in HOSTS
    ]
    each = [results[case.name] for case in GRID]
    reached = sum(x.steps_per_second >= MUST * RATE and _is_steady(x) for x in each)
    notes = [f"{reached} of the {len(each)} runs were steady at {MUST:.0%} of the ideal or more."]
    if not all(map(_is_steady, each)):
        notes.append("In those marked *, the queue of fragments was filling or draining.")
    for algo in ALGORITHMS:
        returns = [results[case.name].return_mean for case in GRID if case.algo == algo]
        notes.append(f"{algo.upper()} ended with returns of {_span(returns, 1)}.")
    notes.append(f"Measured on {' and '.join(sorted({x.machine for x in each}))}.")
    if (load := max(x.load for x in each)) > QUIET:
        notes.append(f"Other programs used up to {load:.1f} of the cores meanwhile.")
    if all(x.delayed for x in each):
        notes.append("A round trip between hosts took 1 ms.")
    else:
        notes.append("The kernel had no netem, so **there was no delay between the hosts**.")
    header = ["algorithm", "hosts", *(f"{x} actors" for x in ACTORS)]
    return table(header, rows) + "\n\n" + " ".join(notes)


def costs(results: Results) -> str:
    rows = []
    for case in GRID:
        result = results[case.name]
        (name, busiest), *others = sorted(result.costs.items(), key=lambda item: -item[1].cpu)
        rows.append(
            [
                *(case.algo.upper(), str(case.hosts), str(case.actors), name, number(busiest.cpu)),
                *_apart_from_work(busiest, result),
                ", ".join(f"{other} {number(cost.cpu)}" for other, cost in others[:2]),
            ]
        )
    header = ["algorithm", "hosts", "actors", "busiest", "CPU, µs", "without updates, µs"]
    return table([*header, "in, KB", "out, KB", "calls", "next busiest, µs"], rows)


def weights(results: Results) -> str:
    rows = []
    for hosts in HOSTS[1:]:
        for actors in ACTORS:
            each = [results[Case(algo, actors, hosts).name] for algo in ALGORITHMS]
            others = [link for x in each for link in x.links[1:]]
            rows.append(
                [
                    *(str(hosts), str(actors)),
                    _span([x.relayed / 1e6 for x in others], 2),
                    _span([x.received / 1e6 for x in others], 2),
                    _span([x.links[0].sent / x.model_bytes for x in each], 1),
                ]
            )
    header = ["hosts", "actors", "into a relay, MB", "into its host's interface, MB"]
    return table([*header, "out of the learner's interface, in models"], rows)


def splits(results: Results) -> str:
    rows = []
    for changed in RANKS, SHARDS, SERVERS:
        for case in Case(changed.algo, changed.actors, changed.hosts), changed:
            result = results[case.name]
            label = (
                f"`{case.change}`" if case.change else f"{case.algo.upper()}, hosts: {case.hosts}"
            )
            for name, cost in sorted(result.costs.items()):
                if name.startswith(("learner", "replay", "model-server")):
                    rows.append([label, name, number(cost.cpu), *_apart_from_work(cost, result)])
                    label = ""
    header = ["run", "part", "CPU, µs", "without updates or passes, µs"]
    return table([*header, "in, KB", "out, KB", "calls"], rows)


def _apart_from_work(cost: Cost, result: Result) -> list[str]:
    """What comes in is for each step that the actors took, since some may still be queued."""
    return [
        number(cost.cpu - cost.work),
        number(cost.received / result.collected / 1e3, 1),
        number(cost.sent / 1e3, 1),
        number(cost.calls / result.collected, 2),
    ]


def _is_steady(result: Result) -> bool:
    return abs(result.collected - 1) <= STEADY


def _rate(result: Result) -> str:
    return f"{result.steps_per_second / RATE:.0%}" + ("" if _is_steady(result) else "*")


def _span(values: list[float], digits: int) -> str:
    return " to ".join(dict.fromkeys(number(x, digits) for x in (min(values), max(values))))


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    stored = msgspec.json.decode((folder / "sizing.json").read_bytes(), type=Results)
    if missing := [case.name for case in CASES if case.name not in stored]:
        sys.exit(f"sizing.json lacks {', '.join(missing)}. Run scripts/bench/scale.py.")
    write(stored, folder)
