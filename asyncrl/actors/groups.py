"""Deals out the Loops of a language model's actor to groups.

A group is several episodes from one reset seed. It has one ticket, and travels as one fragment.
"""

import asyncio
import itertools
import sys
from collections import deque
from dataclasses import dataclass, field

from asyncrl import seeds
from asyncrl.actors.fragment_sender import FragmentSender
from asyncrl.records import Episode, Label, Ticket
from asyncrl.replay.conversations import Conversation

_MOST_EMPTY_GROUPS = 50


@dataclass
class Group:
    ticket: asyncio.Future[Ticket]
    seed: int
    conversations: list[Conversation] = field(default_factory=list)
    episodes: list[Episode] = field(default_factory=list)
    opening: object = None
    """The first observation of whichever episode began first."""


class Groups:
    """It takes the place of a `RolloutBuffer`."""

    def __init__(self, size: int, seed: int) -> None:
        self._size = size
        self._seeds = (seeds.derive(seed, "group", number) for number in itertools.count())
        self._places: deque[Group] = deque()
        self._warned, self._empty = False, 0

    async def take_place(self, sender: FragmentSender) -> Group:
        """Any free Loop plays a group's next episode, so a slow one holds up no other."""
        if not self._places:
            self._places += [Group(sender.ask(0), next(self._seeds))] * self._size
        group = self._places.popleft()
        try:
            await sender.wait(group.ticket)
        except asyncio.CancelledError:
            self._places.appendleft(group)
            raise
        return group

    def check_opening(self, group: Group, obs: object) -> None:
        group.opening = obs if group.opening is None else group.opening
        if obs != group.opening and not self._warned:
            self._warned = True
            print(
                "warning: one seed gave two different prompts, so a group compares unlike tasks. "
                "In reset, call super().reset(seed=seed), and draw from self.np_random.",
                file=sys.stderr,
            )

    def fill(
        self, sender: FragmentSender, group: Group, played: Conversation, episodes: list[Episode]
    ) -> None:
        group.conversations.append(played)
        group.episodes += episodes
        self._empty = 0 if played.tokens else self._empty + 1
        if self._empty >= _MOST_EMPTY_GROUPS * self._size:
            raise ValueError(
                f"{self._empty} episodes in a row had no reply to train on. If their prompts leave "
                "no room for one, shorten them, or raise algo.max_tokens up to the model's "
                "context. Otherwise, check that the Loop calls agent.act and agent.observe."
            )
        if len(group.conversations) == self._size:
            sender.ship([group], Label(0, group.ticket.result().version, group.episodes))

    def remove(self, groups: list[Group]) -> list[list[Conversation]]:
        return [group.conversations for group in groups]
