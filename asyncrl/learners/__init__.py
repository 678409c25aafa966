"""Learners, and the maths of returns."""

from asyncrl.learners.learner import Learner
from asyncrl.learners.on_policy import OnPolicyLearner
from asyncrl.learners.returns import gae, vtrace

__all__ = ["Learner", "OnPolicyLearner", "gae", "vtrace"]
