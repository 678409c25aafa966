"""The agent behind a Loop whose env has Text spaces. An action is a language model's reply."""

import asyncio
import contextlib
import copy
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from asyncrl.actors.agent import AgentCore, refuse_observe
from asyncrl.actors.groups import Group, Groups
from asyncrl.actors.history import History
from asyncrl.actors.publication import Publication
from asyncrl.actors.spec import ActorSpec
from asyncrl.actors.stopwatch import Stopwatch
from asyncrl.data import DEFAULT_MODULE, Nest, Step
from asyncrl.envs import contract
from asyncrl.models.chat_template import Message, has_opening
from asyncrl.models.generator import Turn
from asyncrl.replay.conversations import Conversation
from asyncrl.rpc.tasks import persistently

_COUNTS = "reply_tokens", "cut_replies", "out_of_room", "long_prompts", "timeouts"
_MOST_LONG_PROMPTS = 200
"""So many in a row, for one Loop, end the run."""


@dataclass(eq=False)
class OutOfRoom(BaseException):
    """Ends an episode whose conversation is full. `except Exception` does not stop this."""

    tokens: int
    prompt: str | None
    """The text of the first messages, if there was no room for even the first reply."""


class _Exchange(NamedTuple):
    """One `act`."""

    step: Step
    messages: list[Message]
    turn: Turn
    history: History
    """The history once this exchange is part of it."""


class TextClient:
    """Takes the place of an `InferenceClient`. `model` is a `Generator`, or its server's handle."""

    compile_seconds = 0.0

    def __init__(self, model: Any, stopwatch: Stopwatch) -> None:
        self._model, self._stopwatch = model, stopwatch
        self._warnings: dict[str, set[str]] = defaultdict(set)

    def warn(self, warning: str, topic: str | None = None, most: int = 1) -> None:
        """The Loops of a process share this client, and between them give `most` on a topic."""
        given = self._warnings[topic or warning]
        if len(given) < most and warning not in given:
            given.add(warning)
            print(f"warning: {warning}", file=sys.stderr)

    async def receive(self, news: Publication) -> None:
        await persistently(self._model.wait_for, news.version)

    async def reply(self, tokens: list[int], messages: list[Message]) -> Turn:
        self._stopwatch.wait("inference")
        try:
            return await persistently(self._model.reply, tokens, messages)
        finally:
            self._stopwatch.wait("inference", -1)


