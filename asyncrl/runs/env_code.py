"""Hashes the user's code that makes an env. The hash goes into a run's env label, so that two
different envs with one name do not share a leaderboard."""

import ast
import contextlib
import hashlib
import inspect
import sys
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from asyncrl.runs import modules


def digest(makers: Sequence[tuple[str, str]], data: Mapping[str, Path]) -> str | None:
    """Hash the classes and functions in `makers`, given as (module, name), and the `data` files.

    Comments, layout and unrelated code in the same file make no difference. The result is None if
    no maker is the user's own code.
    """
    texts = {text for module, name in makers for text in _sources(module, name)}
    if not texts:
        return None
    files = [path.read_bytes().replace(b"\r\n", b"\n") for _, path in sorted(data.items())]
    return hashlib.sha256(b"\0".join([*map(str.encode, sorted(texts)), *files])).hexdigest()[:8]


def _sources(module: str, name: str) -> Iterator[str]:
    """Yield the code that defines the name, and that of the user's modules which it imports."""
    home, top = sys.modules.get(module), name.partition(".")[0]
    path = Path(getattr(home, "__file__", None) or "")
    if path.suffix != ".py" or not path.is_file():  # A notebook keeps only its functions' text.
        found = getattr(home, top, None) if module == "__main__" else None
        for each in filter(inspect.isfunction, [found, *getattr(found, "__dict__", {}).values()]):
            with contextlib.suppress(OSError, SyntaxError):
                yield ast.unparse(ast.parse(textwrap.dedent(inspect.getsource(each))))
    elif modules.is_own(path.absolute()):
        needed = ast.Module(_needed(ast.parse(path.read_bytes()).body, top), [])
        yield ast.unparse(needed)
        package = (getattr(home, "__package__", None) or "").split(".")
        for other in set(modules.closure(modules.imports(needed, package)).values()) - {path}:
            with contextlib.suppress(SyntaxError, ValueError):  # Such a file cannot have run.
                yield ast.unparse(ast.parse(other.read_bytes()))


def _needed(body: list[ast.stmt], name: str) -> list[ast.stmt]:
    """The statements of a module that define `name`, and all that those statements depend on."""
    bound, wanted, kept = {x: set(_bound_by(x)) for x in body}, {name}, set[ast.stmt]()
    while new := [x for x in body if x not in kept and bound[x] & wanted]:
        kept.update(new)
        wanted |= {x.id for each in new for x in ast.walk(each) if isinstance(x, ast.Name)}
    return [x for x in body if x in kept]


def _bound_by(node: ast.AST) -> Iterator[str]:
    """Yield the module-level names that a statement defines or assigns to."""
    if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
        yield node.name
    elif isinstance(node, ast.alias):
        yield (node.asname or node.name).partition(".")[0]
    elif isinstance(getattr(node, "ctx", None), ast.Store):
        yield from (x.id for x in ast.walk(node) if isinstance(x, ast.Name))
    else:
        for child in ast.iter_child_nodes(node):
            yield from _bound_by(child)
