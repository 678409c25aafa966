"""Saves the attributes of a user's Learner, callback or env wrapper that has no `state_dict`."""

from asyncrl.attributes.kinds import is_users
from asyncrl.attributes.optimizers import load_optimizer, settings_of
from asyncrl.attributes.state import Attributes

__all__ = ["Attributes", "is_users", "load_optimizer", "settings_of"]
