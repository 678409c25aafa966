"""The exceptions that asyncrl raises, and two functions that improve error messages."""

import contextlib
import difflib
from collections.abc import Iterable, Iterator


class ConfigError(ValueError):
    """Bad input: the message names the cause and the fix, and needs no traceback."""


class EnvError(RuntimeError):
    """An env broke the Gymnasium contract, for example by returning a NaN."""


class RemoteError(RuntimeError):
    """A remote method raised. The message holds the original traceback."""


class Unavailable(RuntimeError):
    """The part that a call went to died. The call ran at most once."""


class UnavailableBeyond(RemoteError, Unavailable):
    """A remote method raised because a part that it called died, so no code is at fault."""


class PartFailed(RuntimeError):
    """A part of a program raised or died. The message names it, with its traceback."""


def suggest(found: object, choices: Iterable[str]) -> str:
    """The closing sentence of a message about a wrong name: the nearest choice, or all of them."""
    by_lowercase = {choice.lower(): choice for choice in choices}
    nearest = difflib.get_close_matches(str(found).lower(), by_lowercase, n=1)
    if nearest:
        return f"Did you mean {by_lowercase[nearest[0]]}?"
    return f"Choose from: {', '.join(sorted(by_lowercase.values())) or '(none)'}."


@contextlib.contextmanager
def writing(path: object) -> Iterator[None]:
    """Add `path` to the error of a failed write, which names no file by itself."""
    try:
        yield
    except OSError as error:
        if error.errno and not error.filename:
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise
