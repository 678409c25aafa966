"""Tells `rerun` whether a re-run ended with its first run's weights, and if not, what explains
it."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from asyncrl.config.plan import Plan
from asyncrl.runs import Run, digests, jobs
from asyncrl.runs.files import flatten

_NO_EFFECT = "run", "launcher", "transport", "faults", "network", "slurm", "checkpoint"
"""The groups of settings that leave a repeatable run's weights as they are."""
_LAYOUT = "actors", "model_servers"


class Verdict(NamedTuple):
    text: str
    mismatch: str | None = None
    """An error message, if the weights differ and no known cause explains that."""


def compare_weights(first: Run, second: Run, plan: Plan, given: Sequence[str]) -> Verdict:
    """`plan` is that of the second run, and `given` are the keys of its overrides."""
    if not (digest := first.summary.get("weights_digest")):
        return Verdict("Weights: the first run has no digest of them.")
    if digest == second.summary.get("weights_digest"):
        return Verdict(f"Weights: they match, with the digest {digest}.")
    text = f"Weights: they differ. They {_parting(first, second)}."
    if causes := [*_changes(first, second, plan, given), *_circumstances(first, second, plan)]:
        return Verdict(" ".join([text, *causes]))
    return Verdict(
        text,
        f"{second.dir} should have the weights of {first.dir}, and does not. Look in your code for "
        "a generator that is not seeded, a clock, or a service that depends on the order of calls.",
    )


def _parting(first: Run, second: Run) -> str:
    """Say at which update the weights of the two runs began to differ."""
    old, new = digests.read(first.dir), digests.read(second.dir)
    both = sorted(old.keys() & new.keys())
    if (parted := next((n for n in both if old[n] != new[n]), None)) is None:
        return f"agree up to update {max(both, default=0):,}, the last that both runs reached"
    if agreed := [n for n in both if n < parted]:
        where = f"part at update {agreed[-1] + 1:,}"
        if parted > agreed[-1] + 1:
            where += f" or later in its batch, which ends at {parted:,}"
        return where
    return "part at update 0" if parted == 0 else "have no batch in common"


def _changes(first: Run, second: Run, plan: Plan, given: Sequence[str]) -> Iterator[str]:
    """Yield a sentence on the user's overrides, if any of them can change the weights."""
    old, new = flatten(first.config), flatten(second.config)
    envs = {x["actors.processes"] * x["actors.loops"] for x in (old, new)}
    # A vector env may repeat only at the same width.
    any_layout = len(envs) == 1 and not plan.spec.source.vector
    harmless = (*_NO_EFFECT, *_LAYOUT) if any_layout else _NO_EFFECT
    changed = [
        key
        for key in old | new
        if old.get(key) != new.get(key)
        and key.partition(".")[0] not in harmless
        and any(f"{key}.".startswith(f"{each}.") for each in given)
    ]
    if changed:
        yield f"The re-run has another {', '.join(changed)}."


def _circumstances(first: Run, second: Run, plan: Plan) -> list[str]:
    """List the other known reasons for which two runs with one config may differ."""
    runs, config = (first, second), plan.config
    then, now = (x.record.starts[-1:] for x in runs)
    inline = "inline" in (config.launcher, first.config.get("launcher"))
    causes = {
        "One of them was not repeatable.": not all(x.summary.get("repeatable") for x in runs),
        "One of them was resumed, or had a fault.": any(map(_was_stopped, runs)),
        "The first did not finish.": first.summary["status"] != "finished",
        "The first is a copy of another member of its population.": first.head.input("parent"),
        "Only one was compiled.": first.summary.get("compiled") != second.summary.get("compiled"),
        "stop.seconds brings in the clock.": config.stop.seconds,
        "A Loop's metrics count as they arrive.": (
            config.deciding_metrics().get("stop.metric", "").startswith("loop/")
        ),
        "Several learners do not repeat inline.": inline and config.learners.count > 1,
        "A GPU's kernels may not repeat.": plan.device != "cpu",
        "The hardware or the version of a package differs.": any(
            any(a.hardware.get(key) != b.hardware.get(key) for key in ("cpu", "cores"))
            or any(b.packages.get(name, x) != x for name, x in a.packages.items())
            for a, b in zip(then, now, strict=False)
        ),
    }
    return [cause for cause, holds in causes.items() if holds]


def _was_stopped(run: Run) -> bool:
    """A SLURM job has one start for its submission, and another when it runs."""
    starts = len(run.record.starts) - bool(jobs.ids(run.dir))
    return bool(run.summary.get("restarts") or starts > 1 or run.head.input("resumed"))
