"""The calls that an episode has made to its address, and the sequences of tokens that they form."""

from dataclasses import dataclass

from asyncrl.data import Nest
from asyncrl.models.chat_template import Message
from asyncrl.models.completer import Draft, Earlier, Query
from asyncrl.replay.conversations import Conversation


@dataclass(eq=False)
class Call:
    """One reply that the agent has been given, in whole or in part."""

    query: Query
    prompt: list[int]
    parent: "Call | None"
    """The call whose prompt and reply this prompt starts with."""
    draft: Draft
    extras: Nest = None

    def messages(self) -> list[Message]:
        """The query's messages, and then the reply with all the text that was sampled."""
        reply: Message = {"role": "assistant", "content": self.draft.content + self.draft.withheld}
        if self.draft.reasoning:
            reply["reasoning_content"] = self.draft.reasoning
        if self.draft.calls:
            reply["tool_calls"] = [{"type": "function", "function": x} for x in self.draft.calls]
        return [*self.query.messages, reply]

    def as_earlier(self) -> Earlier:
        return Earlier(self.prompt + self.draft.tokens, len(self.query.messages) + 1)


def find_parent(calls: list[Call], query: Query) -> Call | None:
    """The call that holds most of the query's messages. Of equals, it is one not yet extended."""
    given, extended = list(map(_meaning, query.messages)), {x.parent for x in calls}
    fitting = (
        call
        for call in reversed(calls)
        if call.draft.finish_reason
        and call.query.tools == query.tools
        and list(map(_meaning, call.messages())) == given[: len(call.query.messages) + 1]
    )
    return max(fitting, key=lambda x: (len(x.query.messages), x not in extended), default=None)


def add_calls(conversation: Conversation, calls: list[Call]) -> None:
    """Add a sequence for each call that no other extends.

    Each reply is trained on once. Where calls branch, the later sequences have it as context.
    """
    # The replies of `act` count as one call, so an episode with no others has the weight 1.
    conversation.weight = 1 / max(len(calls) + bool(conversation.tokens), 1)
    numbers = {call: len(conversation.extras) + i for i, call in enumerate(calls)}
    conversation.extras += [call.extras for call in calls]
    extended = {x.parent for x in calls}
    for last in (x for x in calls if x not in extended):
        tokens = last.prompt + last.draft.tokens
        log_prob, turn = [0.0] * len(tokens), [-1] * len(tokens)
        call: Call | None = last
        while call and call in numbers:
            span = slice(len(call.prompt), len(call.prompt) + len(call.draft.tokens))
            log_prob[span] = call.draft.log_probs
            turn[span] = [numbers.pop(call)] * len(call.draft.tokens)
            call = call.parent
        conversation.add_sequence(tokens, log_prob, turn, last.messages())


def _meaning(message: Message) -> object:
    """What stays of a reply that a client strips, or whose tool calls it writes anew."""
    if message["role"] != "assistant":
        return message
    return message["content"].strip(), [x["function"] for x in message.get("tool_calls", [])]
