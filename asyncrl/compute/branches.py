"""Compiles a step as two branches that run at once on a CPU, and a last part that joins them.

In an actor-critic's step, no product of the critics' loss depends on one of the actor's loss.
torch's own threads could share each product, but they gain only if they spin, and then they slow
any actor that needs their core. A branch is handed over once a step, so its thread can sleep. The
result is the same whichever thread runs it.
"""

import functools
import operator
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, fx

from asyncrl.compute.products import PRODUCTS
from asyncrl.internals import aot_autograd, inductor_config, make_boxed_func, outside_the_trace

Step = Callable[..., Any]
Compile = Callable[[fx.GraphModule, list[Any]], Step]
Nodes = set[fx.Node]
Values = dict[fx.Node, Any]

_LEAST_WORK = 2**26
"""The fewest multiplications in a branch that repay waking a thread."""

aten = torch.ops.aten


def _by_shape(make: Step, like: Tensor, memory_format: object = None, **options: object) -> Any:
    if not like.is_contiguous() or memory_format not in (None, torch.preserve_format):
        return NotImplemented  # Its draws would come in another order.
    return make(like.shape, **{"dtype": like.dtype, "device": like.device} | options)


_WITHOUT_THEIR_INPUTS = {
    aten.ones_like.default: functools.partial(_by_shape, torch.ones),
    aten.rand_like.default: functools.partial(_by_shape, torch.rand),
    aten.randn_like.default: functools.partial(_by_shape, torch.randn),
}
"""These read only a shape. The first begins the backward pass, and would tie it to every loss."""


class _OneBranch(Exception):
    """The step cannot be split, or would not gain by it."""


def compile_in_branches(graph: fx.GraphModule, inputs: list[Any], compile: Compile) -> Step:
    """Give `compile` each part of the graph, or the whole graph if it has no two branches."""
    split = aot_autograd(
        fw_compiler=lambda operators, _: make_boxed_func(_Branched(operators, compile)),
        decompositions=_WITHOUT_THEIR_INPUTS,
        keep_inference_input_mutations=True,
    )
    try:
        with inductor_config.patch(fallback_random=True):  # Or an unused draw would be removed.
            return split(graph, inputs)
    except _OneBranch:
        return compile(graph, inputs)


class _Branched:
    """Runs a graph of pure operators, which ends by writing new values into some of its inputs.

    Random numbers are drawn first, so that their order does not depend on the threads. What
    follows from no product is cheap, and each part that needs it computes it for itself.
    """

    def __init__(self, module: fx.GraphModule, compile: Compile) -> None:
        *nodes, output = module.graph.nodes
        if not all(map(_can_move, nodes)):
            raise _OneBranch
        self._inputs = [x for x in nodes if x.op == "placeholder"]
        self._draws = list(filter(_is_random, nodes))
        self._results = output.args[0]
        given, writes = {*self._inputs, *self._draws}, set(filter(_is_write, nodes))

        branches = _find_branches(nodes)
        inside = branches[0] | branches[1]
        joining = _needs([output, *writes - inside], given | inside)
        for branch, other in branches, branches[::-1]:
            read_elsewhere = joining | _needs(other - writes, given)
            branch -= {x for x in writes if x.args[0] in read_elsewhere}
        last_writes = writes - branches[0] - branches[1]
        given_at_the_end = given | inside - writes
        joining = _needs([output, *last_writes], given_at_the_end)

        self._branches = [_Part(module, x & joining, x & writes, given, compile) for x in branches]
        results = set(output.all_input_nodes) - given_at_the_end
        self._join = _Part(module, results, last_writes, given_at_the_end, compile)
        self._helper = ThreadPoolExecutor(
            1, "branch", torch.set_num_threads, (torch.get_num_threads(),)
        )

    def __call__(self, *args: object) -> list[object]:
        values: Values = dict(zip(self._inputs, args, strict=True))
        for node in self._draws:
            draw: Any = node.target
            values[node] = draw(*node.args, **node.kwargs)
        larger, smaller = self._branches
        beside = self._helper.submit(smaller, values)
        found = larger(values)
        # The helper has not begun if an actor has had its core all this time.
        values |= found | (smaller(values) if beside.cancel() else beside.result())
        values |= self._join(values)
        return [values.get(x, x) for x in self._results]


