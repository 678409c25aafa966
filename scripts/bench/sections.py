"""The Markdown for each workload's result, and the losses that it shows."""

import math
import statistics
from dataclasses import dataclass, field
from typing import Any

import figures
from standings import Standings
from workloads import LAYOUTS, MEMORY, SB3, STOCK, SUBCLASS, TASKS, WORKLOADS, memory_side

RPC_RATIO, REPLAY_RATIO, ATARI_BYTES = 1.5, 2.0, 7500
SUBCLASS_GAP = 0.05


@dataclass
class Section:
    blocks: list[str] = field(default_factory=list)
    losses: list[str] = field(default_factory=list)

    def table(self, header: list[str], rows: list[list[str]]) -> None:
        rule = ["---", *["---:"] * (len(header) - 1)]
        self.blocks.append("\n".join(f"| {' | '.join(row)} |" for row in [header, rule, *rows]))

    def targets(self, verdicts: list[tuple[str, str, str, bool]]) -> None:
        """Each is its kind, what it asks, what was measured, and whether that meets it."""
        rows = []
        for kind, wanted, measured, met in verdicts:
            rows.append([f"{kind}: {wanted}", measured, "met" if met else "**not met**"])
            if not met:
                self.losses.append(f"the {kind} is {wanted}, and the result is {measured}.")
        self.table(["target", "measured", "verdict"], rows)


def number(value: float | None, digits: int = 0) -> str:
    return "-" if value is None else "never" if value == math.inf else f"{value:,.{digits}f}"


def spread(runs: list[Any], figure: str, digits: int = 0) -> list[str]:
    median, low, high = (number(x, digits) for x in figures.spread(runs, figure))
    return [median, "-" if low == "never" or len(runs) == 1 else f"{low} to {high}"]


def typical(runs: list[Any], figure: str, digits: int = 0) -> str:
    values = [run.get(figure) for run in runs]
    return "-" if None in values else number(statistics.median(values), digits)


def interval(runs: list[Any], figure: str) -> str:
    mean, half = figures.interval([run[figure] for run in runs])
    return f"{mean:,.0f}" + f" ± {half:,.0f}" * (len(runs) > 1)


def compiled(runs: list[Any]) -> str:
    if "compiled" not in runs[0]:
        return "-"
    count = sum(run["compiled"] for run in runs)
    return {0: "no", len(runs): "yes"}.get(count, f"{count} of {len(runs)}")


def speed(standings: Standings) -> Section:
    section, rows = Section(), []
    for side, runs in standings.runs.items():
        row = [side, str(len(runs)), *spread(runs, "steps_per_second")]
        row += [number(standings.ratio(side), 2)]
        row += spread(runs, "warm_up", 1) if "warm_up" in runs[0] else ["-", "-"]
        row += [compiled(runs), *(typical(runs, x) for x in ("megabytes", "steps", "return_mean"))]
        rows.append(row)
    header = ["side", "runs", "steps/s", "range", "ratio", "warm-up, s", "range", "compiled"]
    section.table([*header, "memory, MB", "steps", "return"], rows)
    _judge(standings, section)
    _compare(standings, section, "warm_up", "its warm-up takes {:,.1f} s")
    _compare(standings, section, "megabytes", "it holds {:,.0f} MB")
    return section


