"""Lists the components of a git repository for `Repo`: the classes and scripts that can be run.
They come from its components.yaml, or else from parsing its source, which is never imported."""

import ast
import contextlib
import re
import tarfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import TypeVar

import msgspec

from asyncrl.errors import ConfigError, suggest
from asyncrl.registry import limited_yaml
from asyncrl.runs.files import FORMAT, check_format

NAME = "components.yaml"
LARGEST = 10**6

_Struct = TypeVar("_Struct", bound=msgspec.Struct)
_NOT_OFFERED = re.compile(
    r"(^|/)(tests?|docs?|build|\.[^/]*)/|(^|/)(test_[^/]*|setup|conftest)\.py$"
)


class Component(msgspec.Struct, omit_defaults=True, rename={"cls": "class"}):
    cls: str | None = None
    script: str | None = None
    about: str | None = None
    arguments: dict[str, object] = {}
    method: str | None = None
    method_arguments: dict[str, object] = {}
    env: str | None = None
    env_kwargs: dict[str, object] = {}
    file: str | None = None
    load: str | None = None
    act: str | None = None
    versions: dict[str, str] = {}


class Manifest(msgspec.Struct, omit_defaults=True):
    format: int
    requirements: list[str] | None = None
    components: dict[str, Component] = {}


def read(content: bytes, where: object) -> Manifest:
    values = limited_yaml.load(content, where, LARGEST)
    if not (isinstance(values, dict) and isinstance(values.get("components"), dict)):
        raise ConfigError(f"{where} needs `components:`, with a name indented below it for each.")
    listed = values.pop("components")
    check_format(values := {"format": FORMAT} | values, where)
    manifest = _convert(values, Manifest, where)
    for name, each in listed.items():
        if not isinstance(name, str):
            raise ConfigError(f"{where}: the name {name} is not text. Put it in quotes.")
        manifest.components[name] = component(each, f"{where}, component {name}")
    return manifest


def component(values: object, where: str) -> Component:
    found = _convert(values, Component, where)
    if bool(found.cls) == bool(found.script):
        raise ConfigError(f"{where} needs either `class: module.Name` or `script: file.py`.")
    for key, path in {"class": found.cls, "load": found.load}.items():
        if path and not re.fullmatch(r"\w+([.:](?!py\b)\w+)+", path):
            raise ConfigError(
                f"{where}: {key}: {path!r} is not an import path such as module.name."
            )
    for path in filter(None, [found.script, found.file, *found.versions.values()]):
        if PurePosixPath(path).is_absolute() or ".." in PurePosixPath(path).parts or "\\" in path:
            raise ConfigError(f"{where}: {path} must be a path within the repository, with /.")
    for key in [*found.arguments, *found.method_arguments, *found.env_kwargs]:
        if ":" in key:
            raise ConfigError(f"{where}: {key!r} needs a space after its colon.")
    return found


def in_archive(archive: Path, where: str) -> Manifest:
    if (content := committed(archive)) is not None:
        return read(content, f"{NAME} of {where}")
    with tarfile.open(archive) as tar:
        return _infer(tar)


def committed(archive: Path) -> bytes | None:
    """The content of the components.yaml in a commit's archive, or None if there is none."""
    with tarfile.open(archive) as tar:
        for member in tar:
            if member.name in (NAME, "components.yml") and member.isfile():
                return _content(tar, member)
    return None


def flags_of(script: Path) -> dict[str, object]:
    """The flags, with their defaults, that a script's calls of `add_argument` declare."""
    with contextlib.suppress(OSError, SyntaxError, ValueError):
        for _, found in _offered(script.name, ast.parse(script.read_bytes())):
            if found.script:
                return found.arguments
    return {}


def as_listed(arguments: dict[str, object], listed: dict[str, object]) -> dict[str, object]:
    """Spell each key as `listed` does, so that `n_steps` becomes `n-steps`."""
    spelled = {key.lstrip("-").replace("-", "_"): key for key in listed}
    return {key if key in listed else spelled.get(key, key): x for key, x in arguments.items()}


