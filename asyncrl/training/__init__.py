"""Turns a config into a running program, and a run back into a policy."""

from asyncrl.training.api import record, resume, train
from asyncrl.training.policy import Policy, load, make_env

__all__ = ["Policy", "load", "make_env", "record", "resume", "train"]