class _Part:
    """The compiled code that finds some `outputs` and makes some `writes`, from `given` nodes."""

    def __init__(
        self, module: fx.GraphModule, outputs: Nodes, writes: Nodes, given: Nodes, compile: Compile
    ) -> None:
        needed = _needs(outputs | writes, given)
        nodes = [x for x in module.graph.nodes if x in needed]
        self._inputs = [x for x in nodes if x in given]
        self._strides = {x: x.meta["val"].stride() for x in nodes if x in outputs}
        graph = fx.Graph()
        copies = {x: graph.placeholder(x.name) for x in self._inputs}
        for node in (x for x in nodes if x not in given):
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output([copies[x] for x in self._strides])
        # Within the trace, torch would fix the value of each float that this part does not read.
        with outside_the_trace(), torch.no_grad():
            fakes = (x.meta["val"] for x in self._inputs)
            examples = [torch.empty_strided(x.shape, x.stride(), dtype=x.dtype) for x in fakes]
            self._run = compile(fx.GraphModule(module, graph), examples)

    def __call__(self, values: Values) -> Values:
        outputs = zip(self._strides.items(), self._run(*map(values.get, self._inputs)), strict=True)
        return {node: _laid_out(x, strides) for (node, strides), x in outputs}


def _laid_out(x: Tensor, strides: tuple[int, ...]) -> Tensor:
    """The last part is compiled for these strides, which the compiler of a branch may not keep."""
    return x if x.stride() == strides else x.new_empty_strided(x.shape, strides).copy_(x)


def _find_branches(nodes: list[fx.Node]) -> list[Nodes]:
    """Two sets of nodes, each of which follows from products of its own. The larger is first."""
    follows: dict[fx.Node, Nodes] = {}
    groups: list[Nodes] = []
    for node in nodes:
        products = follows[node] = set().union(*(follows[x] for x in node.all_input_nodes))
        if node.target in PRODUCTS:
            products.add(node)
            linked = [x for x in groups if x & products]
            groups = [*(x for x in groups if x not in linked), products.union(*linked)]
    sides: list[Nodes] = [set(), set()]
    for group in sorted(groups, key=_work, reverse=True):
        sides[1] |= group
        sides.sort(key=_work, reverse=True)
    if _work(sides[1]) < _LEAST_WORK:
        raise _OneBranch
    return [{x for x in nodes if follows[x] and follows[x] <= side} for side in sides]


def _work(products: Iterable[Any]) -> int:
    return sum(x.meta["val"].numel() * x.args[-1].meta["val"].shape[-2] for x in products)


def _needs(wanted: Iterable[fx.Node], given: Nodes) -> Nodes:
    """These nodes and all that they are computed from, as far back as the `given` ones."""
    found, pending = set(), list(wanted)
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += () if node in given else node.all_input_nodes
    return found


def _can_move(node: fx.Node) -> bool:
    """False if it has a size that may change, or an effect that a part could lose or reorder."""
    value = node.meta.get("val")
    if isinstance(value, Tensor):
        if not all(isinstance(size, int) for size in (*value.shape, *value.stride())):
            return False
    elif node.users and not isinstance(value, tuple | list):
        return False
    if node.op != "call_function" or node.target is operator.getitem or _is_write(node):
        return True
    if _is_random(node):
        return not node.all_input_nodes
    return getattr(node.target, "namespace", None) in ("aten", "prims") and not node.is_impure()


def _is_random(node: fx.Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def _is_write(node: fx.Node) -> bool:
    return node.target is aten.copy_.default
