"""The Markdown for each workload's result, and the losses that it shows."""

import math
import statistics
from dataclasses import dataclass, field
from typing import Any

import figures
from standings import Standings
from workloads import LAYOUTS, TASKS

RPC_RATIO, REPLAY_RATIO, ATARI_BYTES = 1.5, 2.0, 7500


@dataclass
class Section:
    blocks: list[str] = field(default_factory=list)
    losses: list[str] = field(default_factory=list)

    def table(self, header: list[str], rows: list[list[str]]) -> None:
        rule = ["---", *["---:"] * (len(header) - 1)]
        self.blocks.append("\n".join(f"| {' | '.join(row)} |" for row in [header, rule, *rows]))

    def targets(self, verdicts: list[tuple[str, str, str, bool]]) -> None:
        """Each is `must` or `aim`, what it asks, what was measured, and whether that meets it."""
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
    return [median, "-" if low == "never" else f"{low} to {high}"]


def typical(runs: list[Any], figure: str, digits: int = 0) -> str:
    values = [run.get(figure) for run in runs]
    return "-" if None in values else number(statistics.median(values), digits)


def interval(runs: list[Any], figure: str) -> str:
    mean, half = figures.interval([run[figure] for run in runs])
    return f"{mean:,.0f}" + f" ± {half:,.0f}" * (len(runs) > 1)


def speed(standings: Standings) -> Section:
    section, rows = Section(), []
    for side, runs in standings.runs.items():
        rows.append([side, *spread(runs, "steps_per_second"), number(standings.ratio(side), 2)])
        rows[-1] += [typical(runs, "start_up", 1), typical(runs, "megabytes")]
        rows[-1] += [typical(runs, "steps"), typical(runs, "return_mean")]
    header = ["side", "steps/s", "range", "ratio", "start-up, s", "memory, MB", "steps", "return"]
    section.table(header, rows)
    _judge(standings, section)
    _compare(standings, section, "start_up", "its first update comes after {:,.1f} s")
    _compare(standings, section, "megabytes", "it holds {:,.0f} MB")
    return section


def solve(standings: Standings) -> Section:
    section, times, scores = Section(), [], []
    for side, runs in standings.runs.items():
        solved = f"{sum(run['solved'] is not None for run in runs)} of {len(runs)}"
        times.append([side, *spread(runs, "solved", 1), number(standings.ratio(side), 2), solved])
    for side, runs in standings.scored.items():
        scores.append([side, interval(runs, "return_mean"), interval(runs, "return_over_run")])
    section.table(["side", "seconds to solve", "range", "ratio", "seeds solved"], times)
    _judge(standings, section)
    section.table(["side", "return at the end", "mean return over the run"], scores)
    for figure, what in (("return_mean", "at the end"), ("return_over_run", "over the run")):
        means = {s: statistics.fmean(x[figure] for x in xs) for s, xs in standings.scored.items()}
        own = means.get(standings.ours, math.inf)
        if ahead := [f"{_name(s)} {x:,.0f}" for s, x in means.items() if round(x) > own + 0.5]:
            section.losses.append(f"the return {what} is {own:,.0f}, against {', '.join(ahead)}.")
    section.blocks.append("![Returns against steps and wall time](benchmarks-ppo-solve.png)")
    return section


def lag(standings: Standings) -> Section:
    section, rows = Section(), []
    for side, runs in standings.runs.items():
        rows.append(
            [f"`{side}`", typical(runs, "policy_lag", 1), typical(runs, "steps_per_second")]
        )
        rows[-1] += [interval(runs, "return_mean"), interval(runs, "return_over_run")]
    header = ["setting", "mean lag", "steps/s", "return at the end", "mean return over the run"]
    section.table(header, rows)
    section.blocks.append("![Returns for each bound on the lag](benchmarks-lag.png)")
    return section


def scaling(standings: Standings) -> Section:
    section, rows = Section(), []
    for layout in LAYOUTS:
        if runs := standings.runs.get(str(layout)):
            rows.append([*map(str, layout), *spread(runs, "steps_per_second")])
            rows[-1].append(typical(runs, "megabytes"))
    section.table(["env", "processes", "Loops in each", "steps/s", "range", "memory, MB"], rows)
    section.blocks.append("![Speed against Loops and processes](benchmarks-scaling.png)")
    return section


def scores(standings: Standings) -> Section:
    section, rows = Section(), []
    for task in TASKS[standings.name]:
        runs = standings.runs.get(str(task))
        own = interval(runs, "evaluation") if runs else "not run"
        rows.append([str(task), f"{task.steps:,}", own, f"{task.zoo:,}", task.others])
        if runs and round(statistics.fmean(run["evaluation"] for run in runs)) < task.zoo:
            section.losses.append(
                f"{task} scores {own} after {task.steps:,} steps, against the Zoo's {task.zoo:,}."
            )
    section.table(["task", "steps", "asyncrl", "RL Baselines3 Zoo", "others"], rows)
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
        rows.append([payload, *_medians(trips), spread, *_medians(rates)])
        wanted = f"a round trip ({payload}) within {RPC_RATIO} times the bare one"
        verdicts.append(("must", wanted, number(ratio, 2), ratio <= RPC_RATIO))
    heads = ["payload", "round trip, µs", "bare", "ratio", "range", "calls/s", "bare", "ratio"]
    section.table(heads, rows)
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
    for kind, target in (("must", standings.workload.must), ("aim", standings.workload.aim)):
        ratio, met = standings.meets(target)
        measured = "unknown" if ratio is None else number(ratio, 2)
        verdicts.append((kind, f"{bound} {target.ratio:g} times {target.of}", measured, met))
    section.targets(verdicts)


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
