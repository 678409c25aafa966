"""Gives a traced graph to Inductor, with the options and the passes that suit its device."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from asyncrl import internals
from asyncrl.compute import copies, products
from asyncrl.compute.copies import note_groups_of_outputs, restore_copies
from asyncrl.compute.products import gains_by_onednn, send_products_to_onednn
from asyncrl.internals import (
    CustomGraphPass,
    hash_of_files,
    inductor,
    inductor_config,
    scan_op,
    without_generating,
    without_wrong_optimisations,
)

_EVERYWHERE = {"fallback_random": True}  # torch's usual generator, as without compiling.
_ON_A_CPU = {
    "cpp_wrapper": True,
    "compile_threads": 1,
    "cpp.threads": -1,  # All of torch's. Being named here, it is put back after a pass changes it.
    "cpp.use_decompose_tanh": True,  # From exp, which takes a third of the time.
}
_ON_A_GPU = {"loop_ordering_after_fusion": False}  # In torch 2.11 it fails on a train step.
_SLOW_ON_A_CPU = (
    torch.ops.aten.max_pool2d_with_indices.default,
    torch.ops.aten.max_pool2d_with_indices_backward.default,
)
"""Inductor's code for these takes several times as long as torch's own kernels."""
_PASSES_HASH = hash_of_files((__file__, copies.__file__, products.__file__, internals.__file__))
"""Taken on import, because the files may be upgraded while a run goes on with the old code."""


def compile_graph(graph: fx.GraphModule, inputs: list[Any], recorded: bool) -> Callable[..., Any]:
    """Compile with Inductor. With `recorded`, the result is recorded as a CUDA graph."""
    on_cpu = all(x.is_cpu for x in inputs if isinstance(x, Tensor))
    options = inductor_options(on_cpu, recorded)
    if torch.__version__ < "2.13" and graph.graph.find_nodes(op="call_function", target=scan_op):
        options["cpp_wrapper"] = False  # It fails on a loop.
    with without_wrong_optimisations(), without_generating(*_SLOW_ON_A_CPU if on_cpu else ()):
        return inductor.compile(graph, inputs, options)


def inductor_options(on_cpu: bool, recorded: bool) -> dict[str, object]:
    last_passes = [restore_copies]
    if on_cpu:
        last_passes.append(_add_by_index_in_one_thread)
    if on_cpu and gains_by_onednn():
        last_passes.append(send_products_to_onednn)
    return {
        **_EVERYWHERE,
        **(_ON_A_CPU if on_cpu else _ON_A_GPU | {"triton.cudagraphs": recorded}),
        "joint_custom_pre_pass": _Passes(note_groups_of_outputs),
        "post_grad_custom_post_pass": _Passes(*last_passes),
    }


class _Passes(CustomGraphPass):
    """Changes a graph with each of some functions in turn."""

    def __init__(self, *functions: Callable[[fx.Graph], None]) -> None:
        self._functions = functions

    def __call__(self, graph: fx.Graph) -> None:
        for function in self._functions:
            function(graph)

    def uuid(self) -> tuple[bytes | str, ...]:
        """Part of a graph's key in torch's cache, so that no code from before a change is used."""
        return _PASSES_HASH, *(function.__name__ for function in self._functions)


def _add_by_index_in_one_thread(graph: fx.Graph) -> None:
    """Give the graph's own loops one thread if it adds by index, as an embedding's gradient does.

    Several threads would add in any order, so that a run would not repeat.
    """
    for node in graph.nodes:
        name = getattr(node.target, "__name__", "")
        accumulates = node.kwargs.get("accumulate") or any(x is True for x in node.args[3:])
        if "index_put" in name and (accumulates or "accumulate" in name):
            inductor_config.cpp.threads = 1
