"""Turns a config into a running program, and a run back into a policy."""

from asyncrl.training.api import evaluate, record, resume, train
from asyncrl.training.policy import Policy, load, make_env

__all__ = ["Policy", "evaluate", "load", "make_env", "record", "resume", "train"]
