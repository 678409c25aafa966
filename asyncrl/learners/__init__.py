"""The base classes that algorithms subclass, and the maths of returns."""

from asyncrl.learners.auxiliary import Auxiliary
from asyncrl.learners.distributed.group import LearnerGroup
from asyncrl.learners.language import LanguageLearner
from asyncrl.learners.learner import Learner
from asyncrl.learners.off_policy import OffPolicyLearner
from asyncrl.learners.offline import OfflineLearner, OfflineTDLearner
from asyncrl.learners.on_policy import OnPolicyLearner
from asyncrl.learners.returns import gae, vtrace
from asyncrl.learners.td import TDLearner

__all__ = [
    "Auxiliary",
    "LanguageLearner",
    "Learner",
    "LearnerGroup",
    "OffPolicyLearner",
    "OfflineLearner",
    "OfflineTDLearner",
    "OnPolicyLearner",
    "TDLearner",
    "gae",
    "vtrace",
]
