"""The stored results as Markdown tables."""

import itertools
import math
import statistics

import figures
from standings import Results, Standings
from workloads import (
    ADDRESS,
    FLOAT32,
    MEMORY,
    NO_ADDRESS,
    SB3,
    STOCK,
    SUBCLASS,
    WORKLOADS,
    Target,
    memory_side,
    repeating_side,
)

RPC_RATIO, REPLAY_RATIO, ATARI_BYTES, FEATURE_RATIO = 1.5, 2.0, 7500, 0.9
MEMORY_RATIO = 2

Row = list[str]


def speeds(results: Results) -> str:
    header = ["workload", "subclass", "stock", "compared with", "ratio", "must", "aim"]
    races = [Standings(name, results) for name, x in WORKLOADS.items() if x.must]
    run = [x for x in races if {SUBCLASS, STOCK} <= x.runs.keys()]
    rows = [row for x in run for row in (_race(x), *_in_float32(x), *_beside(x))]
    lacking = ", ".join(f"`{name}`" for name in WORKLOADS if name not in results)
    notes = [f"Not run: {lacking}."] * bool(lacking)
    notes += [
        f"Failed in `{x.name}`: {side}, `{reasons[-1].replace('`', '')}`."
        for x in races
        for side, reasons in x.failures.items()
    ]
    for machine in sorted({x["machine"] for x in results.values()}):
        names = ", ".join(f"`{name}`" for name, x in results.items() if x["machine"] == machine)
        notes.append(f"Measured on {machine}: {names}.")
    return table([*header, "warm-up, s"], rows) + "\n\n" + " ".join(notes)


def costs(results: Results) -> str:
    rows = [*_repeating(results), *_address(results), *_memory(results), *_replay(results)]
    rows += _rpc(results, "rpc")
    header = ["what", "asyncrl", "compared with", "ratio", "target"]
    return table(header, rows + _rpc(results, "rpc-moolib"))


def table(header: Row, rows: list[Row]) -> str:
    lines = [f"| {' | '.join(row)} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def number(value: float | None, digits: int = 0) -> str:
    return "-" if value is None else "never" if value == math.inf else f"{value:,.{digits}f}"


def _race(standings: Standings) -> Row:
    must, aim = standings.must, standings.workload.aim
    digits = int(standings.median(STOCK) < 1000)
    peer = None if must.value else standings.fastest(must.of)
    other = f"{peer.split(',')[0]}, {number(standings.median(peer), digits)}" if peer else must.of
    own = [number(standings.median(side), digits) for side in (SUBCLASS, STOCK)]
    if gap := standings.ratio(SUBCLASS, STOCK):
        own[0] += f" ({gap - 1:+.0%})"
    ratio = number(standings.meets(must, SUBCLASS)[0], 2)
    starts = [figures.spread(standings.runs[x], "warm_up")[0] for x in (SUBCLASS, peer) if x]
    reached, met = standings.meets(aim, SUBCLASS)
    aimed = _verdict(aim.ratio, met) + f" ({number(reached, 2)})" * (aim.of != must.of)
    needed = _verdict(must.ratio, _both_meet(standings, must))
    return [
        f"`{standings.name}`",
        *own,
        other,
        ratio,
        needed,
        aimed,
        ", ".join(map(number, starts)),
    ]


def _in_float32(standings: Standings) -> list[Row]:
    if FLOAT32 not in standings.runs:
        return []
    must, own = standings.workload.must, standings.median(FLOAT32)
    ratio, met = standings.meets(must, FLOAT32)
    cells = [number(own, int(own < 1000)), "", "", number(ratio, 2), _verdict(must.ratio, met)]
    return [[f"`{standings.name}`, float32", *cells, "", ""]]


def _beside(standings: Standings) -> list[Row]:
    rows, must = [], standings.must
    for side in standings.workload.beside:
        if side in standings.runs:
            name = f"`{standings.name}`, {side.removeprefix('asyncrl, ').split(',')[0]}"
            ratio = number(standings.meets(must, side)[0], 2)
            rows.append([name, number(standings.median(side)), "", "", ratio, "", "", ""])
    return rows


def _both_meet(standings: Standings, target: Target) -> bool:
    return all(standings.meets(target, side)[1] for side in (SUBCLASS, STOCK))


def _verdict(target: float, met: bool) -> str:
    return f"{target:,.4g}" + ("" if met else " **missed**")


def _repeating(results: Results) -> list[Row]:
    rows, standings = [], Standings("repeatable", results)
    for name in MEMORY:
        on, off = (repeating_side(name, x) for x in (True, False))
        rows += _with_and_without(standings, on, off, f"`{name}`, repeatable, steps/s")
    return rows


def _address(results: Results) -> list[Row]:
    what = "`grpo`, through the address, tokens/s"
    return _with_and_without(Standings("grpo-address", results), ADDRESS, NO_ADDRESS, what)


def _with_and_without(standings: Standings, side: str, plain: str, what: str) -> list[Row]:
    """The ratio is the median of those of neighbouring runs, which drift hits alike."""
    on, off = ([x["steps_per_second"] for x in standings.runs.get(y, [])] for y in (side, plain))
    if not (on and off):
        return []
    ratio = statistics.median(a / b for a, b in zip(on, off, strict=False))
    own, other = (number(statistics.median(x)) for x in (on, off))
    verdict = _verdict(FEATURE_RATIO, ratio >= FEATURE_RATIO)
    return [[what, own, f"not, {other}", number(ratio, 2), verdict]]


def _memory(results: Results) -> list[Row]:
    rows, runs = [], Standings("memory", results).runs
    for name, compiled in itertools.product(MEMORY, (False, True)):
        if (own := runs.get(memory_side(name, compiled))) and (peer := runs.get(f"{SB3}, {name}")):
            what = f"`{name}`, {'compiled' if compiled else 'eager'}, MB"
            held, base = own[0]["megabytes"], peer[0]["megabytes"]
            rows.append(_compared(what, held, SB3, base, MEMORY_RATIO))
            if compiled and (peak := own[0].get("peak_megabytes")):
                rows.append([f"`{name}`, while compiling, MB", number(peak), "", "", ""])
    return rows


def _replay(results: Results) -> list[Row]:
    rows = []
    for run in Standings("replay", results).runs.get("asyncrl", []):
        for call, (small, large) in run["microseconds"].items():
            rows.append(_compared(f"replay of 1M: {call}, µs", large, "100k", small, REPLAY_RATIO))
        size = run["bytes_per_atari_step"]
        verdict = _verdict(ATARI_BYTES, size < ATARI_BYTES)
        rows.append(["replay, bytes a Pong step", number(size), "", "", verdict])
    return rows


def _rpc(results: Results, name: str) -> list[Row]:
    rows, runs = [], Standings(name, results).runs.get("asyncrl", [{}])
    for payload in runs[0]:
        trips = [[run[payload][x]["round_trip_us"] for x in ("asyncrl", "bare")] for run in runs]
        ratio = statistics.median(own / bare for own, bare in trips)
        own, bare = (number(statistics.median(x)) for x in zip(*trips, strict=True))
        verdict = _verdict(RPC_RATIO, ratio <= RPC_RATIO)
        rows.append([f"`{name}`, {payload}, µs", own, f"bare, {bare}", number(ratio, 2), verdict])
    return rows


def _compared(what: str, own: float, other: str, base: float, most: float) -> Row:
    ratio = own / base
    return [
        what,
        number(own),
        f"{other}, {number(base)}",
        number(ratio, 2),
        _verdict(most, ratio <= most),
    ]
