"""A torch device named "counting", to test device placement with no GPU.

It computes on the CPU, refuses the mixes of devices that CUDA refuses, and counts the copies and
the waits that CUDA would need. Importing this module installs the device and patches torch for
good, so it needs a process of its own.

It has no generators, events or storages of its own. A Python exception inside a backward pass,
as from a hook, aborts the process, because torch's device guard calls Python while unwinding.
"""

import collections
import contextlib
import copy
import functools
import sys
import threading
import types
import weakref
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME = "counting"
DEVICES = 4

counts = collections.Counter()  # uploads, uploaded_bytes, downloads, downloaded_bytes, syncs
sync_sites = []  # "file:line" for each sync
memory = (2**33, 2**33)  # The free and total bytes that mem_get_info reports.

aten = torch.ops.aten
_thread = threading.local()
_lock = threading.Lock()
_pinned = {}  # The size of each pinned storage, by its address.
_INTERNAL = (__file__, f"{Path(torch.__file__).parent}/")


def reset():
    counts.clear()
    sync_sites.clear()


def _sync(device=None):
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_INTERNAL):
        frame = frame.f_back
    with _lock:
        counts["syncs"] += 1
        sync_sites.append(f"{frame.f_code.co_filename}:{frame.f_lineno}")


def _count_copy(direction, host, non_blocking=False):
    if not host.numel() or getattr(_thread, "aside", False):
        return
    with _lock:
        counts.update({f"{direction}s": 1, f"{direction}ed_bytes": host.nbytes})
    if not (non_blocking and host.is_pinned()):
        _sync()


# The device module


def _current_device():
    return getattr(_thread, "index", 0)


def _indexed(device):
    device = torch.device(NAME, device) if isinstance(device, int) else torch.device(device)
    if device.type != NAME:
        raise ValueError(f"Expected a {NAME} device, but got {device}.")
    if (device.index or 0) >= DEVICES:
        raise RuntimeError(f"Invalid device ordinal: {device}.")
    return torch.device(NAME, _current_device()) if device.index is None else device


def _set_device(device):
    _thread.index = _indexed(device).index


@contextlib.contextmanager
def _use_device(device):
    before = _current_device()
    _set_device(before if device is None else device)
    try:
        yield
    finally:
        _set_device(before)


@contextlib.contextmanager
def _use_stream(stream):
    """What another stream does holds up no kernel, so it is not counted."""
    _thread.aside = True
    try:
        yield
    finally:
        _thread.aside = False


_module = types.ModuleType(f"torch.{NAME}")
vars(_module).update(
    is_available=lambda: True,
    is_initialized=lambda: True,
    device_count=lambda: DEVICES,
    current_device=_current_device,
    set_device=_set_device,
    device=_use_device,
    synchronize=_sync,
    current_stream=lambda device=None: types.SimpleNamespace(synchronize=_sync),
    Stream=lambda device: types.SimpleNamespace(synchronize=lambda: None),
    stream=_use_stream,
    mem_get_info=lambda device=None: memory,
    get_amp_supported_dtype=lambda: [torch.bfloat16, torch.float16],
    manual_seed_all=lambda seed: None,  # Random numbers come from the CPU's generator.
    _is_in_bad_fork=lambda: False,
)
_setup_privateuseone_for_python_backend(NAME, _module)


# Tensors and operations


class CountingTensor(Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values, device):
        tensor = Tensor._make_wrapper_subclass(
            cls, *_layout(values), dtype=values.dtype, device=_indexed(device)
        )
        tensor._values_on_cpu = values
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        composite = torch.DispatchKey.CompositeImplicitAutograd
        if torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), composite):
            return op._op_dk(composite, *args, **kwargs)  # Inference mode leaves these whole.
        if op is aten.copy_.default:
            return _copy(*args, **kwargs)
        if op is aten._to_copy.default:
            return _to_copy(*args, **kwargs)
        return _run(op, args, kwargs)

    def __setitem__(self, index, value):
        if isinstance(value, int | float):  # On CUDA, torch makes it a CPU tensor.
            value = torch.tensor(value, dtype=self.dtype)
        super().__setitem__(index, value)

    def __deepcopy__(self, memo):
        twin = CountingTensor(copy.deepcopy(self._values_on_cpu, memo), self.device)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin.requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol):
        arguments = self.detach().cpu(), self.dtype, str(self.device), self.requires_grad
        return torch._utils._rebuild_device_tensor_from_cpu_tensor, arguments

    def __repr__(self):
        return f"{self._values_on_cpu} on {self.device}"

    def __format__(self, spec):
        return format(self.detach().cpu(), spec)

    def data_ptr(self):
        return self._values_on_cpu.data_ptr()

    def new_tensor(self, data, **options):
        return torch.tensor(data, **{"dtype": self.dtype, "device": self.device} | options)

    def tolist(self):
        return self.detach().cpu().tolist()

    def numpy(self, *, force=False):
        if not force:
            raise TypeError(f"can't convert {self.device} device type tensor to numpy.")
        return self.detach().cpu().numpy()


