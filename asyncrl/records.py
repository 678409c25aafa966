"""The records in which experience travels from the Loops to the learner.

An actor gets a `Ticket` for each fragment, and sends full fragments as a `Shipment`. The learner
takes them in as a `Round`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from asyncrl.data import Batch, Nest
from asyncrl.rpc.codec import record
from asyncrl.tally import Sums

Seconds = dict[str, float]
"""The time that a process has spent, by stage."""


@record
class Ticket(NamedTuple):
    """A Loop's permission to fill one fragment."""

    version: int
    """No action of the fragment comes from older weights than these."""
    turn: int | None = None
    """How many fragments the Loop has filled before. Only a repeatable run counts them, and there
    every action comes from exactly `version`."""
    taker: int = 0
    """The learner's rank or the replay shard that the fragment goes to, if they take their own."""


@record
class Episode(NamedTuple):
    """The result of one episode, by the env's own rewards."""

    score: float
    length: int
    by_policy: Mapping[str, float] = {}
    """The mean score of each policy's agents, if the env has several agents."""
    info: Mapping[str, float] = {}
    """The values of `run.info_keys` in the episode's last `info`."""


@record
class Label(NamedTuple):
    """What the learner needs to know about a fragment beside its steps."""

    loop: int
    """The number in the run of the Loop that filled it."""
    version: int
    """The version on its ticket."""
    episodes: list[Episode]
    """The episodes that ended in the fragment."""
    turn: int | None = None
    taker: int = 0
    """The actor copies these two from the ticket."""
    key: int = 0
    """The number under which its taker holds it."""


@record
class Shipment(NamedTuple):
    """The fragments that an actor's Loops finished in one pass of its event loop."""

    steps: Nest
    """Their steps, in the form that the run's `FragmentFormat` reads."""
    labels: list[Label]
    metrics: Sums
    """What the actor's Loops have logged since the last shipment."""
    seconds: Seconds


@record
class Sender(NamedTuple):
    """Identifies the process behind an actor's calls. A replacement has another token."""

    actor: str
    token: str


@record
@dataclass
class Round:
    """What a `Source` gives the learner at a time. New weights are published after each round."""

    batches: Batch | dict[str, Batch]
    """The new steps: one `Batch`, or one for each policy."""
    env_steps: int
    """How many steps the round adds to the run's count, which `stop.steps` goes by."""
    episodes: list[Episode] = field(default_factory=list)
    """The episodes that ended in the round, from which `return_mean` comes."""
    metrics: Sums = field(default_factory=dict)
    versions: np.ndarray | None = None
    """The version of the weights that chose each fragment's first action."""
    actor_seconds: dict[str, Seconds] = field(default_factory=dict)
