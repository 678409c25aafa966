"""Every private name of another library that asyncrl uses. Check these when one is upgraded.

Each is imported on first use, so that this file needs none of the libraries.
"""

import asyncio
import collections
import contextlib
import pkgutil
import threading
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any

_PLACES = {
    "dynamo": "torch._dynamo",
    "inductor": "torch._inductor",
    "aot_autograd": "torch._dynamo.backends.common:aot_autograd",
    "make_boxed_func": "torch._functorch.aot_autograd:make_boxed_func",
    "InvalidCxxCompiler": "torch._inductor.exc:InvalidCxxCompiler",
    "inductor_config": "torch._inductor.config",
    "CustomGraphPass": "torch._inductor.custom_graph_pass:CustomGraphPass",
    "hash_of_files": "torch._inductor.custom_graph_pass:get_hash_for_files",
    "compile_cache_folder": "torch._inductor.runtime.cache_dir_utils:cache_dir",
    "compiled_headers_folder": "torch._inductor.codecache:_HEADER_DIR",
    "fresh_compile_cache": "torch._inductor.utils:fresh_cache",
    "forget_fixed_floats": "torch._dynamo.symbolic_convert:TensorifyState.clear",
    "onednn_linear": "torch:ops.mkldnn._linear_pointwise.default",
    "scan": "torch._higher_order_ops:scan",
    "scan_op": "torch._higher_order_ops.scan:scan_op",
    "fused_adam_": "torch:_fused_adam_",
    **{f"foreach_{x}": f"torch:_foreach_{x}" for x in ("add_", "copy_", "lerp_", "mul_", "norm")},
    "GlooOptions": "torch.distributed:ProcessGroupGloo._Options",
    # Hydra's public `compose` uses a global, which a user's own `@hydra.main` may hold.
    "ConfigLoader": "hydra._internal.config_loader_impl:ConfigLoaderImpl",
    "ConfigSearchPath": "hydra._internal.config_search_path_impl:ConfigSearchPathImpl",
    # `@hydra.main` is the public way to its launchers, and would parse the command line itself.
    "Hydra": "hydra._internal.hydra:Hydra",
    # It also knows the formats of some models whose tokenizers do not state theirs.
    "response_template_of": "transformers.cli.serving.utils:get_response_template",
    # Unlike gymnasium.spec, this is what `make` uses: it takes `module:id` and no version.
    "find_env_spec": "gymnasium.envs.registration:_find_spec",
}

COMPILER_MODULES = "torch._dynamo", "torch._inductor.compile_fx"
"""Importing these imports nearly all that compiling needs, which takes over 100 MB."""

running_loop, set_running_loop = asyncio._get_running_loop, asyncio._set_running_loop
tensor_version = attrgetter("_version")
tensor_base = attrgetter("_base")
tensor_use_count = attrgetter("_use_count")
parser_options = attrgetter("_option_string_actions")
rewards_since_last_turn = attrgetter("_cumulative_rewards")
reset_some_envs = attrgetter("_reset")
"""Gets the method that resets some envs of an envpool, whose `async_reset` resets them all."""


def __getattr__(name: str) -> Any:
    if name not in _PLACES:
        raise AttributeError(name)
    return pkgutil.resolve_name(_PLACES[name])


def with_fields(options: Any, **fields: object) -> Any:
    """Set the options of a torch.distributed back end, which has only private names for them."""
    for name, value in fields.items():
        setattr(options, f"_{name}", value)
    return options


def has_views(tensor: Any) -> bool:
    """Whether another tensor uses the same memory. The storage object here is one user itself."""
    storage = tensor.untyped_storage()
    return pkgutil.resolve_name("torch._C:_storage_Use_Count")(storage._cdata) > 2


@contextlib.contextmanager
def outside_the_trace() -> Iterator[None]:
    """Within a compiler's back end, compile another graph as if no function were being traced."""
    from torch._guards import tracing
    from torch._subclasses.fake_tensor import unset_fake_temporarily

    with tracing(None), unset_fake_temporarily():
        yield


