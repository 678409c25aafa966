"""Chooses the few settings that a row of the registry's tables shows, so that no two groups of
seeds look the same. rows.py makes a `Family` for each algorithm and env on a page."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from asyncrl.runs.entries import Entry
from asyncrl.runs.groups import differing, value

_FEWEST_SHOWN = 4
_LONGEST_WORD = 100

Settings = Mapping[str, str]


class Family:
    """Groups of seeds that could be taken for each other: those of one algorithm on one env."""

    def __init__(self, kinds: Iterable[Sequence[Settings]]) -> None:
        """`kinds` has the groups' settings for each kind of run. Only varied settings count."""
        kinds = list(kinds)
        keys = {key for kind in kinds for key in differing(kind)}
        self._members = [{key: x.get(key, "null") for key in keys} for kind in kinds for x in kind]
        self._counts = {key: Counter(x[key] for x in self._members) for key in keys}
        self._usual = {key: x.most_common(1)[0][0] for key, x in self._counts.items()}
        self._keys = sorted(keys, key=lambda key: (-len(self._counts[key]), key))

    def words(self, entry: Entry) -> list[str]:
        """Show a run's rarest settings as `key=value`, and as many more as tell it from the others.

        Of two groups that differ in a setting, at least one has an unusual value. That group shows
        the value, unless a setting that it already shows tells the two apart.
        """
        own = {key: entry.settings.get(key, "null") for key in self._keys}
        unusual = [key for key in self._keys if own[key] != self._usual[key]]
        unusual.sort(key=lambda key: self._counts[key][own[key]])
        shown = list(dict.fromkeys(unusual + self._keys))[:_FEWEST_SHOWN]
        for other in self._members:
            if all(own[key] == other[key] for key in shown):
                shown += [key for key in unusual if own[key] != other[key]][:1]
        words = {key: _fitted(f"{key}={value(entry, key)}") for key in shown}
        if len(shown) < len(self._keys):
            return [*words.values(), "…"]
        return [words[key] for key in self._keys]  # Rows that show them all keep one order.


def _fitted(word: str) -> str:
    """Shorten a long word. A hash keeps apart two words that differ only near their ends."""
    if len(word) <= _LONGEST_WORD:
        return word
    return f"{word[: _LONGEST_WORD - 10]}… #{hashlib.sha256(word.encode()).hexdigest()[:6]}"
