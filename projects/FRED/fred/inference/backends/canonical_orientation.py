"""Exact equivariance to 90-degree rotations in 16-bit and 8-bit inference.

Rounding errors depend on the summation order, which changes when the image rotates. Each tile is
therefore rotated to a canonical orientation, which is computed from its pixels and is the same for
all four rotated copies. Its boxes are rotated back afterward.
"""

from collections.abc import Callable, Sequence

import cv2
import numpy as np

from fred.inference.postprocessing import Boxes
from fred.structures.detections import Detections
from fred.structures.headings import compute_heading_columns
from fred.structures.model_info import ModelInfo

_ROTATE_CODES = {1: cv2.ROTATE_90_COUNTERCLOCKWISE, 2: cv2.ROTATE_180, 3: cv2.ROTATE_90_CLOCKWISE}


def find_canonical_rotation(tile: np.ndarray) -> int:
    """Return the number of counterclockwise 90-degree rotations that canonicalize (H, W, C)."""
    height, width = tile.shape[:2]
    rows, columns = height // 2, width // 2
    halves = tile[:rows], tile[:, width - columns :], tile[height - rows :], tile[:, :columns]
    # A 90-degree rotation shifts `halves` cyclically. OpenCV sums at most 4 channels.
    sums = [cv2.sumElems(half[..., :4]) for half in halves]
    sides = width, height
    return max(range(4), key=lambda count: (sides[count % 2], sums[count:] + sums[:count]))


def _rotate_tile(tile: np.ndarray, rotation_count: int) -> np.ndarray:
    if rotation_count and tile.shape[2] == 3:  # OpenCV is several times as fast as NumPy.
        return cv2.rotate(tile, _ROTATE_CODES[rotation_count])
    return np.rot90(tile, rotation_count)


def _unrotate_boxes(boxes: Boxes, size: Sequence[int], rotation_count: int) -> Boxes:
    """Map boxes from a rotated tile, whose height and width are `size`, to the original tile."""
    height, width = size
    corners, points = boxes.corners.astype(float), boxes.points.astype(float)
    vectors = boxes.heading_vectors
    for _ in range(rotation_count):
        corners, points, vectors = (
            np.stack([edge - p[..., 1], p[..., 0]], -1)
            for p, edge in ((corners, height), (points, height), (vectors, 0))
        )
        height, width = width, height
    return boxes._replace(corners=corners, points=points, heading_vectors=vectors)


def detect_in_canonical_orientation(
    detect: Callable[[Sequence[np.ndarray]], list[Boxes]],
    tiles: Sequence[np.ndarray],
    info: ModelInfo,
    canonicalize: bool,
) -> list[Detections]:
    """Run `detect` on `tiles`, rotated if `canonicalize` is set, and add the heading columns."""
    rotations = [find_canonical_rotation(tile) if canonicalize else 0 for tile in tiles]
    rotated_tiles = [
        _rotate_tile(tile, count) for tile, count in zip(tiles, rotations, strict=True)
    ]
    results = []
    for boxes, tile, count in zip(detect(rotated_tiles), rotated_tiles, rotations, strict=True):
        corners, scores, labels, points, vectors = _unrotate_boxes(boxes, tile.shape[:2], count)
        detections = Detections(corners, scores, labels, info.class_names, points)
        if info.heading_classes:
            detections.columns = compute_heading_columns(detections, vectors, info.heading_classes)
        results.append(detections)
    return results
