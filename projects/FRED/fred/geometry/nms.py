"""Greedy non-maximum suppression of polygons."""

import numpy as np

from .overlap import compute_paired_iou, compute_polygon_area
from .pairs import compute_bounds, find_overlapping_pairs

_MIN_BLOCK_SIZE = 512


def apply_polygon_nms(
    polygons: np.ndarray, scores: np.ndarray, groups: np.ndarray, iou_threshold: float
) -> np.ndarray:
    """Suppress each polygon whose IoU with a kept, better one of its group is over the threshold.

    Polygons are taken in blocks, best first. Most are suppressed by one from an earlier block, so
    the many pairs within a cluster of near-duplicates are never compared.

    Args:
        polygons: (N, K, 2).
        scores, groups: (N,). Groups are integers, such as classes.

    Returns:
        Indices of the kept polygons, best first.
    """
    order = (-scores).argsort(kind="stable")
    polygons, groups = polygons[order], groups[order]
    bounds, areas = compute_bounds(polygons), compute_polygon_area(polygons)

    def find_overlaps(better: np.ndarray, worse: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        i, j = find_overlapping_pairs(bounds[better], groups[better], bounds[worse], groups[worse])
        i, j = better[i], worse[j]
        a, b, first, second = bounds[i], bounds[j], areas[i], areas[j]
        width, height = (np.minimum(a[:, 2:], b[:, 2:]) - np.maximum(a[:, :2], b[:, :2])).T
        max_overlap = np.minimum(width * height, np.minimum(first, second))
        possible = (i < j) & (max_overlap > iou_threshold * (first + second - max_overlap))
        i, j = i[possible], j[possible]
        is_suppressed = compute_paired_iou(polygons, polygons, i, j) > iou_threshold
        return i[is_suppressed], j[is_suppressed]

    keep = np.ones(len(order), bool)
    index = np.arange(len(order))
    kept, start = index[:0], 0
    while start < len(order):
        block = index[start : start + max(_MIN_BLOCK_SIZE, 2 * len(kept))]
        start += len(block)
        if len(kept):
            keep[find_overlaps(kept, block)[1]] = False
            block = block[keep[block]]
        # A pair is active while its better polygon is kept. Only a better polygon can suppress a
        # worse one, so repeating this until nothing changes gives the greedy result.
        i, j = find_overlaps(block, block)
        active = np.ones(len(i), bool)
        while True:
            keep[j] = True
            keep[j[active]] = False
            if np.array_equal(active, keep[i]):
                break
            active = keep[i]
        kept = np.concatenate([kept, block[keep[block]]])
    return order[kept]
