"""The `Backend` protocol, and selection of the backend for a model file or graph."""

import importlib.util
import pkgutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

import cv2
import numpy as np

from fred.inference.model_paths import find_exported_graph
from fred.structures.detections import Detections
from fred.structures.model_info import ModelInfo
from fred.utils.devices import has_nvidia_driver
from fred.utils.errors import InputError
from fred.utils.resources import get_thread_count, get_thread_limit

from .onnx_graph import GraphBackend
from .sessions import has_openvino_bf16

RUNTIMES = "auto", "torch", "onnxruntime", "openvino"
# The PyTorch backend is a plugin: it imports this package, and only the training install has it.
_TORCH_BACKEND_LOADER = "fred.modeling.backend:load_torch_backend"


class Backend(Protocol):
    """Runs a model on tiles, and handles precision, filter folding and compilation."""

    info: ModelInfo
    stride: int  # the network's largest stride
    nms_threshold: float
    batch_size: int  # the preferred number of tiles per call
    runtime: str  # one of RUNTIMES
    device: str  # "cpu", "cuda" or "cuda:N"
    precision: str  # "fp32", "bf16"...
    threads: int  # compute threads, and the maximum number of worker processes

    def __call__(self, tiles: Sequence[np.ndarray], score: float) -> list[Detections]:
        """Return each (H, W, C) tile's boxes in tile pixels, after NMS and sorted by score."""

    def prepare_worker(self) -> None:
        """Switch to one thread. A forked process must call this before inference."""


def _may_have_torch_gpu() -> bool:
    """Return whether PyTorch may have a GPU, without importing it, which takes seconds."""
    if torch := sys.modules.get("torch"):
        return torch.cuda.is_available()
    return has_nvidia_driver() and importlib.util.find_spec("detectron2") is not None


def _should_prefer_graph(device: str, precision: str) -> bool:
    """Return whether an exported graph is preferable to PyTorch for these settings."""
    on_cpu = device == "cpu" or (device == "auto" and not _may_have_torch_gpu())
    return on_cpu and (
        precision in ("auto", "fp32") or (precision == "bf16" and has_openvino_bf16())
    )


def open_backend(
    path: Path,
    device: str = "auto",
    precision: str = "auto",
    runtime: str = "auto",
    threads: int | None = None,
) -> Backend:
    """Return the fastest backend for a model file or ONNX graph, and import its runtime.

    On a CPU, a model file runs through the graph exported next to it, if that exists.

    Args:
        threads: the compute threads, which also bound the worker processes. By default
            `OMP_NUM_THREADS`, or else all usable cores.
    """
    if runtime not in RUNTIMES:
        raise InputError(f"runtime must be one of {', '.join(RUNTIMES)}, got {runtime!r}")
    if not path.is_file():
        raise InputError(f"{path}: no such model file")
    if get_thread_limit():
        # OpenCV ignores OMP_NUM_THREADS, and PyTorch lets MKL_NUM_THREADS override it.
        threads = threads or get_thread_count()
        cv2.setNumThreads(threads)
    if path.suffix.lower() == ".onnx":
        if runtime == "torch":
            raise InputError(f"{path}: runtime 'torch' requires a model file, got an ONNX graph")
        return GraphBackend(path, device, precision, runtime, threads)
    requires_graph = runtime not in ("auto", "torch")
    if requires_graph or (runtime == "auto" and _should_prefer_graph(device, precision)):
        if graph := find_exported_graph(path):
            return GraphBackend(graph, device, precision, runtime, threads)
        if requires_graph:
            raise InputError(f"{path}: {runtime} requires a graph; run `fred export {path}` first")
    if importlib.util.find_spec("detectron2") is None:
        settings = f"device={device}, precision={precision}, runtime={runtime}"
        raise InputError(
            f"{path}: {settings if find_exported_graph(path) else 'a model file'} requires PyTorch "
            "and Detectron2, which are not installed. With --device cpu, the ONNX graph that "
            "`fred export` writes runs without them."
        )
    return pkgutil.resolve_name(_TORCH_BACKEND_LOADER)(path, device, precision, threads)
