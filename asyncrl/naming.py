"""Converts import paths such as `my_module.MyClass` to objects and back, so that a config can name
the user's code. It also checks the arguments that a config gives to such an object."""

import contextlib
import importlib
import inspect
import pkgutil
import sys
import traceback
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import asyncrl
from asyncrl.errors import ConfigError, suggest

# What this process has named or found. It alone can resolve the classes of a script or notebook.
_given: dict[str, object] = {}
_names: dict[int, tuple[object, str]] = {}


def locate(path: object, key: str) -> Any:
    """The class or function that `package.module.Name` names. `key` is the setting that has it."""
    if callable(path):
        return path
    if not isinstance(path, str) or not path.strip():
        raise ConfigError(f"{key}={path!r} is not an import path, such as my_module.MyClass.")
    found = _given[path] if path in _given else _import(path, key)
    if not callable(found):
        raise ConfigError(f"{key}={path} is a {type(found).__name__}. Name a class or a function.")
    _names.setdefault(id(found), (found, path))
    return found


def name_of(target: object) -> str:
    """A name that `locate` resolves: anywhere if `target` is importable, and otherwise here."""
    name = getattr(target, "__qualname__", f"<{type(target).__name__}>")
    if name in dir(asyncrl) and getattr(asyncrl, name) is target:
        return f"asyncrl.{name}"
    if id(target) in _names:
        return _names[id(target)][1]
    path = f"{getattr(target, '__module__', '__main__')}.{name}"
    if "<" in path or inspect.ismethod(target):
        path += f"<{uuid.uuid4().hex[:8]}>"
    _given[path] = target
    _names[id(target)] = target, path
    return path


@contextlib.contextmanager
def forgetting(modules: Collection[str]) -> Iterator[None]:
    """Within this, paths in those top-level modules are imported anew."""
    hidden = {path: _given.pop(path) for path in list(_given) if path.split(".")[0] in modules}
    try:
        yield
    finally:
        _given.update(hidden)


def parameters_of(target: Callable[..., object]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(target).parameters
    except ValueError:  # A class written in C may not say, so it could take anything.
        return inspect.signature(lambda **kwargs: None).parameters


def check_arguments(
    target: Callable[..., object], arguments: Mapping[str, object], key: str, positional: int = 0
) -> None:
    """Refuse keyword arguments that `target` does not take, or lacks. `key` is their group.

    Its first `positional` parameters will be given by position.
    """
    parameters = list(parameters_of(target).values())
    parameters = [p for i, p in enumerate(parameters) if i >= positional or p.kind is p.VAR_KEYWORD]
    named = {p.name: p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)}
    open_ended = any(p.kind is p.VAR_KEYWORD for p in parameters)
    for name in arguments:
        if name not in named and not open_ended:
            raise ConfigError(
                f"Unknown key {key}.{name}: {name_of(target)} has no such argument. "
                + suggest(name, named)
            )
    for name, parameter in named.items():
        if parameter.default is parameter.empty and name not in arguments:
            fix = f"Add +{key}.{name}=..."
            if key[-1].isdigit() and positional:  # An override cannot reach into a list.
                fix = f"Write it as {{_target_: {name_of(target)}, {name}: ...}}."
            raise ConfigError(f"{name_of(target)} needs {name}. {fix}")


def _import(path: str, key: str) -> object:
    parts = path.replace(":", ".").split(".")
    in_main = parts[0] == "__main__" and hasattr(sys.modules["__main__"], parts[-1])
    if "<" in path or (parts[0] == "__main__" and not in_main):
        raise ConfigError(
            f"{key}={path} was defined in a script, a notebook or a function, so only that can "
            f"use it. Move it to a module, and set {key} to its import path."
        )
    if len(parts) < 2 or not all(parts) or "/" in path or parts[1] == "py":
        raise ConfigError(
            f"{key}={path} is not an import path. For MyClass in my_file.py, write my_file.MyClass."
        )
    found: object = None
    for depth, part in enumerate(parts):
        if depth and hasattr(found, part):
            found = getattr(found, part)
            continue
        module = ".".join(parts[: depth + 1])
        try:
            found = importlib.import_module(module)
        except Exception as error:
            is_absent = isinstance(error, ModuleNotFoundError) and error.name == module
            cause = _lack(found, part) if is_absent else _cause(error)
            raise ConfigError(f"{key}={path} cannot be imported: {cause}") from None
    return found


def _lack(parent: Any, name: str) -> str:
    if parent is None:
        nearby = [module.name for module in pkgutil.iter_modules(["."])]
        hint = suggest(name, nearby) if nearby else "Run from its folder, or install it."
        return f"there is no module {name} here or among the installed packages. {hint}"
    members = [key for key in dir(parent) if key[0].isalpha()]
    return f"{parent.__name__} has no {name}. {suggest(name, members)}"


def _cause(error: Exception) -> str:
    if isinstance(error, SyntaxError):
        return f"SyntaxError: {error.msg} ({error.filename}, line {error.lineno})."
    frames = traceback.extract_tb(error.__traceback__)
    frame = next((x for x in reversed(frames) if x.name == "<module>"), frames[-1])
    return f"{type(error).__name__}: {error} ({frame.filename}, line {frame.lineno})."
