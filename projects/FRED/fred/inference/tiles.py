"""The layout of a scene's overlapping tiles."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import shapely

from fred.imagery.windows import Window, plan_symmetric_spans, scale_size
from fred.structures.detections import Detections

# Two tiles may predict one object's center on opposite sides of the seam between their cores, so
# each core is widened by this many pixels.
CORE_MARGIN = 8.0
EDGE_MARGIN = 4.0  # pixels; a box within this distance of its tile's edge may be truncated


class Tile(NamedTuple):
    """One window of a scene that has been resampled to `size`."""

    window: Window
    core: tuple[float, float, float, float]  # the region closer to this tile than to any other
    size: tuple[int, int]
    scene_size: tuple[int, int]

    @classmethod
    def from_size(cls, size: tuple[int, int]) -> "Tile":
        return cls(Window(0, 0, *size), (-math.inf, -math.inf, math.inf, math.inf), size, size)

    @property
    def factor(self) -> np.ndarray:
        """(2,) scene pixels per resampled pixel."""
        return np.divide(self.scene_size, self.size)


def plan_tiles(
    scene_size: tuple[int, int],
    scales: Sequence[float],
    tile_size: int,
    overlap: int,
    stride: int,
    working_size: tuple[int, int] | None = None,
) -> list[Tile]:
    """Return the tiles at each scale. The layout is symmetric under 90-degree rotations.

    Args:
        working_size: the size that the scene is resampled to at scale 1. Default: `scene_size`.
    """
    tiles = []
    for size in dict.fromkeys(scale_size(working_size or scene_size, scale) for scale in scales):
        axes = []
        for length in size:
            spans = plan_symmetric_spans(length, tile_size, overlap, stride)
            seams = [(left[1] + right[0]) / 2 for left, right in itertools.pairwise(spans)]
            cores = itertools.pairwise([-math.inf, *seams, math.inf])
            axes.append(list(zip(spans, cores, strict=True)))
        for (y, core_y), (x, core_x) in itertools.product(axes[1], axes[0]):
            core = core_x[0], core_y[0], core_x[1], core_y[1]
            tiles.append(Tile(Window(x[0], y[0], x[1], y[1]), core, size, scene_size))
    return tiles


def build_core_shapes(tiles: Sequence[Tile]) -> np.ndarray:
    """Return the tiles' cores, with their margins, as (N,) Shapely boxes in scene pixels."""
    cores, windows = np.array([t.core for t in tiles]), np.array([t.window for t in tiles])
    cores = np.where(np.isfinite(cores), cores, windows) + CORE_MARGIN * np.array([-1, -1, 1, 1])
    return shapely.box(*(cores * np.tile([tile.factor for tile in tiles], 2)).T)


def find_truncated_shapes(tile: Tile, detections: Detections) -> np.ndarray:
    """Return the boxes that touch the edge of `tile`, as Shapely polygons in scene pixels."""
    corners, far_edge = detections.corners, np.subtract(tile.window.size, EDGE_MARGIN)
    is_inside = ((corners > EDGE_MARGIN) & (corners < far_edge)).all((1, 2))
    return shapely.polygons((corners[~is_inside] + tile.window[:2]) * tile.factor)


def drop_on_nodata(detections: Detections, valid: np.ndarray | None) -> Detections:
    """Drop the detections of a tile that lie where its (H, W) mask `valid` is False."""
    if valid is None:
        return detections
    # Five points of each box are tested, and one valid point is enough. Where the nodata value is
    # 255, parts of a white car are masked too.
    centers = detections.corners.mean(1, keepdims=True)
    probes = np.concatenate([centers, (centers + 3 * detections.corners) / 4], 1)
    x, y = probes.clip(0, np.array(valid.shape[::-1]) - 1).astype(int).transpose(2, 0, 1)
    return detections[valid[y, x].any(1)]
