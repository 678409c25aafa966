"""Copies the user's code into the run's folder when a SLURM job is submitted. Every start of the
job imports from that copy, so that later edits do not change a queued or running job."""

import os
import shutil
import sys
from collections.abc import Collection, Iterator
from pathlib import Path

from asyncrl.errors import ConfigError
from asyncrl.runs.modules import installed_in

_MOST_FILES = 10_000
_LARGEST_COPIED = 1_000_000
_NOT_CODE = ("pyvenv.cfg", "conda-meta", "summary.json", "sweep.json")
"""A folder that holds one of these names is an environment, a run or a sweep."""


def find_code() -> list[list[Path]]:
    """List the code to copy. Each list has an import root first, and then the files within it.

    The roots are the current folder and PYTHONPATH. Packages installed in PYTHONPATH are left out.
    """
    entries = [".", *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    roots = dict.fromkeys(Path(entry).resolve() for entry in entries)
    code = []
    for root in filter(Path.is_dir, roots):
        code.append([root])
        installed = frozenset() if root == Path.cwd().resolve() else installed_in(root)
        for path in _files(root, installed):
            code[-1].append(path)
            if len(code[-1]) > _MOST_FILES:
                raise ConfigError(
                    f"A job runs from a copy of {root}, but that has over {_MOST_FILES:,} files. "
                    "Submit from a folder that holds only your code."
                )
    return code


def save_code(code: list[list[Path]], folder: Path) -> None:
    """Copy each root to a numbered folder. Large files other than Python's are linked instead."""
    partial = folder.with_name(f".{folder.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    for number, (root, *files) in enumerate(code):
        (partial / str(number)).mkdir(parents=True)
        for path in files:
            copy = partial / str(number) / path.relative_to(root)
            copy.parent.mkdir(parents=True, exist_ok=True)
            if path.is_file() and (path.suffix == ".py" or path.stat().st_size <= _LARGEST_COPIED):
                shutil.copy2(path, copy)
            else:
                copy.symlink_to(path)
    partial.rename(folder)


def roots(folder: Path) -> list[Path]:
    return sorted(folder.glob("[0-9]*"), key=lambda path: int(path.name))


def use_code(folder: Path) -> None:
    """Import from the copy first, and no longer from the current folder."""
    copies = map(str, roots(folder))
    sys.path[:] = [*copies, *(x for x in sys.path if Path(x).resolve() != Path.cwd().resolve())]


def _files(folder: Path, installed: Collection[str] = ()) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        # A job still starts in the current folder, so it can open any file that is not copied.
        if path.name.startswith(".") or path.name == "__pycache__" or path.name in installed:
            continue
        if path.is_symlink() or path.is_file():
            yield path
        elif path.is_dir() and not any((path / name).exists() for name in _NOT_CODE):
            yield from _files(path)
