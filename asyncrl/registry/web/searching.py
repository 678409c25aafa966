"""Turns the text in the registry's search box into SQL, and a run's settings into the text that the
SQL searches. Both get one spelling, so that `lr=1e-3` finds `algo.lr=0.001`."""

import contextlib
import functools
import importlib.resources
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import yaml

from asyncrl.registry import limited_yaml
from asyncrl.runs.entries import spelled
from asyncrl.runs.files import flatten

LONGEST = 200

_WORD = re.compile(r"""(?:"[^"]*"|(?<!\w)'[^']*'|\[.*?\](?!\S)|\{.*?\}(?!\S)|\S)+""")
"""One word of a search. A space within quotes or brackets does not end the word."""
_SHORT_FORMS = {"env.id": "env", "env.factory": "env"}


def condition(text: str) -> tuple[str, list[str]]:
    """A condition on the columns `words` and `settings`, and the values of its placeholders."""
    tests, values = [], []
    for word in map(_unquoted, _WORD.findall(text.casefold())):
        ways = list(_alternatives(word))
        each = [" AND ".join(["instr(settings, ?)"] * len(way)) for way in ways]
        tests.append(f"({' OR '.join(['instr(words, ?)', *each])})")
        values += [word, *(line for way in ways for line in way)]
    return " AND ".join(tests), values


def settings_text(settings: Iterable[tuple[str, object]]) -> str:
    """Write a line for each setting, and another under any shorter key that it has."""
    lines = []
    for key, value in settings:
        short = _SHORT_FORMS.get(key) or key.removesuffix("._target_")
        lines += [_line(x, spelled(value)) for x in (key, short)]
    return "".join(dict.fromkeys(lines))


def presets(settings: Mapping[str, object]) -> Iterator[tuple[str, str]]:
    """The shipped files, such as `env=cartpole`, that these settings agree with most closely."""
    for group in ("env", "algo"):
        fitting = {
            name: own.keys()
            for name, own in _presets(group).items()
            if all(spelled(settings.get(key)) == spelled(x) for key, x in own.items())
        }
        for name, keys in fitting.items():
            if not any(keys < others for others in fitting.values()):
                yield group, name


def typed(command: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Yield a command's words such as `env=my_preset`, since a config does not name its files."""
    for word in command:
        if found := re.fullmatch(r"\+*(\w+)=([^,]+)", word):
            yield found[1], found[2]


@functools.cache
def _presets(group: str) -> dict[str, dict[str, object]]:
    found, folder = {}, Path(str(importlib.resources.files("asyncrl.configs")), group)
    for file in folder.glob("*.yaml"):
        values = yaml.safe_load(text := file.read_text(encoding="utf-8"))
        is_global = "@package _global_" in text
        found[file.stem] = flatten(values if is_global else {group: values})
    return found


def _alternatives(word: str) -> Iterator[list[str]]:
    """Yield lists of settings lines. The word matches a run that has every line of one list."""
    key, equals, value = word.lstrip("+").partition("=")
    if not equals:
        return
    yield [_line(key, value)]
    if value.startswith("{"):
        with contextlib.suppress(LookupError, TypeError, ValueError):  # Then it is plain text.
            spaced = value.replace(":", ": ").encode()
            if leaves := flatten({key: limited_yaml.load(spaced, "The search", 10 * LONGEST)}):
                yield [_line(name, spelled(x)) for name, x in leaves.items()]
    elif "," in value and "[" not in value:  # The values of a sweep.
        yield from ([_line(key, x)] for x in value.split(","))


def _line(key: str, value: str) -> str:
    """Write one setting with its numbers, quotes and spaces in a standard form."""
    parts = (_unquoted(x.strip()) for x in re.split(r"([\[\]{},:])", _unquoted(value)))
    return f".{key}={''.join(map(_number, parts))}\n".casefold()


def _number(text: str) -> str:
    try:
        return str(float(text))
    except ValueError:
        return text


def _unquoted(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text
