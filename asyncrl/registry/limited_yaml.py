"""Reads the YAML that comes from other people: registry files, pulled configs and components.yaml.
It refuses text that is too large or too deep once its aliases are expanded."""

import re
from collections.abc import Hashable
from typing import Any

import yaml

from asyncrl.errors import ConfigError

_DEEPEST = 50
_HINTS = {
    "\t": "Indent with spaces, not tabs.",
    "\N{NO-BREAK SPACE}": "It has no-break spaces, as pasted text can. Type them again.",
    "```": "Remove the ``` lines.",
}


class _Loader(yaml.CSafeLoader):
    def construct_mapping(
        self, node: yaml.MappingNode, deep: bool = False
    ) -> dict[Hashable, object]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value in seen:
                problem = f"{key.value} is given twice"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


class _Dumper(yaml.CSafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True


# PyYAML alone reads 1e-3 as text, and a date as an object that no config can hold.
for _kind in (_Loader, _Dumper):
    _kind.add_implicit_resolver(
        "tag:yaml.org,2002:float", re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)[eE][-+]?\d+$"), None
    )
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


def load(content: bytes, where: object, limit: int) -> Any:
    """Parse YAML of at most `limit` bytes. `where` names its source in an error."""
    try:
        if len(content) > limit or _expanded_size(content, limit) > limit:
            raise ConfigError(
                f"{where} is too large: the limit is {limit / 1e6:g} MB with its aliases written "
                f"out, and {_DEEPEST} levels of nesting."
            )
        return yaml.load(content, _Loader)
    except yaml.reader.ReaderError as error:
        raise ConfigError(f"{where} is not UTF-8 text ({error.reason}). Save it as that.") from None
    except yaml.YAMLError as error:
        cause = " ".join(str(error).replace('in "<byte string>",', "at").split())
        hint = "".join(f" {text}" for mark, text in _HINTS.items() if mark.encode() in content)
        raise ConfigError(f"{where} is not valid YAML: {cause}.{hint}") from None


def dump(content: object) -> bytes:
    return yaml.dump(content, Dumper=_Dumper, sort_keys=False, allow_unicode=True, encoding="utf-8")


def _expanded_size(content: bytes, limit: int) -> int:
    size, open_nodes, anchors = 0, list[tuple[str | None, int]](), dict[str | None, int]()
    for event in yaml.parse(content, _Loader):
        if isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append((event.anchor, size))
            size += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, began = open_nodes.pop()
            anchors[anchor] = size - began
        elif isinstance(event, yaml.ScalarEvent):
            anchors[event.anchor] = len(event.value) + 1
            size += anchors[event.anchor]
        elif isinstance(event, yaml.AliasEvent):
            cyclic = any(anchor == event.anchor for anchor, _ in open_nodes)
            size += limit if cyclic else anchors.get(event.anchor, 0)
        if size > limit or len(open_nodes) > _DEEPEST:
            return limit + 1
    return size
