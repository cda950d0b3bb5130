"""An emulated CUDA device for a machine without a GPU. It runs a script or a module:

    python tests/emulated_cuda.py [--fp16] -m fred train DATA
    python tests/emulated_cuda.py [--fp16] script.py

Tensors report the device "cuda", so `is_cuda` branches, PyTorch's CUDA autocast rules and
GradScaler all run. Each wraps a CPU tensor, on which a dispatch mode computes. Mixing devices
raises an error, and `stats` counts host synchronizations by source line. A CUDA graph records its
operators and replays them on the same tensors, and rejects transfers during its capture.

It does not emulate speed, the numerics of real kernels, cuDNN, Triton, NCCL, `torch.compile`, a
fork after CUDA initialization, or out-of-memory errors. safetensors cannot read its tensors until
they are moved to the CPU.
"""

import collections
import contextlib
import ctypes
import functools
import hashlib
import importlib.metadata
import importlib.util
import os
import runpy
import subprocess
import sys
import types
import weakref
from pathlib import Path
from unittest import mock

# Indexing and autograd need a CUDA device guard and hooks. These replace those of a CUDA build.
_SHIM = r"""
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/FakeGuardImpl.h>
namespace at {
struct CUDAHooks : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return 2; }
  int getNumGPUs() const override { return 2; }
};
C10_REGISTER_CLASS_WITH_PRIORITY(CUDAHooksRegistry, CUDAHooks, c10::REGISTRY_PREFERRED, CUDAHooks);
}
extern "C" void register_guard() {
  static c10::impl::FakeGuardImpl<c10::DeviceType::CUDA> guard;
  c10::impl::DeviceGuardImplRegistrar(c10::DeviceType::CUDA, &guard);
}
"""


def _load_shim():
    """Compile the shim once for each build of PyTorch, and load it."""
    assert "torch" not in sys.modules, "emulated_cuda must be imported before torch"
    torch_directory = Path(importlib.util.find_spec("torch").origin).parent
    build = f"{_SHIM}{torch_directory}{importlib.metadata.version('torch')}"
    name = f"emulated_cuda.{hashlib.sha256(build.encode()).hexdigest()[:12]}.so"
    library = Path(__file__).parent / "__pycache__" / name
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        temporary_path, compiler = (
            library.with_suffix(f".{os.getpid()}"),
            Path(sys.prefix, "bin/g++"),
        )
        command = [compiler if compiler.exists() else "g++", "-std=c++20", "-shared", "-fPIC"]
        for root in (torch_directory, sys.prefix):
            command += [f"-I{root}/include", f"-L{root}/lib", f"-Wl,-rpath,{root}/lib"]
        command += ["-x", "c++", "-", "-o", temporary_path, "-ltorch_cpu", "-lc10"]
        subprocess.run(command, input=_SHIM, text=True, check=True)
        temporary_path.replace(library)
    # If a CUDA build's hooks register second, the registry prints a warning.
    if (cuda_library := torch_directory / "lib" / "libtorch_cuda.so").exists():
        ctypes.CDLL(str(cuda_library))
    return ctypes.CDLL(str(library), ctypes.RTLD_GLOBAL)


_shim = _load_shim()

import torch  # noqa: E402
from torch.utils import _pytree as pytree  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

_shim.register_guard()  # after the import, which registers a CUDA build's own guard

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_INDEXING_OPS = {"index", "index_put", "index_put_", "_index_put_impl_"}
# A GPU accumulates these in fp32. Most CPUs are also far slower at them in 16 bits.
_PRODUCT_OPS = {"convolution", "convolution_backward", "mm", "addmm", "bmm"}
_DATA_DEPENDENT_OPS = {
    "nonzero",
    "_unique2",
    "unique_consecutive",
    "unique_dim",
    "masked_select",
    "bincount",
    "equal",
    "_local_scalar_dense",
}


class Stats:
    """Allocated bytes, and counts by source line of the operations that block the host.

    `syncs` are reads by the host. `uploads` are blocking copies to the device.
    """

    def __init__(self):
        self.allocated_bytes = self.async_copy_count = 0
        self.reset()

    @property
    def transfer_count(self):
        return self.syncs.total() + self.uploads.total() + self.async_copy_count

    def reset(self):
        self.syncs, self.uploads = collections.Counter(), collections.Counter()
        self.peak_bytes = self.allocated_bytes


stats, _storages = Stats(), set()


