"""Everything that reads or writes a run's folder, and the statistics that compare runs."""

from asyncrl.runs.run import Run

__all__ = ["Run"]
