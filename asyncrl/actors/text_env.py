"""The agent and the stepper behind a Loop whose env has Text spaces."""

import asyncio
import contextlib
import copy
import sys
from collections.abc import Iterator
from typing import Any

from asyncrl.actors.agent import AgentCore
from asyncrl.actors.groups import Group, Groups
from asyncrl.actors.single_env import SingleStepper
from asyncrl.actors.stopwatch import Stopwatch
from asyncrl.data import Nest, Step
from asyncrl.envs import contract
from asyncrl.models.chat import Message
from asyncrl.models.generator import Turn
from asyncrl.models.model import DEFAULT_MODULE
from asyncrl.replay.conversations import Conversation
from asyncrl.rpc.tasks import persistently
from asyncrl.rpc.worker import Worker

_SECONDS_TO_CLOSE = 5.0


class OutOfRoom(BaseException):
    """Ends an episode whose conversation is full. `except Exception` does not stop this."""


class TextClient:
    """In the place of an `InferenceClient`. `model` is a `Generator`, or its server's handle."""

    compile_seconds = 0.0

    def __init__(self, model: Any, stopwatch: Stopwatch) -> None:
        self._model, self._stopwatch = model, stopwatch

    async def wait_for(self, version: int) -> None:
        await persistently(self._model.wait_for, version)

    async def reply(self, tokens: list[int], messages: list[Message]) -> Turn:
        self._stopwatch.wait("inference")
        try:
            return Turn(*await persistently(self._model.reply, tokens, messages))
        finally:
            self._stopwatch.wait("inference", -1)


class TextAgent(AgentCore):
    """It keeps the conversation's tokens as they were sampled. The Loop sees only text."""

    _client: Any

    def __init__(self, spec: Any, *args: Any) -> None:
        super().__init__(spec, *args)
        self.deadline: asyncio.Timeout | None = None
        self.patience: float | None = spec.tool_timeout
        self.counts = {"reply_tokens": 0, "cut_replies": 0, "out_of_room": 0, "timeouts": 0}
        """Of the episode in play."""
        self._groups: Groups | None = self._buffers.get(DEFAULT_MODULE)
        self.trains = bool(self._groups)
        self._group: Group | None = None
        self._conversation = Conversation()
        self._pending: tuple[list[Message], Turn] | None = None
        self._used = False
        """Whether the env has been stepped since that reply."""

    async def prepare(self) -> None:
        """Its tickets are those of its groups."""

    async def take_seed(self) -> int | None:
        """Wait for a place in a group, unless this is an evaluation."""
        if not (self._groups and self._sender):
            return None
        with self.off_the_clock():
            self._group = await self._groups.take_place(self._sender)
        if self.on_version:
            await self.on_version(self._group.ticket.result())
        return self._group.seed

    def note_reset(self, obs: Any) -> None:
        if self._groups and self._group:
            self._groups.check_opening(self._group, copy.deepcopy(obs))

    def note_step(self) -> None:
        self._used = True

    async def _act(self, step: Step) -> str:
        if self._sender and not self._group:
            raise RuntimeError("No episode is in play. Call `await self.reset()` before an act.")
        self._check_observed()
        if step is self._acted:
            self._count_unobserved()
        elif self._pending:  # The Loop has answered that reply itself, as with a tool of its own.
            self._append()
        self._pending = self._acted = None
        conversation = self._conversation
        messages = new_messages(step.obs, conversation.messages)
        with self.off_the_clock():
            turn = await self._client.reply(conversation.tokens, messages)
        if not turn.reply:
            self.counts["out_of_room"] = 1
            raise OutOfRoom(len(conversation.tokens) + len(turn.context))
        self._pending, self._acted, self._used = (messages, turn), step, False
        return turn.text

    async def observe(self, action: Any, step: Step, extras: dict[str, Nest] | None = None) -> None:
        if not self._pending or step is self._acted:
            self._refuse_observe()
        if action != self._pending[1].text:
            raise ValueError(
                "agent.observe needs the very reply that the latest agent.act gave, since its "
                "tokens are trained on. Only self.step may be given a changed one. For several "
                "replies to one prompt, use algo.group_size."
            )
        self._conversation.reward += contract.read_reward(step.reward)
        self._append(copy.deepcopy(extras))
        self._acted, self._unobserved = None, 0
        self.stored += 1

    def fail(self) -> None:
        """The reply that led to it is trained on too, or the model would not learn to avoid it."""
        self._conversation.failed = True
        if self._pending:
            self._append()

    def start_episode(self) -> None:
        self._check_observed()
        if self._groups and self._group and self._sender:
            self._groups.fill(self._sender, self._group, self._conversation, self.episodes)
            self.episodes = []
        self._conversation, self._group, self._pending, self._acted = Conversation(), *[None] * 3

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
        if self._group and self._pending and self._used:
            raise RuntimeError(
                "A Loop stepped its env and did not observe the result, so its reward would be "
                "lost. Add `await self.agent.observe(reply, step)` after each step, the last too."
            )

    def _append(self, extras: Nest = None) -> None:
        assert self._pending
        (messages, turn), conversation, self._pending = self._pending, self._conversation, None
        number = len(conversation.extras)
        conversation.tokens += turn.context + turn.reply
        conversation.log_prob += [0.0] * len(turn.context) + turn.log_probs
        conversation.turn += [-1] * len(turn.context) + [number] * len(turn.reply)
        conversation.messages += [*messages, {"role": "assistant", "content": turn.text}]
        conversation.extras.append(extras)
        self.counts["reply_tokens"] += len(turn.reply)
        self.counts["cut_replies"] += turn.cut


