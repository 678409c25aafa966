"""From a traced graph to machine code: Inductor, set up for the graph's device."""

from collections.abc import Callable
from typing import Any

import torch
import torch._inductor
from torch import Tensor, fx

_EVERYWHERE = {
    "fallback_random": True,  # The same random numbers as without compiling.
    "size_asserts": False,
}
_ON_A_CPU = {
    "cpp_wrapper": True,
    "compile_threads": 1,
    "cpp.use_decompose_tanh": True,  # From exp, which takes a third of the time.
}


def compile_graph(graph: fx.GraphModule, inputs: list[Any]) -> Callable[..., Any]:
    tensors = [x for x in inputs if isinstance(x, Tensor)]
    if all(x.is_cpu for x in tensors):
        return torch._inductor.compile(graph, inputs, _EVERYWHERE | _ON_A_CPU)
    recorded = any(x.is_cuda for x in tensors) and has_few_variants(graph)
    run = torch._inductor.compile(graph, inputs, _EVERYWHERE | {"triton.cudagraphs": recorded})
    if not recorded:
        return run

    def replay(*args: Any) -> list[Any]:
        """Each replay overwrites the last one's outputs, which Python may have kept."""
        torch.compiler.cudagraph_mark_step_begin()
        return [x.clone() if isinstance(x, Tensor) else x for x in run(*args)]

    return replay


def has_few_variants(graph: fx.GraphModule) -> bool:
    """A CUDA graph is recorded for each value of an integer input. A counter's never repeat."""
    values = [node.meta["example_value"] for node in graph.graph.find_nodes(op="placeholder")]
    sizes = {str(n) for x in values if isinstance(x, Tensor) for n in (*x.shape, *x.stride())}
    return all(str(x) in sizes for x in values if isinstance(x, torch.SymInt))
