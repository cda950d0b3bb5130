"""Device names and GPU detection, without PyTorch."""

import os
import re
import shutil
from pathlib import Path

from .errors import InputError


def parse_device(name: str) -> tuple[str, int | None]:
    """Split "auto", "cpu", "cuda" or "cuda:N" into the device type and the GPU index, if any."""
    if not re.fullmatch(r"auto|cpu|cuda(:(0|[1-9][0-9]?))?", str(name)):
        raise InputError(f"unknown device {name!r}: use auto, cpu, cuda or cuda:N")
    device_type, _, index = name.partition(":")
    return device_type, int(index) if index else None


def has_nvidia_driver() -> bool:
    """Return whether an NVIDIA driver is installed and its GPUs are visible to this process."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not hidden and bool(shutil.which("nvidia-smi") or Path("/proc/driver/nvidia").exists())
