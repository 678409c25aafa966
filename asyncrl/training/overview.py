"""Turns readings of a live run's parts into rates, shares and a verdict, for `asyncrl top`."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from asyncrl.launch.readings import PATIENCE, Figures, Reading, State
from asyncrl.training.limits import IDLE, find_limit

_LEARNER, _EVALUATOR = "learner", "evaluator"
_STAGE = "seconds/"
_FEW_BATCHES = 2


@dataclass
class Totals:
    """Counts since the part's process started. Parts that share a process show the same bytes and
    CPU seconds."""

    time: float | None = None
    """When the part was read, in seconds by the clock of the run folder's file system."""
    steps: int | None = None
    calls: int | None = None
    cpu_seconds: float | None = None
    sent_bytes: int | None = None
    received_bytes: int | None = None


@dataclass
class PartView:
    """One part over the last seconds. A figure that it does not have is None."""

    name: str
    host: str
    pid: int | None
    state: State
    place: str | None
    restarts: int
    steps_per_second: float | None = None
    calls_per_second: float | None = None
    calls_waiting: int | None = None
    fragments_waiting: int | None = None
    busy: float | None = None
    shares: dict[str, float] = field(default_factory=dict)
    """The share of its time in each stage. Only the learner and the actors have stages."""
    lag: float | None = None
    cpu: float | None = None
    """The cores that it uses."""
    memory_bytes: int | None = None
    totals: Totals = field(default_factory=Totals)

    @property
    def is_actor(self) -> bool:
        return self.name.startswith("actor-")


@dataclass
class Overview:
    seconds: float
    """The time over which the rates and shares were taken."""
    env_steps: int | None
    steps_per_second: float | None
    restarts: int
    """Of all parts, and of single envs."""
    limit: str
    """A key of `report.verdicts`, the name of a part, or `starting`."""
    verdict: str
    parts: list[PartView]


class _Change:
    """Two readings of one process's figures."""

    def __init__(self, first: Figures, last: Figures) -> None:
        self.first, self.last, self.seconds = first, last, last.time - first.time

    def of(self, key: str) -> float:
        return max(self.last.own.get(key, 0) - self.first.own.get(key, 0), 0)


def overview(history: Sequence[Sequence[Reading]], restarts: Mapping[str, int]) -> Overview:
    """`history` has two or more readings of the run, oldest first."""
    earlier: dict[tuple[str, int | None], list[Reading]] = {}
    for readings in history[:-1]:
        for reading in readings:
            earlier.setdefault((reading.name, reading.pid), []).append(reading)
    pids = [(x.host, x.pid) for x in history[-1] if x.pid]
    in_one_process = len(set(pids)) < len(pids)
    parts, changes = {}, {}
    for now in history[-1]:
        parts[now.name] = part = _describe(now, restarts.get(now.name, 0))
        before = earlier.get((now.name, now.pid), [])
        used = next((x.usage for x in before if x.usage), None)
        if used and now.usage:
            cpu_seconds = max(now.usage.cpu_seconds - used.cpu_seconds, 0)
            part.cpu = cpu_seconds / (now.usage.time - used.time)
        if in_one_process and now.name != _LEARNER:
            part.cpu = part.memory_bytes = None
        if now.figures and (first := _first_comparable(before, now.figures)):
            changes[now.name] = _Change(first, now.figures)
            _add_rates(part, changes[now.name], cpu_is_own=not in_one_process)
    if learner := changes.get(_LEARNER):
        for name, change in changes.items():
            parts[name].lag = _policy_lag(learner) if name == _LEARNER else _lag(change, learner)
    limit, verdict = _judge(parts, learner)
    lead = parts.get(_LEARNER)
    return Overview(
        seconds=max((x.seconds for x in changes.values()), default=0),
        env_steps=lead.totals.steps if lead else None,
        steps_per_second=lead.steps_per_second if lead else None,
        restarts=sum(restarts.values()),
        limit=limit,
        verdict=verdict,
        parts=list(parts.values()),
    )


def mean_shares(parts: Sequence[PartView]) -> dict[str, float]:
    known = [part.shares for part in parts if part.shares]
    stages = dict.fromkeys(stage for shares in known for stage in shares)
    return {x: statistics.fmean(shares.get(x, 0) for shares in known) for x in stages}


def trouble(part: PartView | Reading) -> str:
    """A sentence about a part that is not running."""
    name, host = part.name, part.host
    return {
        "starting": f"{name} is starting.",
        "blocked": f"{name} has been in one call for over {PATIENCE:g} s, at {part.place}.",
        "stopped": f"{name} has been stopped by a signal. On {host}: kill -CONT {part.pid}",
        "silent": f"{name} does not answer. Native code may be holding Python's lock in process "
        f"{part.pid} on {host}.",
        "dead": f"{name} has died.",
        "unreachable": f"{name} cannot be asked, because its launcher on {host} does not answer.",
    }[part.state]


def _first_comparable(before: Sequence[Reading], last: Figures) -> Figures | None:
    """A part has no version among its figures until it has been built, and no other count."""
    is_built = "version" in last.own
    figures = (reading.figures for reading in before if reading.figures)
    return next((x for x in figures if ("version" in x.own) == is_built), None)


