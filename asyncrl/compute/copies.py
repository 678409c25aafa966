"""Two passes of the compiler, which put back the copies that it was wrong to remove.

Inductor takes `x.clone()` to be `x`, and moves every write to the end of the graph. A step that
saves its weights in a second model could then save the new ones, and a copy that a step keeps or
returns could change with its original.
"""

import operator
from collections import Counter
from typing import Any

import torch
from torch import Tensor, fx
from torch.multiprocessing.reductions import StorageWeakRef

_UNSHARED = "asyncrl_unshared_outputs"

aten = torch.ops.aten


def note_unshared_outputs(graph: fx.Graph) -> None:
    """Before anything is removed, note the outputs that share memory with no input or output."""
    output = graph.output_node()
    results = _results(output)
    owners = Counter(map(_memory, (*graph.find_nodes(op="placeholder"), *results)))
    output.meta[_UNSHARED] = [
        i for i, memory in enumerate(map(_memory, results)) if memory and owners[memory] == 1
    ]


def restore_copies(graph: fx.Graph) -> None:
    """Before the first write, copy what a write would spoil, and each output that is now shared."""
    output = graph.output_node()
    writes = graph.find_nodes(op="call_function", target=aten.copy_.default)

    def copy_of(node: Any) -> fx.Node:
        with graph.inserting_before(next(iter(writes), output)):
            copy = graph.call_function(aten.clone.default, (node,))
        copy.meta["val"] = node.meta["val"].clone()
        return copy

    written = {_base(x.args[0]) for x in writes}
    for write in writes:
        if _base(source := write.args[1]) in written:
            write.update_arg(1, copy_of(source))

    results = _results(output)
    owners = Counter(map(_base, (*graph.find_nodes(op="placeholder"), *results)))
    shared = [i for i in output.meta.get(_UNSHARED, ()) if owners[_base(results[i])] > 1]
    if shared:
        output.args = (tuple(copy_of(x) if i in shared else x for i, x in enumerate(results)),)


def _results(output: Any) -> list[Any]:
    results = output.args[0]
    return list(results) if isinstance(results, tuple | list) else [results]


def _memory(node: object) -> StorageWeakRef | None:
    value = node.meta.get("val") if isinstance(node, fx.Node) else None
    return StorageWeakRef(value.untyped_storage()) if isinstance(value, Tensor) else None


def _base(node: Any) -> object:
    """The node that this one is a view of. Once copies are removed, `_memory` is out of date."""
    if not isinstance(node, fx.Node):
        return node
    call = node.args[0] if node.target is operator.getitem else node
    is_view = isinstance(call, fx.Node) and getattr(call.target, "is_view", False)
    return _base(node.args[0]) if is_view else node