class _Graph:
    """Emulates `torch.cuda.CUDAGraph`. Host values are fixed at capture, as on a GPU."""

    capturing = None

    def __init__(self):
        self.calls, self.initial_values = [], []

    def replay(self):
        with torch.no_grad(), torch.utils._python_dispatch._disable_current_modes():
            for call, outputs in self.calls:
                results = pytree.tree_leaves(call())
                for output, result in zip(pytree.tree_leaves(outputs), results, strict=True):
                    if isinstance(output, torch.Tensor) and output is not result:
                        output.copy_(result)

    def record(self, func, call, args, kwargs):
        """Run `call`, which is `func` on host tensors, and record it unless it returns a view."""
        arguments = dict(zip((a.name for a in func._schema.arguments), args, strict=False)) | kwargs
        for argument in func._schema.arguments:
            if argument.is_write:
                written = pytree.tree_leaves(arguments[argument.name])
                self.initial_values += [(tensor, tensor.clone()) for tensor in written]
        outputs = call()
        if not func.is_view and torch.Tag.inplace_view not in func.tags:
            self.calls.append((call, outputs))
        return outputs


@contextlib.contextmanager
def _capture_graph(graph, pool=None, stream=None, capture_error_mode="global"):
    """Emulate `torch.cuda.graph`. A real capture computes nothing, so this undoes its writes."""
    transfer_count, _Graph.capturing = stats.transfer_count, graph
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        _Graph.capturing = None
    with torch.no_grad():
        while graph.initial_values:
            torch.Tensor.copy_(*graph.initial_values.pop())
    if stats.transfer_count > transfer_count:
        raise RuntimeError(f"operation not permitted when stream is capturing: {vars(stats)}")


def _get_source_location():
    frame = sys._getframe(1)
    while frame and "/fred/" not in frame.f_code.co_filename:
        frame = frame.f_back
    return f"{frame.f_code.co_filename.split('/fred/')[-1]}:{frame.f_lineno}" if frame else "?"


def _record_free(key, size):
    _storages.discard(key)
    stats.allocated_bytes -= size


class DeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, host, device):
        layout = host.shape, host.stride(), host.storage_offset()
        with torch._C._InferenceMode(host.is_inference()):
            self = torch.Tensor._make_wrapper_subclass(
                cls, *layout, dtype=host.dtype, device=device
            )
        self.host, storage = host, host.untyped_storage()
        if storage._cdata not in _storages:
            _storages.add(storage._cdata)
            stats.allocated_bytes += storage.nbytes()
            stats.peak_bytes = max(stats.peak_bytes, stats.allocated_bytes)
            weakref.finalize(storage, _record_free, storage._cdata, storage.nbytes())
        return self

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return _dispatch(func, args, kwargs or {})

    def tolist(self):
        return self.detach().cpu().tolist()

    def numpy(self, *, force=False):
        if force:
            return self.detach().cpu().numpy()
        raise TypeError(f"can't convert {self.device} device type tensor to numpy")

    def __repr__(self):
        return f"{self.device}:{self.host!r}"

    def __format__(self, spec):
        return format(self.item(), spec) if not self.dim() else repr(self)

    def __reduce_ex__(self, protocol):  # checkpoints hold ordinary CPU tensors
        return self.detach().cpu().__reduce_ex__(protocol)

    def __deepcopy__(self, memo):
        copy = self.detach().clone().requires_grad_(self.requires_grad)
        copy._is_param = getattr(self, "_is_param", False)
        copy.grad = None if self.grad is None else self.grad.clone()  # as Tensor's does
        if copy._is_param:
            copy.grad = None  # and as Parameter's does
        return copy


def _check_devices(func, name, args, tensors):
    """Raise RuntimeError if the operands are on devices that CUDA does not allow to be mixed."""
    if name in ("copy_", "_to_copy"):
        return
    if name in _INDEXING_OPS:  # indices may be on the CPU; values only if they are scalar
        tensors = [args[0], *(t for t in args[2:3] if t.dim() or not t.is_cpu)]
        tensors += [t for t in args[1] if t is not None and not t.is_cpu]
    elif torch.Tag.pointwise in func.tags or "fill" in name or name.startswith("_foreach"):
        written = args[0] if name.endswith("_") else None
        tensors = [t for t in tensors if t.dim() or not t.is_cpu or t is written]
    elif name.rstrip("_") in ("add", "sub", "mul", "div", "floor_divide"):
        tensors = [t for t in tensors if t.dim() or not t.is_cpu]
    if len(devices := {t.device for t in tensors}) > 1:
        raise RuntimeError(
            f"Expected all tensors to be on the same device, but found {devices} in {func}"
        )


