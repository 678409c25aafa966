"""What `asyncrl top` draws: a table of a run's parts, and what limits the run."""

import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

from rich.console import Group
from rich.table import Table
from rich.text import Text

from asyncrl.cli.tables import plain
from asyncrl.training.overview import Overview, PartView, mean_shares, trouble

_MOST_ROWS = 8
"""Parts of one kind that would take more rows than this share rows."""
_MOST_WARNINGS = 3
_COLUMNS = "part", "host", "per second", "queue", "lag", "CPU", "memory", "restarts", "time"
_ROOMY = 100
"""A terminal with so many columns has room for wider gaps."""
_STAGES = {"waiting": "wait", "inference": "infer", "logging": "log", "loop": "Loop", "rpc": "RPC"}


def draw(view: Overview, run: str, width: int, every_part: bool = False) -> Group:
    """The verdict is above the table, where a short terminal still shows it."""
    hosts = len({part.host for part in view.parts})
    facts = [f"{len(view.parts)} parts on {hosts} host{'s' if hosts > 1 else ''}"]
    if view.env_steps is not None and view.steps_per_second is not None:
        facts[:0] = [f"step {view.env_steps:,}", f"{_number(view.steps_per_second)} steps/s"]
    facts += [f"{view.restarts} restarts", f"last {view.seconds:.0f} s"]
    lines = [Text(plain(f"{run}: {', '.join(facts)}")), Text(plain(view.verdict), "bold")]
    unwell = [x for x in view.parts if x.state != "running" and x.name != view.limit]
    lines += [Text(plain(trouble(part)), "yellow") for part in unwell[:_MOST_WARNINGS]]
    if more := len(unwell[_MOST_WARNINGS:]):
        lines.append(Text(f"{more} more parts are not running. --all lists them.", "yellow"))
    gap = 2 if width >= _ROOMY else 1
    table = Table(box=None, padding=(0, gap, 0, 0), pad_edge=False, expand=True)
    for name in _COLUMNS[:-1]:
        table.add_column(name, justify="left" if name in _COLUMNS[:2] else "right", no_wrap=True)
    table.add_column(_COLUMNS[-1], ratio=1, no_wrap=True)  # It alone is cut to fit.
    rows = ((part.name, [part]) for part in view.parts) if every_part else _rows(view.parts)
    for label, parts in rows:
        is_well = all(part.state == "running" for part in parts)
        cells = (Text(plain(cell)) for cell in (label, *_cells(parts)))
        table.add_row(*cells, style=None if is_well else "yellow")
    return Group(*lines, Text(), table)


def _rows(parts: Sequence[PartView]) -> Iterator[tuple[str, list[PartView]]]:
    """Many parts of a kind get a row for each host, or else one row. The slowest gets its own."""
    for kind, alike in _grouped(parts, lambda part: re.sub(r"-\d+$|(?<=^relay)-.*", "", part.name)):
        if len(alike) <= _MOST_ROWS:
            yield from ((part.name, [part]) for part in alike)
            continue
        by_host = [group for _, group in _grouped(alike, lambda part: part.host)]
        for group in by_host if len(by_host) <= _MOST_ROWS else [alike]:
            yield f"{kind} x{len(group)}" if group[1:] else group[0].name, group
        if rated := [part for part in alike if part.steps_per_second is not None]:
            slowest = min(rated, key=lambda part: part.steps_per_second or 0)
            yield f"slowest: {slowest.name.removeprefix(f'{kind}-')}", [slowest]


def _grouped(
    parts: Sequence[PartView], key: Callable[[PartView], str]
) -> Iterable[tuple[str, list[PartView]]]:
    groups = defaultdict(list)
    for part in parts:
        groups[key(part)].append(part)
    return groups.items()


def _cells(parts: Sequence[PartView]) -> list[str]:
    """Rates, queues, CPU, memory and restarts are sums, time is a mean, and lag is the longest."""
    hosts = {part.host for part in parts}
    steps = _known(part.steps_per_second for part in parts)
    calls = _known(part.calls_per_second for part in parts)
    rate = f"{_number(sum(steps or calls))} {'steps' if steps else 'calls'}"
    fragments = _known(part.fragments_waiting for part in parts)
    # Most calls that the learner has not answered are those of actors that wait for its news.
    queue = fragments or _known(part.calls_waiting for part in parts if not part.shares)
    lags, cpus = _known(part.lag for part in parts), _known(part.cpu for part in parts)
    memory = _known(part.memory_bytes for part in parts)
    return [
        f"{len(hosts)} hosts" if len(hosts) > 1 else parts[0].host.partition(".")[0],
        rate if steps or calls else "",
        f"{sum(queue):,.0f}" if queue else "",
        f"{round(max(lags), 1):g}" if lags else "",
        f"{sum(cpus):.0%}" if cpus else "",
        _bytes(sum(memory)) if memory else "",
        str(sum(part.restarts for part in parts)),
        _time(parts),
    ]


def _time(parts: Sequence[PartView]) -> str:
    if shares := mean_shares(parts):
        largest = sorted(shares, key=shares.__getitem__, reverse=True)
        named = (x for x in largest[:3] if shares[x] >= 0.05)
        return ", ".join(f"{_STAGES.get(x, x)} {shares[x]:.0%}" for x in named)
    if busy := _known(part.busy for part in parts):
        return f"busy {statistics.fmean(busy):.0%}"
    return ", ".join(sorted({part.state for part in parts}))


def _known(values: Iterable[float | None]) -> list[float]:
    return [value for value in values if value is not None]


def _number(value: float) -> str:
    if value >= 10_000:
        return f"{value / 1000:,.0f}k"
    return f"{value:,.0f}" if value >= 10 else f"{value:.2g}"


def _bytes(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 1e9 else f"{count / 1e6:.0f} MB"
