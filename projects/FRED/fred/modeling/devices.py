"""Device selection, precision and `torch.compile` support."""

import functools
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

import torch

from fred.utils.devices import has_nvidia_driver, parse_device
from fred.utils.errors import InputError

logger = logging.getLogger(__name__)

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_TRITON_CAPABILITY = 7  # Volta


def _diagnose_missing_gpu() -> str | None:
    """Return why PyTorch finds no GPU, or None if this machine has no NVIDIA driver."""
    if not has_nvidia_driver():
        return None
    if torch.version.cuda is None:
        return "this PyTorch was built without CUDA. `make env` installs the CUDA build."
    return (
        f"PyTorch, built for CUDA {torch.version.cuda}, cannot initialize it. Check `nvidia-smi`."
    )


@functools.cache
def _warn_once(message: str) -> None:
    logger.warning(message)


def select_device(name: str = "auto") -> torch.device:
    """Return the device for "auto", "cpu", "cuda" or "cuda:N"."""
    _, index = parse_device(name)
    if name == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        reason = _diagnose_missing_gpu()
        if name != "auto":
            cause = f": {reason}" if reason else ""
            raise InputError(f"device {name!r} was requested, but PyTorch finds no GPU{cause}")
        if reason:
            _warn_once(f"Using the CPU. This machine has an NVIDIA GPU, but {reason}")
        return torch.device("cpu")
    device, count = torch.device("cuda" if name == "auto" else name), torch.cuda.device_count()
    if (index or 0) >= count:
        raise InputError(f"there is no {name}: PyTorch finds {count} GPU(s), counted from cuda:0")
    return device


def get_fastest_dtype(device: torch.device) -> torch.dtype:
    """Return the narrowest floating-point dtype that `device` supports natively."""
    if device.type == "cuda":
        has_bf16 = torch.cuda.get_device_capability(device)[0] >= 8  # since Ampere
        return torch.bfloat16 if has_bf16 else torch.float16
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32


@contextmanager
def use_precision(device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    """Autocast to a 16-bit `dtype`, or compute in fp32 with TF32 disabled."""
    backends: Any = torch.backends.cudnn, torch.backends.cuda.matmul
    is_fp32 = dtype == torch.float32
    changed = [b for b in backends if is_fp32 and device.type == "cuda" and b.allow_tf32]
    for backend in changed:
        backend.allow_tf32 = False
    try:
        with torch.autocast(device.type, None if is_fp32 else dtype, enabled=not is_fp32):
            yield
    finally:
        for backend in changed:
            backend.allow_tf32 = True


def can_compile(device: torch.device) -> bool:
    """Return whether `device` is a GPU with what `torch.compile` needs: Triton and a C compiler."""
    return (
        device.type == "cuda"
        and torch.cuda.get_device_capability(device)[0] >= _TRITON_CAPABILITY
        and find_spec("triton") is not None
        and any(map(shutil.which, (os.environ.get("CC", "cc"), "gcc", "clang")))
    )
