"""Array functions that work on NumPy arrays and PyTorch tensors, without importing PyTorch.

The two libraries share most function names. This module holds the few that differ.
"""

import sys
from typing import Any

import numpy as np

type Array = Any  # a NumPy array or a PyTorch tensor; results are of the inputs' type


def get_namespace(array: Array) -> Any:
    """Return the module that `array` belongs to: `numpy` or `torch`."""
    # `torch.compile` cannot trace `np.ndarray | np.generic`, and would fall back to eager mode.
    return np if isinstance(array, (np.ndarray, np.generic)) else sys.modules["torch"]


def upcast(array: Array) -> Array:
    """Convert to at least fp32, because areas overflow fp16 and lose their precision in bf16."""
    xp = get_namespace(array)
    dtype = xp.promote_types(array.dtype, xp.float32)
    return array.astype(dtype, copy=False) if xp is np else array.to(dtype)


def detach(array: Array) -> Array:
    """Return the same values, without a gradient."""
    return array if get_namespace(array) is np else array.detach()


def make_contiguous(array: Array) -> Array:
    return np.ascontiguousarray(array) if get_namespace(array) is np else array.contiguous()


def arange(count: int, like: Array) -> Array:
    """Return the integers below `count`, on the device of `like`."""
    return get_namespace(like).arange(count, device=like.device)


def take_along(array: Array, index: Array, axis: int) -> Array:
    """Gather along one axis. `index` has the array's size on every other axis."""
    if get_namespace(array) is np:
        return np.take_along_axis(array, index, axis)
    return array.gather(axis, index)


def compute_min_max(array: Array, axis: int) -> tuple[Array, Array]:
    """Return the minimum and the maximum along `axis`."""
    if getattr(array, "requires_grad", False):
        # The gradient of `amin` looks for equal values, which compiled code may round differently.
        return array.min(axis).values, array.max(axis).values
    xp = get_namespace(array)
    return xp.amin(array, axis), xp.amax(array, axis)


def compute_length(vectors: Array) -> Array:
    """Return the (...) lengths of (..., 2) vectors."""
    return get_namespace(vectors).linalg.norm(vectors, axis=-1)


def move_coordinates_first(points: Array) -> Array:
    """Transpose (..., K, 2) sets to contiguous (2, K, N), so that operations vectorize along N."""
    return make_contiguous(points.reshape(-1, *points.shape[-2:]).swapaxes(0, 2))
