"""Two passes of the compiler, which put back the copies that it was wrong to remove.

Inductor takes `x.clone()` to be `x`, and moves every write to the end of the graph. A step that
saves its weights in a second model could then save the new ones, and a copy that a step keeps or
returns could change with its original. A step whose copies cannot be put back is refused.
"""

import operator
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, fx
from torch.multiprocessing.reductions import StorageWeakRef

_GROUPS = "asyncrl_groups_of_outputs"
"""An attribute of a graph's module, which makes it part of the graph's key in torch's cache."""

aten = torch.ops.aten


class CopyAtRisk(Exception):
    """The message continues "... runs eagerly because"."""


def refuse_outputs_with_gradients(traced: fx.Graph) -> None:
    """torch would split the graph into a forward and a backward one, which these passes miss."""
    values = (x.meta.get("example_value") for x in traced.output_node().all_input_nodes)
    if any(isinstance(x, Tensor) and x.requires_grad for x in values):
        raise CopyAtRisk("it keeps a tensor that requires gradients. Call .detach() on it.")


def note_groups_of_outputs(graph: fx.Graph) -> None:
    """Before anything is removed, note which outputs share each piece of new memory."""
    output, groups = graph.output_node(), defaultdict(list)
    given = {None, *map(_memory, graph.find_nodes(op="placeholder"))}
    for index, memory in enumerate(map(_memory, _results(output))):
        if memory not in given:
            groups[memory].append(index)
    setattr(graph.owning_module, _GROUPS, sorted(groups.values(), key=len, reverse=True))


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
    taken: set[object] = set(graph.find_nodes(op="placeholder"))
    for first, *others in getattr(graph.owning_module, _GROUPS):
        if (base := _base(results[first])) in taken:
            if others:
                raise CopyAtRisk("it keeps a copy and a view of that copy. Call .clone() on each.")
            results[first] = copy_of(results[first])
            output.args = (tuple(results),)
        taken.add(base)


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
