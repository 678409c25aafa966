"""Deals out the Loops of a language model's actor to groups.

A group is several episodes from one reset seed. It has one ticket, and travels as one fragment.
"""

import asyncio
import itertools
import sys
from collections import deque
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NoReturn

from asyncrl import seeds
from asyncrl.actors.fragment_sender import FragmentSender
from asyncrl.envs import contract
from asyncrl.errors import Unavailable
from asyncrl.loops.transcript import Transcript
from asyncrl.records import Episode, Label, Ticket
from asyncrl.replay.conversations import Conversation
from asyncrl.tally import Tally

_MOST_EMPTY_GROUPS = 50

Judge = Callable[[list[Transcript]], Awaitable[Sequence[float]]]


@dataclass
class Group:
    ticket: asyncio.Future[Ticket]
    seed: int
    conversations: list[Conversation] = field(default_factory=list)
    transcripts: list[Transcript] = field(default_factory=list)
    episodes: list[Episode] = field(default_factory=list)
    opening: object = None
    """The first observation of whichever episode began first."""


class Groups:
    """It takes the place of a `RolloutBuffer`."""

    def __init__(self, size: int, seed: int, judged: bool) -> None:
        """If groups are `judged`, a full one waits for `judge` before it is sent."""
        self._size, self._judged = size, judged
        self._full: asyncio.Queue[tuple[Group, FragmentSender]] = asyncio.Queue()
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
        self,
        sender: FragmentSender,
        group: Group,
        played: Conversation,
        transcript: Transcript,
        episodes: list[Episode],
    ) -> None:
        group.conversations.append(played)
        group.transcripts.append(transcript)
        group.episodes += episodes
        self._empty = 0 if played.tokens else self._empty + 1
        if self._empty >= _MOST_EMPTY_GROUPS * self._size:
            raise ValueError(
                f"{self._empty} episodes in a row had no reply to train on. If their prompts leave "
                "no room for one, shorten them, or raise algo.max_tokens up to the model's "
                "context. Otherwise, check that the Loop gets a reply from agent.act or "
                "agent.endpoint, and then calls agent.observe."
            )
        if len(group.conversations) < self._size:
            return
        if self._judged:
            self._full.put_nowait((group, sender))
        else:
            _ship(group, sender)

    async def judge(self, score_group: Judge, patience: float | None, tally: Tally) -> NoReturn:
        """Give full groups their rewards. No episode waits for this, so even one Loop will do."""
        while True:
            group, sender = await self._full.get()
            try:
                async with asyncio.timeout(patience) as deadline:
                    await _score(group, score_group, tally)
                tally.add("unscored_groups", 0)
            except (TimeoutError, Unavailable) as error:
                if isinstance(error, TimeoutError) and not deadline.expired():
                    raise
                cause = str(error) or f"It took more than algo.tool_timeout={patience:g} s."
                print(f"score_group gave no rewards, so its group ties. {cause}", file=sys.stderr)
                tally.add("unscored_groups", 1)
                for conversation in group.conversations:
                    conversation.reward, conversation.failed = 0.0, True
            _ship(group, sender)

    def remove(self, groups: list[Group]) -> list[list[Conversation]]:
        return [group.conversations for group in groups]


async def _score(group: Group, score_group: Judge, tally: Tally) -> None:
    """An episode with no reply is not trained on, so the judge does not see it."""
    places = [place for place, x in enumerate(group.conversations) if x.tokens]
    if not places:
        return
    given = await score_group([group.transcripts[x] for x in places])
    try:
        rewards = [contract.read_reward(x) for x in given]
    except (TypeError, contract.Breach):
        rewards = []
    if len(rewards) != len(places) or isinstance(given, Mapping):
        raise ValueError(
            f"score_group gave {given!r:.200}, but must give a list with a finite number for each "
            f"of its {len(places)} episodes."
        )
    for place, reward in zip(places, rewards, strict=True):
        group.conversations[place].reward = reward
        tally.add("group_reward", reward)


def _ship(group: Group, sender: FragmentSender) -> None:
    sender.ship([group], Label(0, group.ticket.result().version, group.episodes))
