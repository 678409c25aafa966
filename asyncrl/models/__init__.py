"""Networks, distributions, and the server that runs them for actors."""

from asyncrl.models.actor_critic import ActorCritic
from asyncrl.models.model import Model
from asyncrl.models.server import ModelServer

__all__ = ["ActorCritic", "Model", "ModelServer"]
