"""Decides what limits a run, for its closing report and for `asyncrl top`."""

from collections.abc import Container, Mapping

Shares = Mapping[str, float]
"""The share of its time that a side of the run spends in each stage."""

IDLE = 0.2
"""A side that waits for less than this share of its time is kept busy."""


def find_limit(learner: Shares, actors: Shares, possible: Container[str]) -> str:
    """Choose among the `possible` limits, which are the keys of `report.verdicts`."""
    if "evaluations" in possible and learner.get("logging", 0) > 0.5:
        return "evaluations"
    if "stepping" in possible:
        return "stepping" if learner.get("waiting", 0) > 0.5 else "learner"
    if "inline" in possible:
        return "inline"
    if "unpaced" in possible:  # Its learner never waits, so only the actors' time says anything.
        if actors.get("waiting", 0) > IDLE:
            return "unpaced"
    elif learner.get("waiting", 0) < IDLE:
        return "learner"
    if "source" in possible:
        return "source"
    if "generation" in possible:
        others = actors.get("env", 0) + actors.get("loop", 0)
        return "generation" if actors.get("inference", 0) > others else "env"
    if actors.get("waiting", 0) > IDLE:
        return "waiting"
    return max(("env", "inference", "rpc", "loop"), key=lambda stage: actors.get(stage, 0))
