"""What holds experience between the actors and the learner."""

from asyncrl.replay.replay import Replay

__all__ = ["Replay"]
