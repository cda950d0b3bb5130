"""Resizing and warping of images with any number of channels."""

import math

import cv2
import numpy as np
from PIL import Image

from fred.structures.pixel_scaling import get_fill_color

from .windows import Pixels, Window

Box = tuple[float, float, float, float]  # left, top, right, bottom


def compute_source_window(
    window: Window, size: tuple[int, int], source_size: tuple[int, int]
) -> tuple[Window, Box]:
    """Return the stored pixels needed for a `window` of a resized image, and its box among them.

    Args:
        size, source_size: the width and height of the resized image, and of the stored one.
    """
    x, y = source_size[0] / size[0], source_size[1] / size[1]
    left, top = window.left * x, window.top * y
    right, bottom = min(window.right * x, source_size[0]), min(window.bottom * y, source_size[1])
    radius = math.ceil(max(x, y)) + 1  # of the resampling filter
    start = int(left) - radius, int(top) - radius
    end = math.ceil(right) + radius, math.ceil(bottom) + radius
    source = Window(*start, *end).clip_to_size(source_size)
    return source, (left - source.left, top - source.top, right - source.left, bottom - source.top)


def resize_box(pixels: Pixels, box: Box, size: tuple[int, int]) -> Pixels:
    """Resize a `box` of `pixels` to `size`, as float32. Downsampling is anti-aliased."""

    def resize_plane(plane: np.ndarray) -> np.ndarray:
        image = Image.fromarray(plane.astype(np.float32))
        return np.asarray(image.resize(size, Image.Resampling.BILINEAR, box))

    values = np.dstack([resize_plane(plane) for plane in pixels.values.transpose(2, 0, 1)])
    return Pixels(values, None if pixels.valid is None else resize_plane(pixels.valid) >= 0.5)


def warp_pixels(
    pixels: np.ndarray,
    linear: np.ndarray,
    shift: np.ndarray,
    size: tuple[int, int],
    cubic: bool = False,
) -> np.ndarray:
    """Warp (H, W, C) `pixels` by `points @ linear.T + shift`, padding with the fill color."""
    # OpenCV puts the first pixel's center at 0, not at 0.5, and fills at most four channels.
    matrix = np.column_stack([linear, shift + linear.sum(1) / 2 - 0.5])
    flags = cv2.INTER_CUBIC if cubic else cv2.INTER_LINEAR
    fill = get_fill_color(pixels.shape[2])
    groups = [(pixels[..., n : n + 4], fill[n : n + 4]) for n in range(0, len(fill), 4)]
    parts = [cv2.warpAffine(g, matrix, size, flags=flags, borderValue=color) for g, color in groups]
    return np.atleast_3d(parts[0]) if len(parts) == 1 else np.dstack(parts)
