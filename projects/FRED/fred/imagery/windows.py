"""Pixel windows, and tilings of a scene: the DOTA devkit's layout and a symmetric one."""

import math
from typing import NamedTuple

import numpy as np

from fred.utils.errors import InputError


class Window(NamedTuple):
    """A rectangle with integer bounds. It excludes the column `right` and the row `bottom`."""

    left: int
    top: int
    right: int
    bottom: int

    @property
    def size(self) -> tuple[int, int]:
        return self.right - self.left, self.bottom - self.top

    @property
    def slices(self) -> tuple[slice, slice]:
        """The rows and the columns, as an index of a NumPy array or a rasterio window."""
        return slice(self.top, self.bottom), slice(self.left, self.right)

    def translate(self, x: int, y: int) -> "Window":
        return Window(self.left + x, self.top + y, self.right + x, self.bottom + y)

    def clip_to_size(self, size: tuple[int, int]) -> "Window":
        """Return the intersection with an image whose width and height are `size`."""
        right, bottom = min(self.right, size[0]), min(self.bottom, size[1])
        return Window(max(self.left, 0), max(self.top, 0), right, bottom)


class Pixels(NamedTuple):
    """The contents of a window."""

    values: np.ndarray  # (H, W, C)
    valid: np.ndarray | None  # (H, W), False at nodata. It is None if every pixel is valid.

    def apply_mask(self, mask: np.ndarray) -> "Pixels":
        """Return these pixels, with those that are False in the (H, W) `mask` invalid too."""
        return Pixels(self.values, mask if self.valid is None else self.valid & mask)

    def compact_mask(self) -> "Pixels":
        """Return these pixels, with None in place of a mask that is all True."""
        return Pixels(self.values, None) if self.valid is None or self.valid.all() else self

    def expand_mask(self) -> tuple[np.ndarray, np.ndarray]:
        """Return `values` and an (H, W) mask, also if `valid` is None."""
        values, valid = self
        return values, np.ones(values.shape[:2], bool) if valid is None else valid


def scale_size(size: tuple[float, float], scale: float) -> tuple[int, int]:
    return max(round(size[0] * scale), 1), max(round(size[1] * scale), 1)


def _check_tiling(tile_size: int, overlap: int) -> None:
    if not 0 <= overlap < tile_size:
        raise InputError(f"the overlap ({overlap}) must be >= 0 and < the tile size ({tile_size})")


def plan_devkit_windows(size: tuple[int, int], tile_size: int, overlap: int) -> list[Window]:
    """Return tiles at a fixed stride. The last of each row and column is aligned to the edge."""
    _check_tiling(tile_size, overlap)
    stride = tile_size - overlap
    lefts, tops = ([*range(0, side - tile_size, stride), max(side - tile_size, 0)] for side in size)
    return [
        Window(x, y, x + tile_size, y + tile_size).clip_to_size(size) for y in tops for x in lefts
    ]


def plan_patch_windows(size: tuple[int, int], patch_size: int, count: int) -> list[Window]:
    """Return a grid of up to `count` x `count` patches that includes the corners of an image.

    The grid is symmetric, so it covers the same pixels after a 90-degree rotation of the image.
    """
    axes = []
    for side in size:
        if side <= patch_size * count:
            axes.append([(0, side)])
            continue
        half = [n * (side - patch_size) // (count - 1) for n in range(count // 2)]
        starts = half + [side - patch_size - start for start in reversed(half)]
        axes.append([(start, start + patch_size) for start in starts])
    return [Window(x0, y0, x1, y1) for y0, y1 in axes[1] for x0, x1 in axes[0]]


def plan_symmetric_spans(
    length: int, tile_size: int, overlap: int, stride: int
) -> list[tuple[int, int]]:
    """Cover one side of a scene with equal spans that map onto each other when it is reversed.

    The spans start at multiples of the network's largest stride, counted on the padded canvas of
    the full scene. Every tile therefore has the feature grid of one untiled pass, and the outer
    spans extend past the scene. Spans are as short as possible, and at most `tile_size` pixels
    long, or one more if `length` is odd.
    """
    _check_tiling(tile_size, overlap)
    total_cells = math.ceil((length - 1) / stride)  # A cell is `stride` pixels long.
    overlap_cells = math.ceil(overlap / stride)
    max_cells = max(tile_size // stride, overlap_cells + 1)
    if total_cells <= max_cells:
        return [(0, length)]
    span_count = math.ceil((total_cells - overlap_cells) / (max_cells - overlap_cells))
    while True:
        cells = math.ceil((total_cells + (span_count - 1) * overlap_cells) / span_count)
        if span_count % 2 == 1 and (total_cells - cells) % 2 == 1:
            cells += 1  # Otherwise the middle span could not be centered.
        if cells <= max_cells:
            break
        span_count += 1
    max_offset = total_cells - cells
    half = [round(index * max_offset / (span_count - 1)) for index in range((span_count + 1) // 2)]
    offsets = sorted({*half, *(max_offset - offset for offset in half)})
    padding = (total_cells * stride + 1 - length) // 2
    return [(n * stride - padding, (n + cells) * stride - padding + length % 2) for n in offsets]