@contextlib.contextmanager
def without_wrong_optimisations() -> Iterator[None]:
    """Turn off three of Inductor's optimisations, each of which can give wrong numbers.

    1. It runs assignments in place, even `x[1:] = x[:-1].clone()`.
    2. It reshapes a CPU's loop to fuse it with another, and then forgets which must come first.
    3. It runs a CPU's transposing loop in square tiles, and errs there when it writes by index.
    """
    from unittest.mock import patch

    from torch._inductor.codegen.cpp import CppScheduling, TilingSelect
    from torch._inductor.fx_passes.reinplace import inplaceable_foreach_ops, inplaceable_ops

    tiled_axes = TilingSelect._select_tiling_indices
    with (
        patch.dict(inplaceable_ops, clear=True),
        patch.dict(inplaceable_foreach_ops, clear=True),
        patch.object(CppScheduling, "_can_fuse_nodes_with_compatible_ranges", lambda *_: False),
        patch.object(TilingSelect, "_select_tiling_indices", lambda *x: tiled_axes(*x)[-1:]),
    ):
        yield


@contextlib.contextmanager
def without_generating(*operators: Any) -> Iterator[None]:
    """Have Inductor call torch's own kernels for these operators, as an eager step does."""
    from unittest.mock import patch

    from torch._inductor.decomposition import decompositions
    from torch._inductor.lowering import fallback_handler, lowerings

    calls = {x: fallback_handler(x, add_to_fallback_set=False) for x in operators}
    with patch.dict(decompositions), patch.dict(lowerings, calls):
        for operator in operators:
            decompositions.pop(operator, None)
        yield


def mark_static(placeholder: Any) -> None:
    """What `mark_static_address(tensor, guard=False)` does, for an input of a traced graph."""
    placeholder.meta.setdefault("tensor_dict", {})["_dynamo_static_input_type"] = "unguarded"


def reason_for_no_cuda_graph() -> str | None:
    """Why Inductor recorded no CUDA graph. Call this in a compiler's back end, after Inductor."""
    from torch._dynamo.utils import get_metrics_context

    return get_metrics_context()._metrics.get("cudagraph_skip_reason")


def allow_cuda_graphs_in_this_thread() -> None:
    """Before torch 2.13, only the thread that first imported CUDA graphs could use them."""
    from torch._inductor.cudagraph_trees import local

    if not hasattr(local, "tree_manager_containers"):
        local.tree_manager_containers = {}
        local.tree_manager_locks = collections.defaultdict(threading.Lock)


def replayed_cuda_graph(device_index: int) -> bool:
    """Whether this thread has replayed a CUDA graph since it last marked the start of a step."""
    from torch._inductor.cudagraph_trees import ExecutionState, get_manager

    manager = get_manager(device_index, create_if_none_exists=False)
    if not manager or manager.current_gen != manager.get_curr_generation():
        return False
    return manager.path_state is ExecutionState.EXECUTION


def on_setting_a_signal_handler(listener: Callable[[int], None]) -> None:
    """Tell `listener` of each call of `signal.signal`, which has no audit event. That function is
    often imported by name, so this replaces the C function behind it."""
    module = pkgutil.resolve_name("_signal")
    set_handler = module.signal

    def announce_and_set(number: int, handler: object) -> object:
        listener(number)
        return set_handler(number, handler)

    module.signal = announce_and_set


def sbatch_script(executor: Any) -> str:
    return executor._make_submission_file_text(executor._submitit_command_str, "")


@contextlib.contextmanager
def changing_envpool_options(change: Callable[[dict[str, Any]], dict[str, Any]]) -> Iterator[None]:
    """Apply `change` to the options of every pool that envpool makes within this context."""
    registry = pkgutil.resolve_name("envpool.registration:registry")
    make = registry._make_env_spec
    registry._make_env_spec = lambda name, **options: make(name, **change(options))
    try:
        yield
    finally:
        del registry._make_env_spec


@contextlib.contextmanager
def outside_task() -> Iterator[None]:
    """Leave the current task for a while. From Python 3.14, it would bar another loop's tasks."""
    loop, task = asyncio.get_running_loop(), asyncio.current_task()
    if task:
        asyncio._leave_task(loop, task)
    try:
        yield
    finally:
        if task:
            asyncio._enter_task(loop, task)
