"""Lets the compiler run a step as a CUDA graph, which launches all of its kernels at once."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx

from asyncrl import internals

_PATIENCE = 32
"""The calls after which a lack of replays is reported. A new shape takes two calls to record."""


class CudaGraphs:
    """The CUDA graphs of one function. `tell` is given the reason if a step cannot be replayed."""

    def __init__(self, tell: Callable[[str], None]) -> None:
        self.replays = 0
        self._tell = tell

    def can_record(self, graph: fx.GraphModule, inputs: list[object]) -> bool:
        if not any(isinstance(x, Tensor) and x.is_cuda for x in inputs):
            return False
        if objection := objection_to_recording(graph):
            self._tell(objection)
        return not objection

    def replaying(self, run: Callable[..., Any], inputs: list[object]) -> Callable[..., object]:
        """Wrap `run`, a newly compiled graph, to count its replays and copy its outputs."""
        if reason := internals.reason_for_no_cuda_graph():
            self._tell(f"torch is {reason.strip().splitlines()[0]}")
            return run
        device = next(x.device for x in inputs if isinstance(x, Tensor) and x.is_cuda)
        calls = replays = 0

        def replay(*args: object) -> list[object]:
            nonlocal calls, replays
            internals.allow_cuda_graphs_in_this_thread()
            torch.compiler.cudagraph_mark_step_begin()
            # Each replay overwrites the last one's outputs, which Python may have kept.
            outputs = [x.clone() if isinstance(x, Tensor) else x for x in run(*args)]
            replayed = internals.replayed_cuda_graph(device.index)
            calls, replays, self.replays = calls + 1, replays + replayed, self.replays + replayed
            if calls == _PATIENCE and not replays:
                self._tell("torch replays none. TORCH_LOGS=cudagraphs shows its reason")
            return outputs

        return replay


def mark_changed_state_static(graph: fx.GraphModule) -> None:
    """torch records no graph that changes an input, unless that input keeps its address.

    It knows this of parameters and buffers. It is as true of an optimiser's state, and of any
    tensor that a user's Learner holds and changes in place.
    """
    for node in _changed_inputs(graph):
        if not _is_an_argument(node):
            internals.mark_static(node)


def objection_to_recording(graph: fx.GraphModule) -> str | None:
    if any(map(_is_an_argument, _changed_inputs(graph))):
        return "it changes its batch in place. Write `x = x + y` for `x += y`"
    values = [node.meta["example_value"] for node in graph.graph.find_nodes(op="placeholder")]
    sizes = {str(n) for x in values if isinstance(x, Tensor) for n in (*x.shape, *x.stride())}
    if any(str(x) not in sizes for x in values if isinstance(x, torch.SymInt)):
        # A graph is recorded for each value of an integer, and a counter's values never repeat.
        return "it computes with a counter. Keep the counter in a tensor, or use self.progress"
    return None


def _changed_inputs(graph: fx.GraphModule) -> list[fx.Node]:
    values = {x: x.meta["example_value"] for x in graph.graph.find_nodes(op="placeholder")}
    return [k for k, x in values.items() if isinstance(x, Tensor) and internals.tensor_version(x)]


def _is_an_argument(node: fx.Node) -> bool:
    """Inputs are named for their path from the arguments of the compiler's entry function."""
    return node.name.lower().startswith("l_args_")