def _convert(values: object, kind: type[_Struct], where: object) -> _Struct:
    known = [field.encode_name for field in msgspec.structs.fields(kind)]
    if isinstance(values, dict):
        for key in (key for key in values if key not in known):
            raise ConfigError(f"{where} has the unknown key {key!r}. {suggest(key, known)}")
        values = {key: x for key, x in values.items() if x is not None}
    try:
        return msgspec.convert(values, kind)
    except msgspec.ValidationError as error:
        hint = " Put text in quotes." * bool(re.search("`str.*got `(int|float|bool)", str(error)))
        raise ConfigError(f"{where}: {str(error).replace('$.', '')}.{hint}") from None


def _content(tar: tarfile.TarFile, member: tarfile.TarInfo) -> bytes:
    file = tar.extractfile(member)
    return file.read(LARGEST + 1) if file else b""


def _infer(tar: tarfile.TarFile) -> Manifest:
    """Make a component of each public class, and of each file that is a script."""
    found: list[tuple[str, Component]] = []
    for member in tar:
        wanted = member.name.endswith(".py") and not _NOT_OFFERED.search(member.name)
        if wanted and member.isfile() and member.size <= LARGEST:
            # A file that does not parse is not listed, and can still be run by its path.
            with contextlib.suppress(SyntaxError, ValueError, RecursionError, MemoryError):
                found += _offered(member.name, ast.parse(_content(tar, member)))
    counts = Counter(name for name, _ in found)
    named = {name if counts[name] == 1 else x.cls or x.script or name: x for name, x in found}
    return Manifest(FORMAT, components=named)


def _offered(path: str, tree: ast.Module) -> Iterator[tuple[str, Component]]:
    module = path.removeprefix("src/").removesuffix(".py").removesuffix("/__init__").split("/")
    for node in tree.body if all(map(str.isidentifier, module)) else ():
        if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
            inits = [
                x for x in node.body if isinstance(x, ast.FunctionDef) and x.name == "__init__"
            ]
            defaults = dict(_defaults(inits[0].args)) if inits else {}
            cls = ".".join([*module, node.name])
            yield node.name, Component(cls=cls, about=_about(node), arguments=defaults)
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
    options = [call for call in calls if getattr(call.func, "attr", None) == "add_argument"]
    guards = (ast.unparse(node.test) for node in tree.body if isinstance(node, ast.If))
    if options or "__name__ == '__main__'" in guards:
        flags = dict(pair for call in options for pair in _flag(call))
        yield module[-1], Component(script=path, about=_about(tree), arguments=flags)


def _defaults(arguments: ast.arguments) -> Iterator[tuple[str, object]]:
    by_position = zip(reversed(arguments.args), reversed(arguments.defaults), strict=False)
    by_name = zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)
    for argument, default in [*reversed(list(by_position)), *by_name]:
        yield from ((argument.arg, value) for value in _scalar(default))


def _flag(call: ast.Call) -> Iterator[tuple[str, object]]:
    names = [str(x) for node in call.args for x in _scalar(node) if str(x).startswith("--")]
    keywords = {keyword.arg: _scalar(keyword.value) for keyword in call.keywords}
    if names and keywords.get("action") == ["store_true"]:
        yield names[0][2:], False
    elif names and "action" not in keywords:
        # A switch is given by its presence, so a flag whose value is true or false has no default.
        default = next(iter(keywords.get("default", [])), None)
        yield names[0][2:], None if isinstance(default, bool) else default


def _scalar(node: ast.expr | None) -> list[object]:
    """A list with the node's value if that is a literal which YAML keeps, or an empty list."""
    with contextlib.suppress(ValueError, TypeError):
        if node and isinstance(value := ast.literal_eval(node), str | int | float | None):
            return [value]
    return []


def _about(node: ast.Module | ast.ClassDef) -> str | None:
    return (ast.get_docstring(node) or "").partition("\n")[0] or None
