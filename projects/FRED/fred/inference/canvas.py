"""The canvas: the padded input that keeps strided layers equivariant to 90-degree rotations.

A layer of stride s samples pixels 0, s, 2s and so on. These samples are symmetric only if they
include the last pixel, so each image is centered on a canvas whose sides are a multiple of the
stride plus one. Sizes in this module are height, then width.
"""

import math
from collections.abc import Sequence


def compute_canvas_size(size: Sequence[int], stride: int) -> tuple[int, int]:
    """Return the smallest height and width of the form stride * k + 1 that contain `size`."""
    height, width = (max(math.ceil((side - 1) / stride), 1) * stride + 1 for side in size)
    return height, width


def compute_image_origin(size: Sequence[int], canvas: Sequence[int]) -> tuple[float, float]:
    """Return the x and y of an image's top left corner on its canvas."""
    return (canvas[1] - size[1]) / 2, (canvas[0] - size[0]) / 2
