"""The agent behind a Loop whose env has Text spaces. An action is a language model's reply."""

import asyncio
import contextlib
import copy
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from asyncrl.actors.agent import AgentCore
from asyncrl.actors.call_order import refuse_observe
from asyncrl.actors.endpoint.address import Address, CallLog
from asyncrl.actors.endpoint.calls import add_calls
from asyncrl.actors.groups import Group, Groups
from asyncrl.actors.history import History
from asyncrl.actors.spec import ActorSpec
from asyncrl.data import DEFAULT_MODULE, Nest, Step
from asyncrl.envs import contract
from asyncrl.loops.transcript import Transcript
from asyncrl.models.chat_template import Message, has_opening
from asyncrl.models.generator import Turn
from asyncrl.replay.conversations import Conversation
from asyncrl.rpc.tasks import cancel

_COUNTS = "reply_tokens", "cut_replies", "out_of_room", "long_prompts", "timeouts"
_ADDRESS_COUNTS = "calls", "open_requests", "agent_errors"
"""Only an episode that has opened an address reports these."""
_UNOBSERVED = (
    "A Loop stepped its env and did not observe the result, so its reward would be lost. Add "
    "`await self.agent.observe(reply, step)` after each step, the last too."
)
_MOST_LONG_PROMPTS = 200
"""So many in a row, for one Loop, end the run."""
_MOST_IDLE_CRASHES = 100
"""So many agents in a row that raise before any reply, in one process, end the run."""


@dataclass(eq=False)
class OutOfRoom(BaseException):
    """Ends an episode whose conversation is full. `except Exception` does not stop this."""

    tokens: int
    """This is 0 if the episode has made too many calls."""
    prompt: str | None
    """The text of the first messages, if there was no room for even the first reply."""


class _Exchange(NamedTuple):
    """The messages that one `act` was given, and the model's reply to them."""

    step: Step
    messages: list[Message]
    turn: Turn
    history: History
    """The history once this exchange is part of it."""