def _layout(tensor):
    return tensor.shape, tensor.stride(), tensor.storage_offset()


def _on_device(tensor):
    return isinstance(tensor, CountingTensor)


def _unwrap(tensor):
    return tensor._values_on_cpu if _on_device(tensor) else tensor


def _copy(target, source, non_blocking=False):
    if not _on_device(source):
        _count_copy("upload", source, non_blocking)
    elif not _on_device(target):
        _count_copy("download", target, non_blocking)
    _unwrap(target).copy_(_unwrap(source))
    return target


def _to_copy(source, *, device=None, non_blocking=False, pin_memory=None, **options):
    target = torch.empty_like(source, device=device, **options)
    if non_blocking and not _on_device(target):
        _pin(target)
    return _copy(target, source, non_blocking)


def _check_indexing(args):
    """Count what indexing costs, and give the arguments that must share a device."""
    tensor, indices, *values = args[:3]
    indices = [index for index in indices if index is not None]
    masks = [index for index in indices if index.dtype in (torch.bool, torch.uint8)]
    on_host = [value for value in values if not _on_device(value) and value.dim() == 0]
    fills = on_host and len(masks) == len(indices) == 1 and not any(args[3:4])
    for host in [index for index in indices if not _on_device(index)] + ([] if fills else on_host):
        _count_copy("upload", host)
    for _ in filter(_on_device, [] if fills else masks):
        _sync()
    return [tensor, *filter(_on_device, indices), *values]


_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_WAITING = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}


