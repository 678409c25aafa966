"""The state of a user's object that has no `state_dict`: what it holds in its attributes."""

from asyncrl.attributes.kinds import is_users
from asyncrl.attributes.optimizers import load_optimizer, settings_of
from asyncrl.attributes.state import Attributes

__all__ = ["Attributes", "is_users", "load_optimizer", "settings_of"]