class TextAgent(AgentCore):
    """It keeps the conversation's tokens as they were sampled. The Loop sees only text.

    An `act` is only noted. It joins the conversation once it, or one that follows from it, is
    observed. A call to an address is also trained on only if an `observe` follows it.
    """

    _client: Any

    def __init__(self, spec: ActorSpec, *args: Any) -> None:
        super().__init__(spec, *args)
        self.deadline: asyncio.Timeout | None = None
        self.patience: float | None = spec.tool_timeout
        self.counts = dict.fromkeys(_COUNTS, 0)
        """The metrics of the episode in play."""
        self.warn = self._client.warn
        self.groups: Groups | None = self._buffers.get(DEFAULT_MODULE)
        self.trains = bool(self.groups)
        self.crashes: list[BaseException] = []
        """The exceptions that have left the block of an `endpoint` in this episode."""
        self._group: Group | None = None
        self._conversation, self._history = Conversation(), History()
        self._noted: list[_Exchange] = []
        """The acts since the latest `observe`. The Loop answered all but the last itself."""
        self._used = False
        """Whether the env has been stepped since the last of them."""
        self._real: list[Step] = []
        """The env's latest step, and what the Loop observed in its place."""
        self._long_prompts = 0
        self._waits = 0
        """How many waits are off the clock now. An agent may have several calls in hand."""
        self._log: CallLog | None = None
        """The calls of the episode in play, once it has opened an address."""
        self._addresses: list[Address] = []
        self._served_at_act = self._served_at_step = self._served()
        self._outcome: tuple[object, Any] = None, {}
        """The action and the `info` of the latest `observe`."""

    async def prepare(self) -> None:
        """A Loop needs no ticket of its own, since each group has one."""

    async def query(self, method: str, inputs: dict[str, Nest], policy: str | None = None) -> Nest:
        raise TypeError(
            "agent.query is not for language models. To get a reply that is not trained on, call "
            "agent.act and do not observe it."
        )

    @contextlib.asynccontextmanager
    async def endpoint(self) -> AsyncIterator[str]:
        if not self._real:
            raise RuntimeError(
                "No episode is in play. Call `await self.reset()` before agent.endpoint."
            )
        self._check_observed()
        if not self._log:
            self._log = CallLog(self._spec.model.algo.max_calls)
            self.counts |= dict.fromkeys(_ADDRESS_COUNTS, 0)
        address = Address(self._client, self._log, self.off_the_clock)
        self._addresses.append(address)
        with self._client.serving(address) as url:
            try:
                yield url
            except (Exception, SystemExit, asyncio.CancelledError) as error:
                is_cancelled = address.owner and address.owner.cancelling()
                if address.failure or (is_cancelled and isinstance(error, asyncio.CancelledError)):
                    raise  # It is the time-out or the end of the run, and not the agent's doing.
                if address.overflow:
                    tokens, query = address.overflow
                    raise self._out_of_room(tokens, query.messages) from error
                self.crashes.append(error)
                raise
            finally:
                await cancel(*address.close())
                if address.failure:
                    raise address.failure

    async def take_seed(self) -> int | None:
        """Wait for a place in a group, unless this is an evaluation."""
        if not (self.groups and self._sender):
            return None
        with self.off_the_clock():
            self._group = await self.groups.take_place(self._sender)
        if self.on_version:
            await self.on_version(self._group.ticket.result().version)
        return self._group.seed

    def note_reset(self, step: Step) -> None:
        self.note_step(step)
        if self.groups and self._group:
            self.groups.check_opening(self._group, copy.deepcopy(step.obs))

    def note_action(self) -> None:
        if self._group and self._log and self._used and self._served() != self._served_at_step:
            # The step may be a tool of an agent that catches errors, so its block raises this too.
            self._addresses[-1].failure = error = RuntimeError(_UNOBSERVED)
            raise error
        self._used, self._served_at_step = True, self._served()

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
            raise self._out_of_room(len(tokens) + len(turn.context), messages)
        self._noted.append(_Exchange(step, messages, turn, history))
        self._acted, self._used, self._long_prompts = step, False, 0
        self._served_at_act = self._served()
        return turn.text

    async def observe(
        self, action: object, step: Step, extras: dict[str, Nest] | None = None
    ) -> None:
        follows_act = self._acted is not None and self._served_at_act == self._served()
        if step is self._acted or not (follows_act or self._log):
            refuse_observe(self._acted)
        if follows_act and action != self._noted[-1].turn.text:
            raise ValueError(
                "agent.observe needs the very reply that the latest agent.act gave, since its "
                "tokens are trained on. Only self.step may be given a changed one. For several "
                "replies to one prompt, use algo.group_size."
            )
        self._conversation.reward += contract.read_reward(step.reward)
        self._keep_noted()
        if follows_act:
            self._conversation.extras[-1] = copy.deepcopy(extras)
        elif extras:
            self._add_to_last_call(extras)
        self._real.append(step)
        self._outcome, self._used, self._unobserved = (action, step.info), False, 0
        self.stored += 1

    def fail(self) -> None:
        """The replies that led to it are trained on, or the model would not learn to avoid it."""
        self._conversation.failed, self._used = True, False
        self._keep_noted()

    def note_crash(self, error: BaseException) -> None:
        """An agent's exception fails its episode, unless no agent gets as far as a reply."""
        self.counts["agent_errors"] = 1
        self.fail()
        self._client.idle_crashes += not self._has_replies()
        if self._client.idle_crashes >= _MOST_IDLE_CRASHES:
            raise RuntimeError(
                f"{_MOST_IDLE_CRASHES} agents in a row have raised before any reply, so there is "
                f"nothing to train on. The last raised {type(error).__name__}: {error}"
            ) from error

    def take_counts(self) -> dict[str, int]:
        """The metrics of the episode that has ended."""
        counts, self.counts = self.counts, dict.fromkeys(_COUNTS, 0)
        if self._log and "calls" in counts:
            for address in self._addresses:
                counts["open_requests"] |= address.left_open
            for call in self._log.calls:
                counts["calls"] += 1
                counts["reply_tokens"] += len(call.draft.tokens)
                counts["cut_replies"] += call.draft.finish_reason == "length"
        return counts

    def start_episode(self) -> None:
        self._check_observed()
        for address in self._addresses:  # A Loop may reset its env within the block.
            address.close()
        played = self._conversation
        if self._log:
            add_calls(played, self._log.calls[: self._log.observed])
        if self.groups and self._group and self._sender:
            transcript = Transcript(
                played.messages, played.others, *self._outcome, played.reward, played.failed
            )
            self.groups.fill(self._sender, self._group, played, transcript, self.episodes)
            self.episodes = []
        self._conversation, self._history, self._outcome = Conversation(), History(), (None, {})
        self._group, self._acted, self._noted, self._real = None, None, [], []
        self._log, self._addresses, self._used = None, [], False

    @contextlib.contextmanager
    def off_the_clock(self) -> Iterator[None]:
        """Waits for the model and the learner do not count, or long replies would time out."""
        self._waits += 1
        self._set_deadline(None)
        try:
            yield
        finally:
            self._waits -= 1
            if self.patience and not self._waits:
                self._set_deadline(asyncio.get_running_loop().time() + self.patience)

    def _set_deadline(self, when: float | None) -> None:
        if self.deadline and not self.deadline.expired():
            self.deadline.reschedule(when)

    def _served(self) -> tuple[int, int]:
        """How many addresses the episode has opened, and how many calls they have answered."""
        return len(self._addresses), len(self._log.calls) if self._log else 0

    def _check_observed(self) -> None:
        if self._group and (self._noted or self._log) and self._used:
            raise RuntimeError(_UNOBSERVED)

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

    def _has_replies(self) -> bool:
        return bool(self._conversation.tokens or self._noted or (self._log and self._log.calls))

    def _add_to_last_call(self, extras: dict[str, Nest]) -> None:
        if not (self._log and self._log.calls) or self._log.calls[-1].extras:
            raise ValueError(
                "agent.observe got extras, which go with the latest reply, but the agent has had "
                "no new reply. Give extras only after a call to the address."
            )
        self._log.calls[-1].extras = copy.deepcopy(extras)

    def _out_of_room(self, tokens: int, messages: list[Message]) -> OutOfRoom:
        if self._has_replies() or not tokens:
            if not (self._real and self._real[-1].done):  # Or the episode had already ended.
                self.counts["out_of_room"] = 1
                self._conversation.out_of_room = True
                self.fail()
            return OutOfRoom(tokens, None)
        self.counts["long_prompts"] = 1
        self._long_prompts += 1
        if self._long_prompts == _MOST_LONG_PROMPTS:
            raise ValueError(
                f"{_MOST_LONG_PROMPTS} prompts in a row left no room for a reply. Shorten them, or "
                "raise algo.max_tokens up to the model's context."
            )
        return OutOfRoom(tokens, "".join(str(x["content"]) for x in messages))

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
        if self._log:
            self._log.observed = len(self._log.calls)
            self._long_prompts = 0 if self._log.calls else self._long_prompts


def _with_reply(messages: list[Message], reply: str) -> list[Message]:
    if has_opening(messages) and isinstance(opening := messages[-1]["content"], str):
        return [*messages[:-1], messages[-1] | {"content": opening + reply}]
    return [*messages, {"role": "assistant", "content": reply}]