def _run(op, args, kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    placed = tensors
    if op.overloadpacket in _INDEXING:
        placed = _check_indexing(args)
    elif _WAITING.intersection(op.tags) and kwargs.get("output_size") is None:
        _sync()
    written = kwargs.get("out", tensors[0]) if op._schema.is_mutable else None
    devices = {each.device for each in placed if _on_device(each) or each.dim() or each is written}
    if kwargs.get("generator") is not None:
        devices.add(kwargs["generator"].device)
    if len(devices) > 1:
        found = " and ".join(sorted(map(str, devices)))
        raise RuntimeError(f"Expected all tensors to be on the same device, but {op} got {found}.")

    device = kwargs.get("device") or devices.pop()
    if "device" in kwargs and device.type == NAME:
        kwargs = kwargs | {"device": torch.device("cpu")}
    args, kwargs = tree_map_only(CountingTensor, _unwrap, (args, kwargs))
    result = op(*args, **kwargs)

    if op._schema.is_mutable:
        for tensor in filter(_on_device, tensors):
            if _layout(tensor) != _layout(_unwrap(tensor)):  # As after resize_ or squeeze_.
                _data.__set__(tensor, CountingTensor(_unwrap(tensor), tensor.device))
        if op.name().startswith("aten::_foreach_"):  # These leave it to their kernels.
            torch.autograd.graph.increment_version(tensors[: len(args[0])])
    given = {id(_unwrap(tensor)): tensor for tensor in tensors}

    def wrap(values):
        if op._schema.is_mutable and id(values) in given:
            return given[id(values)]
        # A view is an inference tensor only if its base is.
        inference = tensors[0].is_inference() if op.is_view else torch.is_inference_mode_enabled()
        with torch.inference_mode(inference):
            return CountingTensor(values, device)

    return tree_map_only(Tensor, wrap, result) if device.type == NAME else result


def _allocate(op, *args, device, pin_memory=None, **options):
    if pin_memory:
        raise RuntimeError("Only dense CPU tensors can be pinned.")
    return CountingTensor(op(*args, device="cpu", **options), device)


def _gru_cell(inputs, hiddens, state, input_bias=None, hidden_bias=None):
    if input_bias is not None:
        inputs, hiddens = inputs + input_bias, hiddens + hidden_bias
    inputs, hiddens = inputs.chunk(3, 1), hiddens.chunk(3, 1)
    forget, update = (inputs[0] + hiddens[0]).sigmoid(), (inputs[1] + hiddens[1]).sigmoid()
    new = (inputs[2] + forget * hiddens[2]).tanh()
    return new + update * (state - new), state.new_empty(0)


def _autocast(op, dtype, *args, **kwargs):
    def cast(tensor):
        eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
        return tensor.to(dtype or torch.get_autocast_dtype(NAME)) if eligible else tensor

    with torch.autocast(NAME, enabled=False):
        return op(*tree_map_only(CountingTensor, cast, args), **kwargs)


_kernels, _fallbacks = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
for _op in aten.empty.memory_format, aten.empty_strided.default:
    _kernels.impl(_op, functools.partial(_allocate, _op), "PrivateUse1")
_kernels.impl("_copy_from", lambda source, to, *flag: _copy(to, source, *flag), "PrivateUse1")
for _key in "CPU", "AutogradPrivateUse1":
    _kernels.impl("_thnn_fused_gru_cell", _gru_cell, _key)

# The common operations from CUDA's two autocast lists.
_fallbacks.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
for _dtype, _names in {
    None: "linear matmul mm bmm addmm baddbmm conv1d conv2d gru_cell gru.input",
    torch.float32: "layer_norm group_norm softmax.int log_softmax.int logsumexp exp log log1p "
    "softplus pow.Tensor_Scalar mse_loss smooth_l1_loss huber_loss",
}.items():
    for _name in _names.split():
        _op = functools.reduce(getattr, _name.split("."), aten)
        _kernels.impl(_name, functools.partial(_autocast, _op, _dtype), "AutocastPrivateUse1")


# What a back end cannot provide from Python


def _pin(tensor):
    storage = tensor.untyped_storage()
    _pinned[storage.data_ptr()] = storage.nbytes()
    weakref.finalize(storage, _pinned.pop, storage.data_ptr(), None)
    return tensor


def _is_pinned(tensor):
    address = tensor.data_ptr()
    return any(start <= address < start + size for start, size in _pinned.copy().items())


def _pin_memory(tensor):
    if _on_device(tensor):
        raise RuntimeError("Only dense CPU tensors can be pinned.")
    return tensor if tensor.is_pinned() else _pin(tensor.clone())


def _with_index(value):
    """torch itself would take a device with no index to be device 0."""
    return (
        _indexed(value) if isinstance(value, str | torch.device) and str(value) == NAME else value
    )


def _patch(owner, name):
    original = getattr(owner, name)

    @functools.wraps(original)
    def patched(*args, pin_memory=False, **kwargs):
        kwargs = {key: _with_index(value) for key, value in kwargs.items()}
        result = original(*map(_with_index, args), **kwargs)
        return _pin_memory(result) if pin_memory else result

    setattr(owner, name, patched)


def _set_data(tensor, new):
    """`Module.to` assigns to `.data`, so that each parameter stays the same object."""
    if _on_device(tensor) == _on_device(new):
        _data.__set__(tensor, new)
    else:
        gradient = tensor.grad
        torch._C._swap_tensor_impl(tensor, new.data.requires_grad_(tensor.requires_grad))
        tensor._is_param = isinstance(tensor, nn.Parameter)
        on_cpu = nn.Parameter if tensor._is_param else Tensor
        tensor.__class__ = CountingTensor if _on_device(new) else on_cpu
        vars(tensor).pop("_values_on_cpu", None)
        if gradient is not None:
            _set_data(gradient, gradient.to(new.device, new.dtype))
            tensor.grad = gradient
    if _on_device(new):
        tensor._values_on_cpu = _unwrap(new)


def _load(file, map_location=None, **options):
    """The device has no storages of its own for torch to load into."""
    if not str(map_location).startswith(NAME):
        return _torch_load(file, map_location, **options)
    loaded = _torch_load(file, "cpu", **options)
    return tree_map_only(Tensor, lambda tensor: tensor.to(map_location), loaded)


def _backward(*args, **kwargs):
    with torch.autograd.set_multithreading_enabled(False):  # It has a thread for device 0 only.
        return _engine(*args, **kwargs)


_data, _engine, _torch_load = Tensor.data, torch.autograd._engine_run_backward, torch.load
_compatible = torch._has_compatible_shallow_copy_type
Tensor.data = property(_data.__get__, _set_data)
Tensor.pin_memory, Tensor.is_pinned = _pin_memory, _is_pinned
torch._has_compatible_shallow_copy_type = lambda *pair: (
    any(map(_on_device, pair)) or _compatible(*pair)
)
torch.autograd._engine_run_backward = _backward
torch.load = _load
torch.accelerator.synchronize = _sync
torch.accelerator.current_device_index = _current_device
torch.accelerator.set_device_index = _set_device
_patch(Tensor, "to")
for _name in "tensor", "as_tensor", "empty", "empty_like", "zeros", "zeros_like", "ones", "full":
    _patch(torch, _name)