def memory(standings: Standings) -> Section:
    section, rows, verdicts, aim = Section(), [], [], standings.workload.aim
    for name in MEMORY:
        source = Standings(name, standings.results)
        theirs = source.runs.get(source.fastest(SB3), [])
        base = figures.spread(theirs, "megabytes")[0] if theirs else None
        for setting in (False, True):
            extra = standings.runs.get(memory_side(name, setting), [])
            runs = source.own_runs(setting) or [x for x in extra if x["compiled"] == setting]
            ratio = figures.spread(runs, "megabytes")[0] / base if runs and base else None
            side = f"`compile={str(setting).lower()}`"
            own = spread(runs, "megabytes") if runs else ["-", "-"]
            rows.append([f"`{name}`", f"asyncrl, {side}", str(len(runs)), *own, number(ratio, 2)])
            wanted = f"at most {aim.ratio:g} times {aim.of} on `{name}` with {side}"
            verdicts.append(("aim", wanted, _measured(ratio), bool(ratio and ratio <= aim.ratio)))
        if theirs:
            rows.append([f"`{name}`", SB3, str(len(theirs)), *spread(theirs, "megabytes"), "1.00"])
    section.table(["workload", "side", "runs", "memory, MB", "range", "ratio"], rows)
    section.targets(verdicts)
    return section


def solve(standings: Standings) -> Section:
    section, times, scores = Section(), [], []
    for side, runs in standings.runs.items():
        solved = f"{sum(run['solved'] is not None for run in runs)} of {len(runs)}"
        times.append([side, str(len(runs)), *spread(runs, "solved", 1)])
        times[-1] += [number(standings.ratio(side), 2), solved, compiled(runs)]
    for side, runs in standings.scored.items():
        scores.append([side, str(len(runs))])
        scores[-1] += [interval(runs, "return_mean"), interval(runs, "return_over_run")]
    header = ["side", "runs", "seconds to solve", "range", "ratio", "seeds solved", "compiled"]
    section.table(header, times)
    _judge(standings, section)
    section.table(["side", "runs", "return at the end", "mean return over the run"], scores)
    for figure, what in (("return_mean", "at the end"), ("return_over_run", "over the run")):
        means = {s: statistics.fmean(x[figure] for x in xs) for s, xs in standings.scored.items()}
        own = means.get(standings.ours, math.inf)
        peers = {side: mean for side, mean in means.items() if side in standings.peers}
        if ahead := [f"{_name(s)} {x:,.0f}" for s, x in peers.items() if round(x) > own + 0.5]:
            section.losses.append(f"the return {what} is {own:,.0f}, against {', '.join(ahead)}.")
    section.blocks.append("![Returns against steps and wall time](benchmarks-ppo-solve.png)")
    return section


def lag(standings: Standings) -> Section:
    section, rows = Section(), []
    for side, runs in standings.runs.items():
        rows.append([f"`{side}`", str(len(runs)), typical(runs, "policy_lag", 1)])
        rows[-1] += [typical(runs, "steps_per_second")]
        rows[-1] += [interval(runs, "return_mean"), interval(runs, "return_over_run")]
    header = ["setting", "runs", "mean lag", "steps/s", "return at the end"]
    section.table([*header, "mean return over the run"], rows)
    section.blocks.append("![Returns for each bound on the lag](benchmarks-lag.png)")
    return section


def scaling(standings: Standings) -> Section:
    section, rows = Section(), []
    for layout in LAYOUTS:
        if runs := standings.runs.get(str(layout)):
            rows.append([*map(str, layout), str(len(runs)), *spread(runs, "steps_per_second")])
            rows[-1].append(typical(runs, "megabytes"))
    header = ["env", "processes", "Loops in each", "runs", "steps/s", "range", "memory, MB"]
    section.table(header, rows)
    section.blocks.append("![Speed against Loops and processes](benchmarks-scaling.png)")
    return section


def scores(standings: Standings) -> Section:
    section, rows = Section(), []
    for task in TASKS[standings.name]:
        runs = standings.runs.get(str(task))
        own = interval(runs, "evaluation") if runs else "not run"
        rows.append([str(task), f"{task.steps:,}", str(len(runs or [])), own])
        rows[-1] += [f"{task.zoo:,}", task.others]
        if runs and round(statistics.fmean(run["evaluation"] for run in runs)) < task.zoo:
            section.losses.append(
                f"{task} scores {own} after {task.steps:,} steps, against the Zoo's {task.zoo:,}."
            )
    section.table(["task", "steps", "runs", "asyncrl", "RL Baselines3 Zoo", "others"], rows)
    return section


