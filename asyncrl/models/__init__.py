"""Networks, distributions, and the copies of a model that act."""

from asyncrl.compute.precision import Float32Linear
from asyncrl.models.actor_critic import ActorCritic
from asyncrl.models.critics import Ensemble
from asyncrl.models.language_model import LanguageModel
from asyncrl.models.model import Model
from asyncrl.models.off_policy import OffPolicyModel
from asyncrl.models.q_actor_critic import QActorCritic

__all__ = [
    "ActorCritic",
    "Ensemble",
    "Float32Linear",
    "LanguageModel",
    "Model",
    "OffPolicyModel",
    "QActorCritic",
]
