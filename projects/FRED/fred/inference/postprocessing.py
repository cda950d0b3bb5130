"""Conversion of the network's scored point sets to final boxes, for every backend.

`decode_rectangles` has fixed shapes and takes arrays or tensors, so it runs on a GPU or inside
an exported graph. `postprocess_boxes` then thresholds the rectangles and runs NMS, in NumPy.

Two steps are not in the paper: box voting, and axis-aligned squares for round objects. Both are
equivariant to 90-degree rotations.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fred.geometry import (
    apply_polygon_nms,
    blend_boxes,
    compute_min_area_rectangle,
    compute_polygon_area,
    compute_side_vectors,
)
from fred.geometry.arrays import Array, arange, compute_length, get_namespace

from .canvas import compute_canvas_size, compute_image_origin

_MIN_AREA = 0.01  # square pixels; this drops point sets that lie on a line
_MIN_VOTER_FRACTION = 0.75  # A neighbor votes only above this fraction of a location's score.
_MIN_SIMILARITY = 0.4  # A voter whose box is this similar predicts the same object.
_DUPLICATE_IOU = 0.6  # Two boxes of that similarity have at least about this IoU.
# A point set is round if its bounding rectangle at 45 degrees to its box has less than this times
# the box's area. The ratio is 1 for a disc and 2 for a square.
_MAX_DIAGONAL_RATIO = 1.6


@dataclass(frozen=True)
class Decoding:
    """A model's decoding settings, which `FRED` documents."""

    strides: Sequence[int]
    nms_threshold: float
    voting: bool
    round_classes: Sequence[int]

    def get_min_score(self, score: float) -> float:
        """Return the lowest score at which a location can affect a box scoring over `score`."""
        return score * (_MIN_VOTER_FRACTION if self.voting else 1)


class RawPredictions(NamedTuple):
    """The network's predictions at R locations of a batch, in the pixels of the canvas."""

    scores: Array  # (R, C)
    points: Array  # (R, K, 2)
    corners: Array  # (R, 4, 2)
    heading_vectors: Array  # (R, 2) vectors toward the front; zero from a head without headings
    duplicates: Array  # (D, R) rows that predict the same object, from `decode_rectangles`
    images: Array  # (R,) index in the batch


class Boxes(NamedTuple):
    """The final boxes of one image, in image pixels and sorted by score."""

    corners: np.ndarray  # (P, 4, 2)
    scores: np.ndarray  # (P,)
    classes: np.ndarray  # (P,)
    points: np.ndarray  # (P, K, 2)
    heading_vectors: np.ndarray  # (P, 2)


def decode_rectangles(points: Array, scores: Array, neighbors: Array | None) -> tuple[Array, Array]:
    """Return each location's rectangle, averaged with those of `neighbors` if that is not None.

    Args:
        points, scores: (R, K, 2) and (R, C).
        neighbors: (9, R) the rows of each location's 3 x 3 neighborhood; -1 if absent.

    Returns:
        (R, 4, 2) rectangles, and (9, R) the rows of each location's duplicates: the neighbors
        that predict the same object. Every other neighbor is replaced by the location's row.
    """
    xp, corners = get_namespace(points), compute_min_area_rectangle(points)
    self_rows = arange(points.shape[0], points)[None]
    if neighbors is None:
        return corners, self_rows
    best_scores, is_present = xp.amax(scores, 1), neighbors >= 0
    voters = xp.where(is_present, neighbors, self_rows)
    margins = best_scores[voters] - _MIN_VOTER_FRACTION * best_scores
    weights = xp.where(is_present, margins.clip(min=0), 0)
    corners, similarity = blend_boxes(corners, voters, weights)
    return corners, xp.where((similarity > _MIN_SIMILARITY) & (weights > 0), voters, self_rows)


def square_round_objects(corners: Array, points: Array, eligible: Array) -> Array:
    """Replace the box of each round point set by an axis-aligned square of the same area.

    A round object has no direction, and datasets label it with an axis-aligned square.

    Args:
        corners, points: (P, 4, 2) rectangles of (P, K, 2) point sets.
        eligible: (P,) whether each belongs to a class that is labeled in this way.
    """
    xp, sides = get_namespace(corners), compute_side_vectors(corners)
    sides = sides / (compute_length(sides)[..., None] + 1e-9)
    first, second, centers = sides[:, 0], sides[:, 1], corners.mean(1)[:, None]

    def compute_extent(direction: Array) -> Array:
        projections = ((points - centers) * direction[:, None]).sum(-1)
        return xp.amax(projections, 1) - xp.amin(projections, 1)

    diagonal_area = compute_extent(first + second) * compute_extent(first - second) / 2
    max_area = _MAX_DIAGONAL_RATIO * compute_extent(first) * compute_extent(second)
    is_round = eligible & (diagonal_area < max_area)
    half = xp.sqrt(compute_polygon_area(corners))[:, None] / 2
    x = xp.concatenate([-half, half, half, -half], 1)
    y = xp.concatenate([-half, -half, half, half], 1)
    return xp.where(is_round[:, None, None], centers + xp.stack([x, y], -1), corners)


def _threshold_scores(scores: np.ndarray, threshold: float, limit: int) -> np.ndarray:
    """Return the (R, C) mask of `scores` over `threshold`, with at most `limit` set."""
    passed = scores > threshold
    if np.count_nonzero(passed) <= limit:
        return passed
    # A poorly trained model passes several classes at every location. The limit is applied as a
    # higher threshold, so that the result does not depend on the order of equal scores.
    return scores > np.partition(scores[passed], -limit - 1)[-limit - 1]


def postprocess_boxes(
    predictions: RawPredictions,
    sizes: Sequence[Sequence[int]],
    threshold: float,
    decoding: Decoding,
) -> list[Boxes]:
    """Return each image's boxes that pass `threshold` and NMS and are centered on the image.

    Args:
        sizes: the height and width of the batch's images, which share one size of canvas.
    """
    scores, all_points, corners, heading_vectors, duplicates, images = predictions
    canvas = compute_canvas_size(sizes[0], decoding.strides[-1])
    max_boxes = sum(math.prod(-(-side // stride) for side in canvas) for stride in decoding.strides)
    origins = np.array([compute_image_origin(size, canvas) for size in sizes], np.float32)
    centers = corners.mean(1) - origins[images]
    on_image = (centers >= 0) & (centers <= np.array(sizes)[images, ::-1])
    valid = on_image.all(1) & (compute_polygon_area(corners) > _MIN_AREA)
    results = []
    for image, origin in enumerate(origins):
        image_rows = np.flatnonzero(images == image)
        passed = _threshold_scores(scores[image_rows], threshold, max_boxes)
        rows, classes = (passed & valid[image_rows, None]).nonzero()
        rows = image_rows[rows]
        # NMS would keep only the top score of each set of duplicates, so drop the rest early.
        if decoding.nms_threshold < _DUPLICATE_IOU:
            group = duplicates[:, rows]
            max_scores = np.where(valid[group], scores[group, classes], 0).max(0)
            is_best = scores[rows, classes] >= max_scores
            rows, classes = rows[is_best], classes[is_best]
        boxes, points = corners[rows] - origin, all_points[rows] - origin
        if (eligible := np.isin(classes, decoding.round_classes)).any():
            boxes = square_round_objects(boxes, points, eligible)
        vectors = heading_vectors[duplicates[:, rows]].mean(0)
        candidates = Boxes(boxes, scores[rows, classes], classes, points, vectors)
        kept = apply_polygon_nms(boxes, candidates.scores, classes, decoding.nms_threshold)
        results.append(Boxes(*(field[kept] for field in candidates)))
    return results
