"""What the learner publishes after each round, for actors and model servers to follow.

Weights, opponents and changes to the envs share one version number. So a fragment that starts with
a version has the same of each on any layout.
"""

from collections.abc import Mapping
from typing import NamedTuple

from asyncrl.envs.changes import Change
from asyncrl.models.inference import Weights
from asyncrl.rpc.codec import record

Listing = Mapping[str, tuple[str, str]]
"""For the id of each opponent: the policy whose model it has, and a digest of its weights."""


@record
class Subscription(NamedTuple):
    """Asks for the first version after the one that the caller has."""

    version: int
    policies: list[str]
    """The policies whose weights the caller wants."""
    opponents: list[tuple[str, str]] | None = None
    """The id and the digest of each opponent that the caller has, or None if it wants none."""
    changes: int | None = None
    """How many changes the caller has, or None if it wants none."""


@record
class Publication(NamedTuple):
    version: int
    oldest: int
    """The oldest version that a Loop may still act with."""
    weights: dict[str, Weights]
    """By id, for the policies that were asked for and the opponents that the caller lacks."""
    opponents: Listing
    changes: list[Change]
    """The changes that the caller lacks."""
