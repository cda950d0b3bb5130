"""Matching of predicted boxes to detections, by polygon IoU, heading and class."""

from typing import NamedTuple

import numpy as np

from fred.geometry import (
    compute_bounds,
    compute_intersection_area,
    compute_rectangle_corners,
    find_overlapping_pairs,
)

_CLASS_MISMATCH_WEIGHT = 0.7
_REVERSAL_PENALTY = 0.5  # for opposite headings that are both certain
_LATERAL_MARGIN = 0.2  # the margin across an elongated object, as a fraction of that along it
_MAX_OFFSET = 0.75  # of the length or width; equal boxes then have an IoU of 0.14
_MAX_AREA_RATIO = 4.0


class Boxes(NamedTuple):
    """N oriented boxes in the pixels of one frame."""

    centers: np.ndarray  # (N, 2)
    axes: np.ndarray  # (N, 2) unit vectors along the long side
    sizes: np.ndarray  # (N, 2) length and width
    headings: np.ndarray  # (N, 2) toward the front, with the confidence as length; 0 if unknown
    labels: np.ndarray  # (N,)

    def select(self, index: np.ndarray) -> "Boxes":
        return Boxes(*(values[index] for values in self))

    def compute_corners(self, margins: np.ndarray | float = 0) -> np.ndarray:
        """Return (N, 4, 2) corners, with (N, 2) `margins` added to the length and the width."""
        return compute_rectangle_corners(self.centers, self.axes, *(self.sizes + margins).T)


def find_overlaps(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return (P,) and (P,) indices of the (N, 4, 2) and (M, 4, 2) boxes whose bounds overlap."""
    groups = np.zeros(len(first), int), np.zeros(len(second), int)
    return find_overlapping_pairs(
        compute_bounds(first), groups[0], compute_bounds(second), groups[1]
    )


def compute_similarities(
    tracks: Boxes, uncertainties: np.ndarray, detections: Boxes, is_truncated: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return (P,) track indices, detection indices and similarities from 0 to 1.

    Both boxes of a pair are lengthened by the uncertainty of the track's position, because a
    vehicle moves along its axis. So a fast one matches even if its successive boxes do not overlap.

    Args:
        uncertainties: (T,) pixels.
        is_truncated: (D,) whether a detection touches the frame's edge.
    """
    elongation = (tracks.sizes[:, 0] / tracks.sizes[:, 1] - 1).clip(0, 1)  # 0 for a square
    lateral = 1 - elongation * (1 - _LATERAL_MARGIN)
    margins = uncertainties[:, None] * np.column_stack([np.ones(len(lateral)), lateral])
    i, j = find_overlaps(tracks.compute_corners(2 * margins), detections.compute_corners())
    # Most pairs of bounds in a crowd are neighbors, which a comparison along the axes rejects.
    offsets, axes = detections.centers[j] - tracks.centers[i], tracks.axes[i]
    distances = abs(np.column_stack([(offsets * axes).sum(1), (offsets * axes[:, ::-1]) @ (1, -1)]))
    extents = np.maximum(tracks.sizes[i], detections.sizes[j]) + margins[i]
    is_near = (distances < _MAX_OFFSET * extents).all(1)
    i, j = i[is_near], j[is_near]
    if not len(i):
        return i, j, np.zeros(0)
    first, second, margins = tracks.select(i), detections.select(j), margins[i]
    # The detection takes the track's axis, and the angle between the axes is weighted separately.
    # Otherwise the margins would magnify a small rotation.
    alignment = abs((first.axes * second.axes).sum(1))
    axes = np.where((margins[:, :1] > first.sizes[:, 1:]), first.axes, second.axes)
    intersections = compute_intersection_area(
        first.compute_corners(margins), second._replace(axes=axes).compute_corners(margins)
    )
    areas = np.stack([(boxes.sizes + margins).prod(1) for boxes in (first, second)])
    ious = intersections / (areas.sum(0) - intersections)
    # The box of a partly hidden object lies within the full one.
    is_partial = is_truncated[j] | (second.sizes[:, 0] < 0.8 * first.sizes[:, 0])
    ious = np.where(is_partial, (ious + intersections / areas.min(0)) / 2, ious)
    agreement = (first.headings * second.headings).sum(1)
    weights = (1 - elongation[i] * (1 - alignment**2)) * (
        1 + _REVERSAL_PENALTY * agreement.clip(max=0)
    )
    # An object moves forward, which decides between two equally distant vehicles of a queue.
    advance = ((second.centers - first.centers) * first.headings).sum(1) / first.sizes[:, 0]
    weights *= 1 + _REVERSAL_PENALTY * advance.clip(-1, 0)
    weights *= np.where(first.labels == second.labels, 1, _CLASS_MISMATCH_WEIGHT)
    area_ratios = first.sizes.prod(1) / second.sizes.prod(1)
    weights *= (area_ratios > 1 / _MAX_AREA_RATIO) & (
        (area_ratios < _MAX_AREA_RATIO) | is_truncated[j]
    )
    return i, j, ious * weights


def assign_pairs(
    i: np.ndarray, j: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the one-to-one subset of (P,) index pairs with the largest sum of `weights`."""
    # SciPy takes long to import, and detection in images does not need it.
    from scipy.optimize import linear_sum_assignment

    is_unique = (np.bincount(i)[i] == 1) & (np.bincount(j)[j] == 1)
    rows, row_indices = np.unique(i[~is_unique], return_inverse=True)
    columns, column_indices = np.unique(j[~is_unique], return_inverse=True)
    matrix = np.zeros((len(rows), len(columns)))
    matrix[row_indices, column_indices] = weights[~is_unique]
    row_indices, column_indices = linear_sum_assignment(matrix, maximize=True)
    is_pair = matrix[row_indices, column_indices] > 0
    return (
        np.concatenate([i[is_unique], rows[row_indices[is_pair]]]),
        np.concatenate([j[is_unique], columns[column_indices[is_pair]]]),
    )