def new_messages(obs: Any, earlier: list[Message]) -> list[Message]:
    """An env may give only what is new, or the whole conversation again."""
    messages = contract.read_text(obs, "obs")
    if isinstance(messages, str):
        return [{"role": "user", "content": messages}]
    if not earlier or all(x["role"] != "assistant" for x in messages):
        return messages
    pairs = zip(earlier, messages, strict=False)
    if len(messages) <= len(earlier) or any(
        old != new and {old["role"], new["role"]} != {"assistant"} for old, new in pairs
    ):
        raise ValueError(
            "A conversation can only grow, but this observation changes its earlier messages. "
            "Give only the new ones, or all of the earlier ones and then the new."
        )
    return messages[len(earlier) :]


class TextStepper(SingleStepper):
    _agent: Any
    _begun = _warned = False

    async def run_episode(self, loop: Any) -> None:
        agent = self._agent
        try:
            async with asyncio.timeout(agent.patience) as agent.deadline:
                await loop.run_episode()
        except OutOfRoom as full:
            if not TextStepper._warned:
                print(
                    f"{self.place()} has {full} tokens, which leave no room in algo.max_tokens or "
                    "the model's context, so it was truncated. out_of_room counts these.",
                    file=sys.stderr,
                )
            TextStepper._warned = True
            self._cut()
        except TimeoutError:
            if not agent.deadline.expired():
                raise
            print(
                f"{self.place()} took more than algo.tool_timeout={agent.patience:g} s, so its "
                "episode was truncated and the env is rebuilt.",
                file=sys.stderr,
            )
            agent.fail()
            agent.counts["timeouts"] = 1
            self._cut()
            await self._rebuild()
            loop.env = self.env
        finally:
            agent.deadline = None
        self._report()

    async def reset(self, options: dict[str, Any] | None) -> Step:
        self._go_on()
        self.end_episode()
        self._report()
        self._agent.start_episode()
        if (seed := await self._agent.take_seed()) is not None:
            self.seed = seed
        self._begun, self._counted = True, len(self._agent.episodes)
        step, self._playing = await self._reset_env(options), True
        self._agent.note_reset(step.obs)
        return step

    def drop_episode(self) -> None:
        super().drop_episode()
        self._agent.fail()
        self._report()

    def _vet(self, action: Any) -> str:
        if not isinstance(action, str):
            raise ValueError(f"{self.place()} was given action {action!r}, which is not text.")
        self._agent.note_step()
        return action

    def _cut(self) -> None:
        """It counts in the score even if it had no step."""
        self.end_episode()
        if self._begun and len(self._agent.episodes) == self._counted:
            self._agent.episodes.append((0.0, 0))
            self.whole = False

    def _report(self) -> None:
        for name, count in self._agent.counts.items() if self._begun else ():
            self.tally.add(name, count)
        self._begun, self._agent.counts = False, dict.fromkeys(self._agent.counts, 0)

    async def _rebuild(self) -> None:
        """Its thread may be stuck for ever, so it is left behind."""
        limit, learned = self.max_steps, self.wrappers.state_dict()
        self._thread = self._new_thread()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.discard(), _SECONDS_TO_CLOSE)
        self._thread = self._new_thread()
        await self.open(self.request)
        await self.load_wrappers(learned, self._agent.trains)
        await self.catch_up()
        self.max_steps = limit

    def _new_thread(self) -> Worker | None:
        if self._thread:
            self._thread.close()
        return self._thread and Worker()
