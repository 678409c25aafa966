"""Holds experience on its way from the actors to the learner: the queue, and replay."""

from asyncrl.replay.buffer import Buffer
from asyncrl.replay.hindsight import Hindsight
from asyncrl.replay.replay import Replay
from asyncrl.replay.sampler import Sampler, Sequences, WithDataset

__all__ = ["Buffer", "Hindsight", "Replay", "Sampler", "Sequences", "WithDataset"]
