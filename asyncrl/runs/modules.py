"""Finds the user's own Python files that a config needs, and copies them to the run's `modules`
folder. Training and evaluation save them, so that the run can be loaded or re-run anywhere."""

import ast
import contextlib
import functools
import importlib.util
import re
import sys
import sysconfig
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from asyncrl.errors import ConfigError
from asyncrl.runs.files import replacing

FOLDER = "modules"

_ENTRY_POINT = re.compile(r"([\w.]+):\w+")
_LARGEST_OWN_BYTES = 5_000_000
"""A larger package outside the current folder counts as a library, since parsing it is slow."""


def named_code(config: object, key: str = "") -> Iterator[tuple[str, object]]:
    """Yield the dotted key and the value of each setting that causes an import."""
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
    """Whether a file is the user's: it is neither installed, nor part of Python or of asyncrl."""
    homes = sysconfig.get_path("stdlib"), Path(__file__).parents[1]
    installed = {"site-packages", "dist-packages"} & set(path.parts)
    if installed or any(path.is_relative_to(home) for home in homes):
        return False
    return not any(x.name in installed_in(x.parent) for x in (path, *path.parents))


def installed_in(folder: Path) -> frozenset[str]:
    """The names that an installer has put in a folder, as `pip install --target` does."""
    return _installed_in(folder, folder.stat().st_mtime_ns) if folder.is_dir() else frozenset()


@functools.lru_cache(maxsize=1024)
def _installed_in(folder: Path, _changed: int) -> frozenset[str]:
    """An egg-info with no version in its name is that of a project under development."""
    lists = [*folder.glob("*.dist-info/RECORD"), *folder.glob("*-*.egg-info/top_level.txt")]
    lines = [x for file in lists for x in file.read_text("utf-8", "replace").splitlines()]
    return frozenset(re.split("[/,]", line)[0] for line in lines)


def find(config: Mapping[str, object]) -> dict[str, Path]:
    """The user's files that a config names or imports, by their path below an import root."""
    return closure(str(value).partition(":")[0] for _, value in named_code(config))


def closure(first: Iterable[str]) -> dict[str, Path]:
    """The user's files that the modules `first` consist of or import, directly or not."""
    names, files, walked = list(first), dict[str, Path](), set[Path]()
    places_of = functools.cache(_own_places)
    while names:
        top, *rest = names.pop().split(".")
        for place in places_of(top):
            if (module := _descend(place, rest)) in walked:
                continue
            walked.add(module)
            for relative, path in _files_of(top, place, module).items():
                if relative not in files:
                    files[relative] = path
                    # A file that Python cannot read imports nothing, and is still saved.
                    with contextlib.suppress(SyntaxError, ValueError):
                        names += imports(ast.parse(path.read_bytes()), Path(relative).parent.parts)
    return files


def included(pattern: str, root: Path) -> dict[str, Path]:
    """The files that a pattern of `run.include` matches. A folder brings all but hidden files."""
    if not Path(pattern).parts or Path(pattern).is_absolute() or ".." in Path(pattern).parts:
        raise ConfigError(f"run.include={pattern} must be a path within the current folder.")
    found = [x for match in root.glob(pattern) for x in (match, *match.rglob("*"))]
    files = {str(x.relative_to(root)): x.absolute() for x in found if x.is_file()}
    return {name: x for name, x in files.items() if "/." not in f"/{name}"}


def data_files(patterns: Sequence[str], run: Path) -> dict[str, Path]:
    """The files of `run.include`, from the current folder or else from the run's copies."""
    found = (included(pattern, root) for root in (run / FOLDER, Path()) for pattern in patterns)
    return {name: path for files in found for name, path in files.items()}


def save(files: Mapping[str, Path], run: Path) -> None:
    for relative, path in files.items():
        content, copy = path.read_bytes(), run / FOLDER / relative
        copy.parent.mkdir(parents=True, exist_ok=True)
        with replacing(copy, durable=False) as file:
            file.write(content)


def saved(run: Path) -> dict[str, Path]:
    """The run's copies, by the same names as `find` and `included` give."""
    files = (x for x in (run / FOLDER).rglob("*") if x.is_file())
    named = {x.relative_to(run / FOLDER).as_posix(): x for x in files}
    return {name: x for name, x in named.items() if x.parent.name != "__pycache__"}


def _own_places(top: str) -> list[Path]:
    """The file or the folders of a top-level module, if they are the user's."""
    if top == "__main__":
        script = Path(getattr(sys.modules[top], "__file__", None) or "").absolute()
        places = [script] if script.suffix == ".py" else []
    elif top == "pip":  # Looking for it breaks later imports of setuptools, and so the compiler.
        return []
    else:
        try:
            spec = importlib.util.find_spec(top) if top.isidentifier() else None
        except (ImportError, ValueError):
            return []
        if spec is None:
            return []
        files = [spec.origin] if spec.has_location and spec.origin else []
        places = [Path(x).absolute() for x in spec.submodule_search_locations or files if x]
    return list(filter(is_own, places))


def _descend(place: Path, parts: Sequence[str]) -> Path:
    """Follow a dotted name's `parts` down to the first module or folder with an __init__.py."""
    for part in parts:
        if not place.is_dir() or (place / "__init__.py").exists():
            break
        place = place / part if (place / part).is_dir() else place / f"{part}.py"
    return place


def _files_of(top: str, place: Path, module: Path) -> dict[str, Path]:
    """The files of `module`, which lies within `place`, the home of the top-level name `top`. A
    package is taken whole, since it may import its own parts by name."""
    files = {}
    for file in module.rglob("*.py") if (module / "__init__.py").exists() else [module]:
        inner = file.relative_to(place).parts
        if file.suffix == ".py" and file.is_file() and "/." not in "/".join(["", *inner]):
            files["/".join([top, *inner]) if inner else place.name] = file
    size = sum(file.stat().st_size for file in files.values())
    if size > _LARGEST_OWN_BYTES and place.parent != Path.cwd():
        warnings.warn(
            f"{module} has {size / 1e6:,.0f} MB of Python, so it counts as a library, and is not "
            f"saved with the run. To save it, start the run from {place.parent}.",
            stacklevel=1,
        )
        return {}
    return files


def imports(tree: ast.AST, package: Sequence[str]) -> Iterator[str]:
    """Yield each dotted name that the code imports, or names as `module:attribute` in a string."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else ()
            module = [*base, *filter(None, [node.module])]
            yield from (".".join([*module, alias.name]) for alias in node.names)
        elif isinstance(node, ast.Constant) and (x := _ENTRY_POINT.fullmatch(str(node.value))):
            yield x[1]
