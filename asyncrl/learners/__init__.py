"""Learners, and the maths of returns."""

from asyncrl.learners.distributed.group import LearnerGroup
from asyncrl.learners.learner import Learner
from asyncrl.learners.off_policy import OffPolicyLearner
from asyncrl.learners.offline import OfflineLearner
from asyncrl.learners.on_policy import OnPolicyLearner
from asyncrl.learners.returns import gae, vtrace

__all__ = [
    "Learner",
    "LearnerGroup",
    "OffPolicyLearner",
    "OfflineLearner",
    "OnPolicyLearner",
    "gae",
    "vtrace",
]
