"""Which sides of a workload run, and how many times."""

import json
from typing import Any

from shell import Failed
from standings import Results, Standings
from workloads import WORKLOADS, Side

FAILURES = 2
"""After this many, a side's other seeds are left out."""


def measure(
    name: str,
    results: Results,
    most_seeds: int | None = None,
    without: tuple[str, ...] = (),
    only: tuple[str, ...] = ("",),
) -> dict[str, Any]:
    """The sides alternate, so that drift hits them alike.

    A side runs if its name starts with one of `only`, and with none of `without`.
    """
    workload, rivals = WORKLOADS[name], rivals_of(name, results)
    sides = {
        side: run
        for side, run in (workload.sides | rivals).items()
        if side.startswith(only) and not side.startswith(without)
    }
    runs: dict[str, list[Any]] = {side: [] for side in sides}
    result = {"runs": runs} | ({"rivals": list(rivals)} if rivals else {})
    for seed in range(workload.seeds)[:most_seeds]:
        for side, run in sides.items():
            if sum("failed" in x for x in runs[side]) < FAILURES:
                runs[side].append(attempt(run, seed, workload.timeout))
                print(f"{name}, {side}, seed {seed}: {runs[side][-1]}", flush=True)
        if seed == 0:
            # A peer that failed is not known to be slow, so it stays in.
            standings = Standings(name, {name: result})
            slower = set(standings.peers) - set(standings.contenders())
            sides = {s: run for s, run in sides.items() if s not in {*slower, *workload.once}}
    return result


def rivals_of(name: str, results: Results) -> dict[str, Side]:
    """All of the candidates, if their source has no stored result to choose by."""
    if not (rivals := WORKLOADS[name].rivals):
        return {}
    fastest = Standings(rivals.source, results).contenders()
    return {s: run for s, run in rivals.candidates.items() if s in fastest} or rivals.candidates


def attempt(run: Side, seed: int, timeout: float) -> dict[str, Any]:
    try:
        return json.loads(json.dumps(run(seed, timeout)), parse_float=lambda x: round(float(x), 2))
    except Failed as error:
        return {"failed": str(error)}
