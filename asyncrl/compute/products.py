"""A compiler pass that gives large matrix products on a CPU to oneDNN, as convolutions are.

torch would give them to its BLAS, which does not use the widest vectors on every CPU that has them.
"""

import math
from typing import Any

import torch
from torch import Tensor, fx
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files
from torch._inductor.pattern_matcher import CallFunctionVarArgs, Match
from torch.fx.experimental.symbolic_shapes import optimization_hint

aten = torch.ops.aten

_LEAST_MULTIPLICATIONS = 2**23
"""With fewer, oneDNN's set-up for each call costs more than it can gain."""


# An operator of our own, because Inductor takes oneDNN's only with constant weights.
torch.library.define(
    "asyncrl::mm", "(Tensor x, Tensor y) -> Tensor", tags=torch.Tag.flexible_layout
)
_mm = torch.ops.asyncrl.mm.default


@torch.library.impl("asyncrl::mm", "cpu")
def _multiply(x: Tensor, y: Tensor) -> Tensor:
    y = y if y.T.is_contiguous() else y.contiguous()  # Other strides take oneDNN's slowest path.
    return torch.ops.mkldnn._linear_pointwise.default(x, y.T, None, "none", [], "")


@torch.library.register_fake("asyncrl::mm")
def _shape(x: Tensor, y: Tensor) -> Tensor:
    return x.new_empty(x.shape[0], y.shape[1])


def _bmm(xs: Tensor, ys: Tensor) -> Tensor:
    return torch.stack([_mm(x, y) for x, y in zip(xs, ys, strict=True)])


_REPLACEMENTS: dict[Any, Any] = {
    aten.mm.default: _mm,
    aten.bmm.default: _bmm,
    aten.addmm.default: lambda bias, x, y: _mm(x, y) + bias,
    aten.baddbmm.default: lambda bias, xs, ys: _bmm(xs, ys) + bias,
}


class LargeProductsToOneDNN(CustomGraphPass):
    def __call__(self, graph: fx.Graph) -> None:
        for node in list(graph.nodes) if torch.backends.mkldnn.is_available() else ():
            if node.target in _REPLACEMENTS and not node.kwargs and _is_large(node):
                match = CallFunctionVarArgs(node.target).match(node)
                assert isinstance(match, Match)
                match.replace_by_example(_REPLACEMENTS[node.target], node.args)

    def uuid(self) -> bytes:
        """Part of the key in torch's disk cache."""
        return get_hash_for_files((__file__,))


def _is_large(node: Any) -> bool:
    x, y = (operand.meta["val"] for operand in node.args[-2:])
    sizes = [optimization_hint(n) for n in (*x.shape[-2:], y.shape[-1])]
    usual = x.dtype is torch.float32 and all(type(n) is int for n in x.shape[:-2])
    return usual and math.prod(sizes) >= _LEAST_MULTIPLICATIONS
