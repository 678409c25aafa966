"""The run folder: config, metrics, summary and checkpoints."""

from asyncrl.runs.run import Run

__all__ = ["Run"]
