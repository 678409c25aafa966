"""Keeps the environment's secrets, and the passwords in URLs, out of what a run records. Code that
saves a config calls `hide`, and code that saves or prints other text calls `scrub`."""

import os
import re
from collections.abc import Callable
from typing import TypeVar, cast

from asyncrl.errors import ConfigError

REFERENCE = re.compile(r"\$\{oc\.env:(\w+)\}")

_SECRET_NAME = re.compile(r"\w*(TOKEN|SECRET|PASSW|CREDENTIAL|APIKEY|(\b|_)KEY(\b|_))\w*", re.I)
_SHORTEST = 8
"""A value with fewer characters is not treated as a secret, since it would match ordinary words."""
_Values = TypeVar("_Values")
"""Text, or dicts and lists that hold text at any depth."""
_LOGIN = re.compile(r"(?<=://)[^/\s]+@")


def secrets() -> dict[str, str]:
    """The values of the environment variables that look secret, by name, longest first."""
    found = [(k, x) for k, x in os.environ.items() if _SECRET_NAME.fullmatch(k)]
    found.sort(key=lambda pair: -len(pair[1]))
    return {name: x for name, x in found if len(x) >= _SHORTEST and not _is_path(x)}


def _is_path(value: str) -> bool:
    """Whether the value names a file. A secret in base 64 can also start with a slash."""
    return value.startswith("/") and os.path.lexists(value)


def hide(values: _Values) -> _Values:
    """Replace each secret by `${oc.env:NAME}`, which `reveal` turns back into the secret."""
    for name, secret in secrets().items():
        values = _each_text(values, lambda x, a=secret, b=name: x.replace(a, f"${{oc.env:{b}}}"))
    return values


def reveal(values: _Values) -> _Values:
    def look_up(match: re.Match[str]) -> str:
        if match[1] not in os.environ:
            raise ConfigError(f"This run takes a secret from {match[1]}. Set that variable.")
        return os.environ[match[1]]

    return _each_text(values, lambda text: REFERENCE.sub(look_up, text))


def scrub(values: _Values) -> _Values:
    """Hide secrets, and drop the user and password of each URL, which cannot be undone."""
    return _each_text(hide(values), lambda text: _LOGIN.sub("", text))


def _each_text(values: _Values, change: Callable[..., str]) -> _Values:
    if isinstance(values, dict):
        return cast(_Values, {key: _each_text(x, change) for key, x in values.items()})
    if isinstance(values, list):
        return cast(_Values, [_each_text(x, change) for x in values])
    return cast(_Values, change(values)) if isinstance(values, str) else values