def rpc(standings: Standings) -> Section:
    section, rows, verdicts = Section(), [], []
    runs = standings.runs["asyncrl"]
    for payload in runs[0]:
        trips, rates = (
            [(run[payload]["asyncrl"][figure], run[payload]["bare"][figure]) for run in runs]
            for figure in ("round_trip_us", "calls_per_second")
        )
        ratios = [ours / bare for ours, bare in trips]
        ratio, spread = statistics.median(ratios), f"{min(ratios):.2f} to {max(ratios):.2f}"
        rows.append([payload, str(len(runs)), *_medians(trips), spread, *_medians(rates)])
        wanted = f"a round trip ({payload}) within {RPC_RATIO} times the bare one"
        verdicts.append(("must", wanted, number(ratio, 2), ratio <= RPC_RATIO))
    header = ["payload", "runs", "round trip, µs", "bare", "ratio", "range"]
    section.table([*header, "calls/s", "bare", "ratio"], rows)
    section.targets(verdicts)
    return section


def replay(standings: Standings) -> Section:
    section, run = Section(), standings.runs["asyncrl"][0]
    times, size = run["microseconds"], run["bytes_per_atari_step"]
    rows = [[call, number(a), number(b), number(b / a, 2)] for call, (a, b) in times.items()]
    section.table(["call", "µs at 100,000 steps", "µs at 1,000,000", "ratio"], rows)
    worst = max(large / small for small, large in times.values())
    section.targets(
        [
            ("must", f"every ratio under {REPLAY_RATIO:g}", number(worst, 2), worst < REPLAY_RATIO),
            ("must", f"under {ATARI_BYTES:,} bytes a step", number(size), size < ATARI_BYTES),
        ]
    )
    return section


def _medians(pairs: list[tuple[float, float]]) -> list[str]:
    """Of each side, and of the ratios within a run."""
    sides = [number(statistics.median(side)) for side in zip(*pairs, strict=True)]
    return [*sides, number(statistics.median(ours / bare for ours, bare in pairs), 2)]


def _judge(standings: Standings, section: Section) -> None:
    bound, verdicts = "at most" if standings.less_is_better else "at least", []
    must, aim = standings.workload.must, standings.workload.aim
    for kind, target, side in (
        ("must for the subclass", must, SUBCLASS),
        ("must for stock", must, STOCK),
        ("aim for the subclass", aim, SUBCLASS),
    ):
        ratio, met = standings.meets(target, side)
        of = f"its rate on `{target.of}`" if target.of in WORKLOADS else target.of
        verdicts.append((kind, f"{bound} {target.ratio:.3g} times {of}", _measured(ratio), met))
    ratio, wanted = standings.ratio(SUBCLASS, STOCK), f"under {SUBCLASS_GAP:.0%} either way"
    gap = "unknown" if ratio is None else f"{ratio - 1:+.1%}"
    close = ratio is not None and abs(ratio - 1) < SUBCLASS_GAP
    section.targets([*verdicts, ("subclass's difference from stock", wanted, gap, close)])


def _measured(ratio: float | None) -> str:
    """With three digits, so that 0.986 is not shown as an aim of 0.99 that is not met."""
    return "unknown" if ratio is None else f"{ratio:#.3g}"


def _compare(standings: Standings, section: Section, cost: str, sentence: str) -> None:
    """A loss, if a peer's cost is less than ours."""
    if standings.ours in standings.runs and standings.peers:
        best = min(standings.peers, key=lambda side: standings.median(side, cost))
        own, least = standings.median(standings.ours, cost), standings.median(best, cost)
        if least < own:
            theirs = sentence[sentence.index("{") :].format(least)
            section.losses.append(f"{sentence.format(own)}, against {theirs} for {_name(best)}.")


def _name(side: str) -> str:
    return side.split(",")[0]