def _count_syncs(name, args, kwargs, source, target):
    if name in _DATA_DEPENDENT_OPS or (
        name == "repeat_interleave" and kwargs.get("output_size") is None
    ):
        stats.syncs[f"{_get_source_location()} {name}"] += 1
    elif name in _INDEXING_OPS:
        masks = [i for i in args[1] if i is not None and i.dtype == torch.bool and i.is_cuda]
        is_scalar_fill = name != "index" and args[2].numel() == 1 and args[2].is_cpu
        if masks and not is_scalar_fill:
            stats.syncs[f"{_get_source_location()} {name} by mask"] += len(masks)
        elif is_scalar_fill and not masks:
            stats.uploads[f"{_get_source_location()} scalar for {name}"] += 1
    elif name in ("copy_", "_to_copy") and source.type != target.type:
        blocking = not (kwargs.get("non_blocking") or args[2:] == (True,))
        stats.async_copy_count += not blocking
        if blocking:
            (stats.uploads if source.type == "cpu" else stats.syncs)[
                f"{_get_source_location()} copy"
            ] += 1


def _uses_tf32():
    """Return whether cuDNN rounds the inputs of fp32 convolutions, its default since Ampere."""
    allowed = torch.backends.cudnn.conv.fp32_precision == "tf32"
    return allowed and torch.cuda.get_device_properties().major >= 8