def _describe(now: Reading, restarts: int) -> PartView:
    """The figures that need only one reading."""
    part = PartView(now.name, now.host, now.pid, now.state, now.place, restarts)
    if usage := now.usage:
        part.memory_bytes, part.totals.cpu_seconds = usage.memory_bytes, usage.cpu_seconds
        part.totals.time = usage.time
    if figures := now.figures:
        part.calls_waiting, part.totals.calls = figures.calls_waiting, figures.calls
        part.totals.time = figures.time
        part.totals.sent_bytes = figures.sent_bytes
        part.totals.received_bytes = figures.received_bytes
        if "steps" in figures.own:
            part.totals.steps = int(figures.own["steps"])
        if "fragments" in figures.own:
            part.fragments_waiting = int(figures.own["fragments"])
    return part


def _add_rates(part: PartView, change: _Change, cpu_is_own: bool) -> None:
    first, last = change.first, change.last
    part.calls_per_second = (last.calls - first.calls) / change.seconds
    if "steps" in first.own:
        part.steps_per_second = change.of("steps") / change.seconds
    stages = {key.removeprefix(_STAGE): change.of(key) for key in last.own if _STAGE in key}
    if total := sum(stages.values()):
        part.shares = {stage: seconds / total for stage, seconds in stages.items()}
    if part.is_actor:  # Its envs may block without using the CPU, which only its stages show.
        return
    # Its thread may wait for a device, and `async` methods use the CPU without that thread.
    on_thread = (last.busy_seconds - first.busy_seconds) / change.seconds
    part.busy = min(max(on_thread, (part.cpu or 0) if cpu_is_own else 0), 1)


def _policy_lag(learner: _Change) -> float | None:
    count = learner.of("lag_count")
    return learner.of("lag_sum") / count if count else None


def _lag(part: _Change, learner: _Change) -> float | None:
    """The versions by which a part's weights are behind. The two were read at different times."""
    if part.last.own.get("version", -1) < 0:
        return None
    since = (part.last.time - learner.last.time) * learner.of("version") / learner.seconds
    return max(round(learner.last.own.get("version", 0) + since - part.last.own["version"]), 0)


def _judge(parts: Mapping[str, PartView], learner: _Change | None) -> tuple[str, str]:
    """What limits the run, and the sentences that say so."""
    unwell = [part for part in parts.values() if part.state not in ("running", "starting")]
    if not (learner and parts[_LEARNER].shares):
        return _without_figures(unwell)
    verdicts, lead = learner.last.notes, parts[_LEARNER]
    actors = [part for part in parts.values() if part.is_actor and part.shares]
    limit = find_limit(lead.shares, mean_shares(actors), verdicts)
    if limit == "env" and not actors:
        return _without_figures(unwell)
    batches = learner.of("version")
    if unwell and not batches and limit != "learner":
        return unwell[0].name, f"The learner is getting no steps. {trouble(unwell[0])}"
    verdict = verdicts[limit]
    waits_for_a_call = limit == "learner" and (lead.busy or 0) < 0.5
    if (limit in ("loop", "waiting") or waits_for_a_call) and (server := _full_server(parts)):
        limit = server.name
        advice = (
            "Make its methods faster, call it less often, or have it answer many calls at once."
        )
        if limit.startswith("replay"):
            advice = "Raise replay.shards."
        verdict = f"Limited by {limit}, which is busy {server.busy:.0%} of the time. {advice}"
    elif limit == "waiting" and (slow := _straggler(actors)):
        limit, stage = slow.name, max(slow.shares, key=slow.shares.__getitem__)
        verdict = (
            f"Limited by {limit} on {slow.host}, for which the other actors wait. Its time goes "
            f"mostly to {stage}. Look at its machine and its envs, or let the others take its "
            "share with repeatable=false and a higher algo.max_lag."
        )
    if batches < _FEW_BATCHES:
        verdict += (
            f" Fewer than {_FEW_BATCHES} batches were trained in these {learner.seconds:.0f} s, "
            "so this may hold for only one phase of a batch. Raise --seconds."
        )
    return limit, verdict


def _without_figures(unwell: Sequence[PartView]) -> tuple[str, str]:
    """The verdict if the learner, or all of the actors that it waits for, gave no stages."""
    if not unwell:
        return "starting", "The run's parts are starting."
    cause = min(unwell, key=lambda part: part.name != _LEARNER)
    return cause.name, trouble(cause)


def _full_server(parts: Mapping[str, PartView]) -> PartView | None:
    """A service or a replay server that has hardly any time left."""
    servers = [
        part
        for part in parts.values()
        if (part.calls_per_second or part.calls_waiting)
        and not (part.shares or part.name == _EVALUATOR or part.name.startswith("model-server"))
    ]
    busiest = max(servers, key=lambda part: part.busy or 0, default=None)
    return busiest if busiest and (busiest.busy or 0) > 1 - IDLE else None


def _straggler(actors: Sequence[PartView]) -> PartView | None:
    """An actor that hardly waits for the learner, while the actors on average do."""
    busiest = min(actors, key=lambda actor: actor.shares.get("waiting", 0))
    waits_less = busiest.shares.get("waiting", 0) < mean_shares(actors)["waiting"] / 4
    return busiest if waits_less else None
