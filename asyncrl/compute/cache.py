"""Repairs torch's cache of compiled code, which a killed compiler or a full disk can damage. torch
takes every file there to be whole, so `Compiler` calls this around each compilation."""

import contextlib
import re
import struct
import tempfile
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock

from asyncrl import internals

_ELF64 = struct.Struct("<5s35xQ10xHH")
"""From a library's header: its kind, and the offset, row size and row count of its last table."""


def remove_truncated_libraries() -> None:
    """Loading a truncated library would end the process with a bus error that nothing can catch."""
    cache = Path(internals.compile_cache_folder())
    for path in cache.glob("*/*.so"):
        lock = FileLock(cache / "locks" / f"{path.name.partition('.')[0]}.lock", timeout=0)
        # Another process may have removed the file, or may hold torch's lock as it writes it.
        with contextlib.suppress(FileNotFoundError, TimeoutError):
            if _is_truncated(path):
                with lock:
                    if _is_truncated(path):  # Its writer may have finished since the first look.
                        path.unlink()


@contextlib.contextmanager
def bypassed(failure: str) -> Iterator[None]:
    """Within this context, torch compiles with an empty cache.

    If that succeeds, the usual cache loses the files that the error text `failure` names, and its
    own copy of each file that was just made. The next run makes them again.
    """
    cache = Path(internals.compile_cache_folder())
    with tempfile.TemporaryDirectory() as folder:
        with (
            internals.fresh_compile_cache(dir=folder, delete=False),
            internals.inductor_config.patch(cpp_cache_precompile_headers=False),
        ):
            yield
        (fresh,) = Path(folder).iterdir()
        suspects = [cache / path.relative_to(fresh) for path in fresh.rglob("*")]
    for named in re.findall(rf"{re.escape(str(cache))}/(\w\w/\w+)\.", failure):
        suspects += cache.glob(f"{named}.*")
    for path in (*suspects, *Path(internals.compiled_headers_folder).rglob("*")):
        if path.is_file() and path.suffix != ".lock":
            path.unlink(missing_ok=True)


def _is_truncated(path: Path) -> bool:
    with path.open("rb") as file:
        header = file.read(_ELF64.size)
    if len(header) < _ELF64.size or not any(header):  # A linker writes the header last.
        return True
    kind, start, row_size, rows = _ELF64.unpack(header)
    return kind == b"\x7fELF\x02" and path.stat().st_size < start + row_size * rows
