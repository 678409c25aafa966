"""Keeps the environment's secrets, and the passwords in URLs, out of what a run records."""

import os
import re
from collections.abc import Callable
from typing import Any

from asyncrl.errors import ConfigError

REFERENCE = re.compile(r"\$\{oc\.env:(\w+)\}")

_SECRET_NAME = re.compile(r"\w*(TOKEN|SECRET|PASSW|CREDENTIAL|APIKEY|(\b|_)KEY(\b|_))\w*", re.I)
_SHORTEST = 8
"""A shorter value would match ordinary words."""
_LOGIN = re.compile(r"(?<=://)[^/\s]+@")


def secrets() -> dict[str, str]:
    """By the name of their variable, longest first."""
    found = [(k, x) for k, x in os.environ.items() if _SECRET_NAME.fullmatch(k)]
    found.sort(key=lambda pair: -len(pair[1]))
    return {name: x for name, x in found if len(x) >= _SHORTEST and not _is_path(x)}


def _is_path(value: str) -> bool:
    """Such as that of a key's file. A secret in base 64 can start with a slash too."""
    return value.startswith("/") and os.path.lexists(value)


def hide(values: Any) -> Any:
    """Each secret becomes `${oc.env:NAME}`, which `reveal` turns back."""
    for name, secret in secrets().items():
        values = _each_text(values, lambda x, a=secret, b=name: x.replace(a, f"${{oc.env:{b}}}"))
    return values


def reveal(values: Any) -> Any:
    def look_up(match: re.Match[str]) -> str:
        if match[1] not in os.environ:
            raise ConfigError(f"This run takes a secret from {match[1]}. Set that variable.")
        return os.environ[match[1]]

    return _each_text(values, lambda text: REFERENCE.sub(look_up, text))


def scrub(values: Any) -> Any:
    """For what is only read: also drops the user and password of each URL."""
    return _each_text(hide(values), lambda text: _LOGIN.sub("", text))


def _each_text(values: Any, change: Callable[..., str]) -> Any:
    if isinstance(values, dict):
        return {key: _each_text(x, change) for key, x in values.items()}
    if isinstance(values, list):
        return [_each_text(x, change) for x in values]
    return change(values) if isinstance(values, str) else values
