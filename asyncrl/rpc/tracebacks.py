"""An exception as text for another process."""

import re
import traceback
from pathlib import Path

_PLUMBING = tuple(str(Path(__file__).parents[1] / name) for name in ("rpc", "launch"))


def describe(error: BaseException) -> str:
    """The traceback, without the frames that only carried the call."""
    report = traceback.TracebackException.from_exception(error)
    if own := [frame for frame in report.stack if not frame.filename.startswith(_PLUMBING)]:
        report.stack[:] = own
    unawaited = re.search("'coroutine' object|<coroutine object", str(error))
    return "".join(report.format()).rstrip() + ("\nA call lacks its `await`." if unawaited else "")
