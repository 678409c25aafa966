"""The user's own modules that a config needs, which are saved with its run."""

import ast
import contextlib
import importlib.util
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from asyncrl.errors import ConfigError
from asyncrl.runs.files import replacing

FOLDER = "modules"

_ENTRY_POINT = re.compile(r"([\w.]+):\w+")


def named_code(config: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Each setting that makes something be imported, with its value."""
    own = re.sub(r"^eval\.(?=env\b)", "", key)
    *groups, name = own.split(".")
    holds_code = (
        name in ("_target_", "factory", "encoder")
        or own in ("algo", "env", "loop", "replay.sampler", "callbacks")
        or groups in (["services"], ["callbacks"], ["env", "wrappers"])
        or (own == "env.id" and re.search("[:.]", str(config)))
    )
    if isinstance(config, Mapping | list):
        for child, value in config.items() if isinstance(config, Mapping) else enumerate(config):
            yield from named_code(value, f"{key}.{child}".removeprefix("."))
    elif config and holds_code:
        yield key, config


def is_own(path: Path) -> bool:
    """Neither installed, nor part of Python or of asyncrl."""
    homes = sysconfig.get_path("stdlib"), Path(__file__).parents[1]
    installed = {"site-packages", "dist-packages"} & set(path.parts)
    return not (installed or any(path.is_relative_to(home) for home in homes))


def find(config: Mapping[str, Any]) -> dict[str, Path]:
    """By path within an import root: those that it names, and all that they import in turn."""
    return closure(str(value).partition(":")[0] for _, value in named_code(config))


def closure(first: Iterable[str]) -> dict[str, Path]:
    names, files = list(first), dict[str, Path]()
    seen = set[str]()
    while names:
        if (name := names.pop()) not in seen:
            seen.add(name)
            for relative, path in _files_of(name):
                if relative not in files:
                    files[relative] = path
                    with contextlib.suppress(SyntaxError, ValueError):
                        names += imports(ast.parse(path.read_bytes()), Path(relative).parent.parts)
    return files


def included(pattern: str, root: Path) -> dict[str, Path]:
    """A folder counts with all that is in it, other than hidden files."""
    if not Path(pattern).parts or Path(pattern).is_absolute() or ".." in Path(pattern).parts:
        raise ConfigError(f"run.include={pattern} must be a path within the current folder.")
    found = [x for match in root.glob(pattern) for x in (match, *match.rglob("*"))]
    files = {str(x.relative_to(root)): x.absolute() for x in found if x.is_file()}
    return {name: x for name, x in files.items() if "/." not in f"/{name}"}


def data_files(patterns: Sequence[str], run: Path) -> dict[str, Path]:
    """Those of the current folder, or else the run's copies."""
    found = (included(pattern, root) for root in (run / FOLDER, Path()) for pattern in patterns)
    return {name: path for files in found for name, path in files.items()}


def save(files: Mapping[str, Path], run: Path) -> None:
    for relative, path in files.items():
        content, copy = path.read_bytes(), run / FOLDER / relative
        copy.parent.mkdir(parents=True, exist_ok=True)
        with replacing(copy, durable=False) as file:
            file.write(content)


def _files_of(name: str) -> Iterator[tuple[str, Path]]:
    """Of a dotted name's module. A package comes whole, since it may import its parts by name."""
    top, *rest = name.split(".")
    if top == "__main__":
        script = Path(getattr(sys.modules[top], "__file__", None) or "").absolute()
        places = [script] if script.suffix == ".py" else []
    else:
        try:
            spec = importlib.util.find_spec(top) if top.isidentifier() else None
        except (ImportError, ValueError):
            return
        found = spec and (
            spec.submodule_search_locations or [spec.origin or ""] * spec.has_location
        )
        places = [Path(x).absolute() for x in found or () if x]
    for place in filter(is_own, places):
        path = place
        for part in rest:  # Through folders that have no __init__.py.
            if path.is_dir() and not (path / "__init__.py").exists():
                path = path / part if (path / part).is_dir() else path / f"{part}.py"
        for file in path.rglob("*.py") if (path / "__init__.py").exists() else [path]:
            inner = file.relative_to(place).parts
            if file.suffix == ".py" and file.is_file() and "/." not in "/".join(["", *inner]):
                yield "/".join([top, *inner]) if inner else place.name, file


def imports(tree: ast.AST, package: Sequence[str]) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else ()
            module = [*base, *filter(None, [node.module])]
            yield from (".".join([*module, alias.name]) for alias in node.names)
        elif isinstance(node, ast.Constant) and (x := _ENTRY_POINT.fullmatch(str(node.value))):
            yield x[1]
