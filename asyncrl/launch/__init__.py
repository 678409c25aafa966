"""Programs made of parts, and the launchers that run and supervise them. Knows nothing of RL."""

from asyncrl.launch.program import Program

__all__ = ["Program"]
