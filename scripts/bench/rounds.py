"""Which sides of a workload run, and how many times."""

import json
from typing import Any

from shell import Failed
from standings import Results, Standings
from workloads import MEMORY, WORKLOADS, Side, memory_side

FAILURES = 2
"""After this many, a side's other seeds are left out."""


def measure(
    name: str, results: Results, most_seeds: int | None = None, without: tuple[str, ...] = ()
) -> dict[str, Any]:
    """The sides alternate, so that drift hits them alike. `without` names peers to leave out."""
    workload, rivals = WORKLOADS[name], rivals_of(name, results)
    sides = unmeasured_memory(results) if name == "memory" else workload.sides | rivals
    sides = {side: run for side, run in sides.items() if not side.startswith(without)}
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


def unmeasured_memory(results: Results) -> dict[str, Side]:
    """The settings of `compile` that the speed workloads' own runs have not covered."""
    wanted = [
        memory_side(source, compiled)
        for source in MEMORY
        for compiled in (False, True)
        if not Standings(source, results).own_runs(compiled)
    ]
    return {side: WORKLOADS["memory"].sides[side] for side in wanted}


def attempt(run: Side, seed: int, timeout: float) -> dict[str, Any]:
    try:
        return json.loads(json.dumps(run(seed, timeout)), parse_float=lambda x: round(float(x), 2))
    except Failed as error:
        return {"failed": str(error)}
