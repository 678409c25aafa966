"""A pass of the CPU compiler for the float32 matrix products that MKL is slow at.

torch gives every product to MKL. On a processor that has AVX-512 and is not Intel's, MKL runs a
large product at half of oneDNN's speed, and a narrow one up to five times slower than its
transpose. Without AVX-512, MKL is the faster of the two.
"""

from typing import Any

import torch
from torch import Tensor, fx

from asyncrl import cpu
from asyncrl.internals import onednn_linear

_LEAST_WORK = 2**22
"""The fewest multiplications in a product for which oneDNN repays the time it takes to start."""
_MOST_NARROW_COLUMNS = 32
_ROW_MAJOR = torch.contiguous_format

aten = torch.ops.aten
PRODUCTS = aten.mm.default, aten.addmm.default, aten.bmm.default, aten.baddbmm.default

# The compiler calls oneDNN only for constant weights, so this operator hides the call from it.
_library = torch.library.Library("asyncrl", "DEF")
_library.define("product(Tensor left, Tensor right) -> Tensor")


def _product(left: Tensor, right: Tensor) -> Tensor:
    if left.ndim == 3:
        return torch.stack(list(map(_product, left, right)))
    return onednn_linear(left, right.T, None, "none", [], "")


_library.impl("product", _product, "CPU")
_library.impl("product", torch.matmul, "Meta")


def gains_by_onednn() -> bool:
    backends = torch.backends.mkl, torch.backends.mkldnn
    has_avx512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
    return all(x.is_available() for x in backends) and has_avx512 and "Intel" not in cpu.model()


def send_products_to_onednn(graph: fx.Graph) -> None:
    for node in list(filter(_is_narrow_product, graph.nodes)):
        with graph.inserting_before(node):
            left, right = (_call(graph, aten.permute.default, x, [1, 0]) for x in node.args)
            result = _call(graph, aten.mm.default, right, left)
            result = _call(graph, aten.permute.default, result, [1, 0])
            result = _call(graph, aten.clone.default, result, memory_format=_ROW_MAJOR)
        node.replace_all_uses_with(result)
        graph.erase_node(node)
    for node in list(filter(_is_large_product, graph.nodes)):
        *biases, left, right = node.args
        with graph.inserting_before(node):
            result = _call(graph, torch.ops.asyncrl.product.default, left, right)
            for bias in biases:  # The compiler fuses this with the activation that follows.
                result = _call(graph, aten.add.Tensor, result, bias)
        node.replace_all_uses_with(result)
        graph.erase_node(node)


def _is_narrow_product(node: fx.Node) -> bool:
    """Whether it is like the gradient of a layer with few inputs: tall, from a transposed left."""
    if node.target is not aten.mm.default:
        return False
    operand: Any = node.args[0]
    left, (rows, columns) = operand.meta["val"], node.meta["val"].shape
    if not all(isinstance(x, int) for x in (rows, columns, left.stride(0))):
        return False
    narrow = 1 < columns < min(rows, _MOST_NARROW_COLUMNS)
    return narrow and left.stride(0) == 1 and left.dtype == torch.float32


def _is_large_product(node: fx.Node) -> bool:
    if node.target not in PRODUCTS or node.kwargs:
        return False
    right: Any = node.args[-1]
    result = node.meta["val"]
    work = result.shape[-2] * result.shape[-1] * right.meta["val"].shape[-2]
    return result.dtype == torch.float32 and isinstance(work, int) and work >= _LEAST_WORK


def _call(graph: fx.Graph, operator: Any, *args: Any, **kwargs: Any) -> fx.Node:
    node = graph.call_function(operator, args, kwargs)
    node.meta["val"] = operator(*fx.map_arg(args, lambda x: x.meta["val"]), **kwargs)
    return node
