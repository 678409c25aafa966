"""Tells a `TextAgent` which messages of an observation are new, and refuses any rewriting."""

from dataclasses import dataclass, field
from typing import Any, NoReturn

from asyncrl.envs import contract
from asyncrl.models.chat_template import Message, has_opening

_REPLY = {"role": "assistant"}
"""The env may have been given a reply in a changed form, so its first account of one is taken."""


@dataclass(frozen=True)
class History:
    """An env may give only what is new, or the whole conversation again."""

    messages: list[Message] = field(default_factory=list)
    """The messages so far, as the env knows them."""
    repeated: bool = False
    """Whether the env has given the whole conversation again."""

    def read(self, obs: Any) -> tuple[list[Message], "History"]:
        """The new messages, and the history once the model has replied to them."""
        given = contract.read_text(obs, "obs")
        if isinstance(given, str):
            given = [{"role": "user", "content": given}]
        elif self.messages and self._starts_again(given):
            return self._beyond(given), History([*given, _REPLY], repeated=True)
        return given, History([*self.messages, *given, _REPLY], self.repeated)

    def _starts_again(self, given: list[Message]) -> bool:
        roles = [x["role"] for x in (given[:-1] if has_opening(given) else given)]
        if not roles:
            return bool(given)
        if "assistant" in roles or (self.repeated and roles[0] != "tool"):
            return True
        if roles[0] in ("system", "developer"):
            return "user" in roles or given[0] == self.messages[0]
        return len(roles) > 1 and given[0] == self.messages[0]

    def _beyond(self, given: list[Message]) -> list[Message]:
        earlier, places = [self.messages[x] for x in _turns(self.messages)], _turns(given)
        for old, place in zip(earlier, places, strict=False):
            if given[place] != old and not (old is _REPLY and given[place]["role"] == "assistant"):
                _refuse(f"its message {place} is {given[place]!r:.100}, in place of {old!r:.100}")
        if len(places) <= len(earlier):
            _refuse(f"it has {len(given)} messages, and the conversation has {len(earlier)}")
        return given[places[len(earlier) - 1] + 1 :]


def _turns(messages: list[Message]) -> list[int]:
    """The place of each turn's last message. An opening and its reply may be one message or two."""
    speaks = [x["role"] == "assistant" for x in messages] + [False]
    return [x for x in range(len(messages)) if not (speaks[x] and speaks[x + 1])]


def _refuse(difference: str) -> NoReturn:
    raise ValueError(
        f"A conversation can only grow, but this observation starts it again: {difference}. Give "
        "only the new messages, or all of the earlier ones and then the new. To go on from a "
        "summary, end the episode and make the summary the next one's prompt."
    )