class TextAgent(AgentCore):
    """It keeps the conversation's tokens as they were sampled. The Loop sees only text.

    An `act` is only noted. It joins the conversation once it, or one that follows from it, is
    observed.
    """

    _client: Any

    def __init__(self, spec: ActorSpec, *args: Any) -> None:
        super().__init__(spec, *args)
        self.deadline: asyncio.Timeout | None = None
        self.patience: float | None = spec.tool_timeout
        self.counts = dict.fromkeys(_COUNTS, 0)
        """The metrics of the episode in play."""
        self.warn = self._client.warn
        self._groups: Groups | None = self._buffers.get(DEFAULT_MODULE)
        self.trains = bool(self._groups)
        self._group: Group | None = None
        self._conversation, self._history = Conversation(), History()
        self._noted: list[_Exchange] = []
        """The acts since the latest `observe`. The Loop answered all but the last itself."""
        self._used = False
        """Whether the env has been stepped since the last of them."""
        self._real: list[Step] = []
        """The env's latest step, and what the Loop observed in its place."""
        self._long_prompts = 0

    async def prepare(self) -> None:
        """A Loop needs no ticket of its own, since each group has one."""

    async def query(self, method: str, inputs: dict[str, Nest], policy: str | None = None) -> Nest:
        raise TypeError(
            "agent.query is not for language models. To get a reply that is not trained on, call "
            "agent.act and do not observe it."
        )

    async def take_seed(self) -> int | None:
        """Wait for a place in a group, unless this is an evaluation."""
        if not (self._groups and self._sender):
            return None
        with self.off_the_clock():
            self._group = await self._groups.take_place(self._sender)
        if self.on_version:
            await self.on_version(self._group.ticket.result().version)
        return self._group.seed

    def note_reset(self, step: Step) -> None:
        self.note_step(step)
        if self._groups and self._group:
            self._groups.check_opening(self._group, copy.deepcopy(step.obs))

    def note_action(self) -> None:
        self._used = True

    def note_step(self, step: Step) -> None:
        self._real = [step]

    async def _act(self, step: Step) -> str:
        if self._sender and not self._group:
            raise RuntimeError("No episode is in play. Call `await self.reset()` before an act.")
        self._check_observed()
        if self._used:  # Evaluation needs no `observe`.
            self._keep_noted()
        self._acted = None
        self._go_back_to(step)
        messages, history = (self._noted[-1].history if self._noted else self._history).read(
            step.obs
        )
        tokens = self._conversation.tokens.copy()
        for exchange in self._noted:
            tokens += exchange.turn.context + exchange.turn.reply
        with self.off_the_clock():
            turn = await self._client.reply(tokens, messages)
        if not turn.reply:
            raise self._out_of_room(tokens, messages, turn)
        self._noted.append(_Exchange(step, messages, turn, history))
        self._acted, self._used, self._long_prompts = step, False, 0
        return turn.text

    async def observe(
        self, action: object, step: Step, extras: dict[str, Nest] | None = None
    ) -> None:
        if self._acted is None or step is self._acted:
            refuse_observe(self._acted)
        if action != self._noted[-1].turn.text:
            raise ValueError(
                "agent.observe needs the very reply that the latest agent.act gave, since its "
                "tokens are trained on. Only self.step may be given a changed one. For several "
                "replies to one prompt, use algo.group_size."
            )
        self._conversation.reward += contract.read_reward(step.reward)
        self._keep_noted()
        self._conversation.extras[-1] = copy.deepcopy(extras)
        self._real.append(step)
        self._unobserved = 0
        self.stored += 1

    def fail(self) -> None:
        """The replies that led to it are trained on, or the model would not learn to avoid it."""
        self._conversation.failed = True
        self._keep_noted()

    def start_episode(self) -> None:
        self._check_observed()
        if self._groups and self._group and self._sender:
            self._groups.fill(self._sender, self._group, self._conversation, self.episodes)
            self.episodes = []
        self._conversation, self._history = Conversation(), History()
        self._group, self._acted, self._noted, self._real = None, None, [], []

    @contextlib.contextmanager
    def off_the_clock(self) -> Iterator[None]:
        """Waits for the model and the learner do not count, or long replies would time out."""
        self._set_deadline(None)
        try:
            yield
        finally:
            self._set_deadline(self.patience and asyncio.get_running_loop().time() + self.patience)

    def _set_deadline(self, when: float | None) -> None:
        if self.deadline and not self.deadline.expired():
            self.deadline.reschedule(when)

    def _check_observed(self) -> None:
        if self._group and self._noted and self._used:
            raise RuntimeError(
                "A Loop stepped its env and did not observe the result, so its reward would be "
                "lost. Add `await self.agent.observe(reply, step)` after each step, the last too."
            )

    def _go_back_to(self, step: Step) -> None:
        """Acts that came between a step and the reply to it were only looking ahead."""
        asked = [x.step is step for x in self._noted]
        if any(x is step for x in self._real):
            kept = 0
        else:
            kept = asked.index(True) if any(asked) else len(asked)
        if self._noted[kept:]:
            del self._noted[kept:]
            self._count_unobserved()

    def _out_of_room(self, tokens: list[int], messages: list[Message], turn: Turn) -> OutOfRoom:
        if tokens:
            if not (self._real and self._real[-1].done):  # Or the episode had already ended.
                self.counts["out_of_room"] = 1
                self._conversation.out_of_room = True
                self.fail()
            return OutOfRoom(len(tokens) + len(turn.context), None)
        self.counts["long_prompts"] = 1
        self._long_prompts += 1
        if self._long_prompts == _MOST_LONG_PROMPTS:
            raise ValueError(
                f"{_MOST_LONG_PROMPTS} prompts in a row left no room for a reply. Shorten them, or "
                "raise algo.max_tokens up to the model's context."
            )
        return OutOfRoom(len(turn.context), "".join(str(x["content"]) for x in messages))

    def _keep_noted(self) -> None:
        conversation = self._conversation
        for _, messages, turn, history in self._noted:
            number, self._history = len(conversation.extras), history
            conversation.tokens += turn.context + turn.reply
            conversation.log_prob += [0.0] * len(turn.context) + turn.log_probs
            conversation.turn += [-1] * len(turn.context) + [number] * len(turn.reply)
            conversation.messages += _with_reply(messages, turn.text)
            conversation.extras.append(None)
            self.counts["reply_tokens"] += len(turn.reply)
            self.counts["cut_replies"] += turn.cut
        self._noted, self._acted = [], None


def _with_reply(messages: list[Message], reply: str) -> list[Message]:
    if has_opening(messages) and isinstance(opening := messages[-1]["content"], str):
        return [*messages[:-1], messages[-1] | {"content": opening + reply}]
    return [*messages, {"role": "assistant", "content": reply}]
