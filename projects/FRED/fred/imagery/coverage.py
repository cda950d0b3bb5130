"""Vectorization of a scene's valid-pixel mask into its coverage polygon."""

from collections.abc import Callable

import numpy as np
import shapely

from .windows import Window

_BLOCK_PIXELS, _BLOCK_WIDTH = 4_000_000, 2000
# Smaller holes are saturated or black pixels that equal the nodata value. Objects are detected
# there, and vectorizing them would give the polygon a vertex count proportional to its area.
_MIN_HOLE_PIXELS = 256
_SIMPLIFY_TOLERANCE = 0.99  # pixels; removes the staircase of a slanted edge


def plan_blocks(size: tuple[int, int], full_width: bool) -> list[Window]:
    """Partition an image into windows of bounded area, in row-major order."""
    width = size[0] if full_width else min(size[0], _BLOCK_WIDTH)
    height = max(_BLOCK_PIXELS // width, 1)
    return [
        Window(x, y, x + width, y + height).clip_to_size(size)
        for y in range(0, size[1], height)
        for x in range(0, size[0], width)
    ]


def _vectorize_block(valid: np.ndarray | None, window: Window) -> list[shapely.Geometry]:
    """Convert the (H, W) mask of a window to polygons in scene pixels. None means all valid."""
    if valid is None:
        return [shapely.box(*window)]
    from rasterio import Affine, Env, features

    mask = valid.astype(np.uint8)
    with Env():  # Outside an environment, GDAL prints its deprecation warnings to stderr.
        if mask.size > _MIN_HOLE_PIXELS:
            mask |= features.sieve(mask, _MIN_HOLE_PIXELS)
        shapes = features.shapes(mask, mask > 0, transform=Affine.translation(*window[:2]))
        return [shapely.geometry.shape(shape) for shape, _ in shapes]


def vectorize_mask(
    blocks: list[Window], read_mask: Callable[[Window], np.ndarray | None]
) -> shapely.Geometry:
    """Return the valid pixels of `blocks` as one geometry, with one block's mask in memory."""
    parts = [part for block in blocks for part in _vectorize_block(read_mask(block), block)]
    if not parts:
        return shapely.Polygon()
    return shapely.simplify(shapely.union_all(shapely.make_valid(parts)), _SIMPLIFY_TOLERANCE)