def _to_tf32(tensor):
    return ((tensor.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32)


def _map_tensors(function, value):
    """Apply `function` to a tensor, or to those in nested sequences. It is faster than pytree."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if type(value) in (list, tuple):
        return type(value)([_map_tensors(function, item) for item in value])
    return value


@functools.cache
def _is_composite(func):
    return torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), _COMPOSITE)


def _compute_on_host(func, args, kwargs):
    name = func.overloadpacket.__name__
    if name == "convolution" and args[0].dtype == torch.float32 and _uses_tf32():
        args = (*map(_to_tf32, args[:2]), *args[2:])
    if name in ("_softmax", "_log_softmax") and args[2]:  # Only CUDA has `half_to_float`.
        args = args[0].float(), args[1], False
    if name.endswith("softmax_backward_data"):
        return func(*args[:3], args[0].dtype).to(args[3])
    if name not in _PRODUCT_OPS or (dtype := args[0].dtype).itemsize != 2 or "out" in kwargs:
        return func(*args, **kwargs)
    if len(dtypes := {t.dtype for t in args if isinstance(t, torch.Tensor)}) > 1:
        raise RuntimeError(f"Expected tensors of one dtype, but found {dtypes} in {func}")
    result = func(*_map_tensors(torch.Tensor.float, args), **kwargs)
    return _map_tensors(lambda t: t.to(dtype), result)


def _dispatch(func, args, kwargs):
    tensors = []

    def unwrap(tensor):
        tensors.append(tensor)
        return getattr(tensor, "host", tensor)

    host_args = _map_tensors(unwrap, args)
    host_kwargs = {key: _map_tensors(unwrap, value) for key, value in kwargs.items()}
    source = next((t.device for t in tensors if isinstance(t, DeviceTensor)), None)
    requested = kwargs.get("device") and torch.device(kwargs["device"])
    name = func.overloadpacket.__name__
    moves_to_device = name == "to" and any(
        isinstance(a, torch.device) and a.type == "cuda" for a in args
    )
    if kwargs.get("pin_memory"):
        kwargs["pin_memory"] = host_kwargs["pin_memory"] = False
    if source is None and not (requested and requested.type == "cuda") and not moves_to_device:
        return func(*args, **kwargs)
    if _is_composite(func):
        with _EmulationMode():  # under inference_mode, these are not yet decomposed
            return func._op_dk(_COMPOSITE, *args, **kwargs)
    if func.namespace == "mkldnn":
        raise NotImplementedError(f"{func} has no CUDA kernel")
    target = requested or source
    if target.type == "cuda" and target.index is None:
        target = torch.device("cuda", torch.cuda.current_device())
    _check_devices(func, name, args, tensors)
    copy_devices = (
        (args[1].device, args[0].device)
        if name == "copy_"
        else (source or torch.device("cpu"), target)
    )
    _count_syncs(name, args, kwargs, *copy_devices)

    if requested:
        host_kwargs["device"] = torch.device("cpu")
    call = functools.partial(_compute_on_host, func, host_args, host_kwargs)
    graph = _Graph.capturing
    result = graph.record(func, call, host_args, host_kwargs) if graph else call()
    if target.type != "cuda":
        return result
    operands = {id(getattr(t, "host", t)): t for t in tensors} if func._schema.is_mutable else {}

    def wrap(t):
        if (operand := operands.get(id(t))) is not None:
            if (
                operand.shape != t.shape or operand.stride() != t.stride()
            ):  # squeeze_, resize_, out=
                with torch.no_grad(), torch.utils._mode_utils.no_dispatch():
                    original_host = operand.host
                    torch._C._TensorBase.data.__set__(operand, DeviceTensor(t, target))
                    operand.host = original_host
            return operand
        return DeviceTensor(t, target)

    return _map_tensors(wrap, result)


class _EmulationMode(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):  # Nothing is compiled, and Dynamo's wrapper slows each call.
        return False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return _dispatch(func, args, kwargs or {})


_mode = _EmulationMode()


def _synchronize(*_):
    stats.syncs[f"{_get_source_location()} synchronize"] += 1


class _Event:
    def __init__(self, *args, **kwargs):
        pass

    def record(self, stream=None):
        pass

    def query(self):
        return True

    synchronize = _synchronize


@contextlib.contextmanager
def _suspend_emulation():
    """Suspend the emulation. PyTorch's tracer cannot run under a dispatch mode."""
    _mode.__exit__(None, None, None)
    try:
        with mock.patch("torch.cuda.is_available", lambda: False):
            yield
    finally:
        _mode.__enter__()


def set_device_properties(major=8, memory=16 << 30):
    """Set the compute capability: 8 has bf16 and TF32, 7 has neither, 6 also lacks Triton."""
    cuda = torch.cuda
    cuda.is_bf16_supported = lambda including_emulation=True: major >= 8 or including_emulation
    cuda.get_device_properties = lambda device=None: types.SimpleNamespace(
        total_memory=memory, major=major, minor=0, name="emulated"
    )
    cuda.mem_get_info = lambda device=None: (memory - stats.allocated_bytes, memory)


def install_emulation(major):
    """Give this thread two emulated GPUs with the compute capability `major`."""
    set_device_properties(major)
    sys.modules["triton"] = None  # A CUDA build installs it, but it cannot compile for this device.
    cuda, current = torch.cuda, [0]
    cuda._lazy_init = lambda: None
    cuda.is_available, cuda.device_count = (lambda: True), (lambda: 2)
    cuda.current_device = lambda: current[0]
    cuda.set_device = lambda d: current.__setitem__(0, cuda._get_device_index(d))
    cuda.synchronize, cuda.Event = _synchronize, _Event
    stream = types.SimpleNamespace(synchronize=_synchronize, wait_stream=lambda _: None)
    cuda.current_stream = lambda device=None: stream
    cuda.Stream = type("Stream", (), {"wait_stream": lambda self, other: None})
    cuda.stream, cuda.graph_pool_handle = contextlib.nullcontext, object
    cuda.CUDAGraph, cuda.graph = _Graph, _capture_graph
    cuda.is_current_stream_capturing = lambda: _Graph.capturing is not None
    cuda.memory_allocated = cuda.memory_reserved = lambda *a: stats.allocated_bytes
    cuda.max_memory_allocated = cuda.max_memory_reserved = lambda *a: stats.peak_bytes
    cuda.reset_peak_memory_stats = lambda *a: setattr(stats, "peak_bytes", stats.allocated_bytes)
    torch.Tensor.pin_memory = lambda self: self.clone()
    torch._C._set_only_lift_cpu_tensors(True)  # torch.tensor(..., device=) then passes the mode
    torch.__future__.set_overwrite_module_params_on_conversion(True)
    torch.autograd.set_multithreading_enabled(False)
    torch.onnx.export = _suspend_emulation()(torch.onnx.export)
    _mode.__enter__()


if __name__ == "__main__":
    sys.modules["emulated_cuda"] = sys.modules[__name__]  # so that the program can read `stats`
    install_emulation(major=7 if "--fp16" in sys.argv[1:2] else 8)
    del sys.argv[: 2 if "--fp16" in sys.argv[1:2] else 1]
    if sys.argv[0] == "-m":
        del sys.argv[0]
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.path.insert(0, str(Path(sys.argv[0]).parent))
        runpy.run_path(sys.argv[0], run_name="__main__")
