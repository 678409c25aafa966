"""Lowers a graph that was traced on a CPU for an H100, with a CUDA build of torch and no driver.

The scheduler, the partitions, the reasons to skip a CUDA graph and the kernels' binaries are the
real ones. Nothing is loaded or run.
"""

import contextlib
import types
from typing import NamedTuple
from unittest import mock

import torch
import triton
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import compile_fx
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._subclasses import fake_tensor
from torch.utils._pytree import tree_map_only
from triton.backends.compiler import GPUTarget

from asyncrl import internals
from asyncrl.compute.backend import inductor_options

GPU = torch.device("cuda", 0)
PROPERTIES = types.SimpleNamespace(
    name="NVIDIA H100 80GB HBM3",
    gcnArchName="NVIDIA H100 80GB HBM3",
    major=9,
    minor=0,
    multi_processor_count=132,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
    total_memory=80 << 30,
    L2_cache_size=50 << 20,
    shared_memory_per_block=49152,
    shared_memory_per_block_optin=232448,
    shared_memory_per_multiprocessor=233472,
)


class Lowered(NamedTuple):
    partitions: int
    reasons_to_skip: list[str]
    kernels: int


class _Done(Exception):
    pass


def lower(graph, inputs):
    """For use as a back end's first step, while the graph's fake tensors are alive."""
    placeholders = graph.graph.find_nodes(op="placeholder")
    # A Python float that changes is passed as a tensor on the CPU, whatever the device.
    floats = ["Float" in type(x._dynamo_source).__name__ for x in placeholders]
    found = []

    def inner(aten_graph, _, **options):
        with _pretending() as built:
            compiled = compile_fx.compile_fx_inner(
                aten_graph, _move(aten_graph, floats), **options | {"cudagraphs": _boxed()}
            )
        changed = set(compiled.mutated_input_idxs) - set(options["static_input_idxs"])
        reasons = [compiled.disabled_cudagraphs_reason, internals.reason_for_no_cuda_graph()]
        reasons += compiled.cudagraph_info.cudagraph_fail_reasons if compiled.cudagraph_info else []
        reasons += [f"input {number} changes, and is not static" for number in changed]
        partitions = len(compiled.partition_maps or ())
        found.append(Lowered(partitions, list(filter(None, reasons)), built.call_count))
        raise _Done

    options = inductor_options(on_cpu=False, recorded=True)
    options |= {"force_disable_caches": True, "compile_threads": 1}
    with (
        contextlib.suppress(_Done),
        torch._functorch.config.patch(enable_autograd_cache=False),
        internals.without_wrong_optimisations(),
    ):
        compile_fx.compile_fx(graph, inputs, inner_compile=inner, config_patches=options)
    return found[0]


def _boxed():
    return torch._inductor.utils.BoxedBool(True)


def _move(graph, floats):
    """Its inputs, and the tensors that it makes, are then on the GPU. Gives the new inputs."""
    for module in graph.modules():
        for node in module.graph.nodes:
            node.args, node.kwargs = tree_map_only(
                torch.device, lambda _: GPU, (tuple(node.args), dict(node.kwargs))
            )
        module.recompile()
    inputs = [node.meta["val"] for node in graph.graph.find_nodes(op="placeholder")]
    mode = torch._guards.detect_fake_mode(inputs)

    def moved(x):
        with mode:
            return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=GPU)

    inputs = [
        moved(x) if isinstance(x, torch.Tensor) and not is_float else x
        for x, is_float in zip(inputs, floats, strict=True)
    ]
    torch.fx.passes.fake_tensor_prop.FakeTensorProp(graph, mode).propagate_dont_convert_inputs(
        *inputs
    )
    return inputs


@contextlib.contextmanager
def _pretending():
    """That there is a device. Gives a mock that is called for each kernel that has been built."""
    answers = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "get_device_properties": PROPERTIES,
        "get_device_capability": (9, 0),
        "get_device_name": PROPERTIES.name,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "get_rng_state": torch.zeros(16, dtype=torch.uint8),
        "set_rng_state": None,
    }
    driver = types.SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", 90, 32), get_current_device=lambda: 0
    )
    with contextlib.ExitStack() as stack:

        def patch(owner, name, *new, **options):
            return stack.enter_context(mock.patch.object(owner, name, *new, **options))

        for name, answer in answers.items():
            patch(torch.cuda, name, return_value=answer)
            if hasattr(CudaInterface, name):
                patch(CudaInterface, name, return_value=answer)
        patch(CudaInterface.Worker, "get_device_properties", return_value=PROPERTIES)
        patch(torch._C, "_cuda_cudaCachingAllocator_is_enabled", return_value=True, create=True)
        patch(torch.cuda, "device", lambda _: contextlib.nullcontext())
        patch(fake_tensor, "init_gpu_context")
        patch(triton.runtime.driver, "_active", driver)
        patch(triton_helpers, "set_driver_to_gpu")
        patch(CachingAutotuner, "_dynamic_scale_rblock")
        torch.utils._triton.has_triton.cache_clear()
        stack.callback(torch.utils._triton.has_triton.cache_clear)
        yield patch(CachingAutotuner, "_make_launchers")
