"""A spatial index search for intersecting bounds, which is far cheaper than polygon overlap."""

import numpy as np
import shapely

from .arrays import Array, get_namespace


def compute_bounds(points: Array) -> Array:
    """Return the (..., 4) bounds of (..., K, 2) points: left, top, right, bottom."""
    xp = get_namespace(points)
    return xp.concatenate([xp.amin(points, -2), xp.amax(points, -2)], -1)


def find_overlapping_pairs(
    first: np.ndarray, first_groups: np.ndarray, second: np.ndarray, second_groups: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Find the pairs of bounds that overlap or touch, with a spatial index.

    Args:
        first, second: (N, 4) and (M, 4) finite axis-aligned bounds.
        first_groups, second_groups: (N,) and (M,) integers. Pairs form only within a group.

    Returns:
        (P,) indices into `first` and (P,) indices into `second`.
    """
    if not len(first) or not len(second):
        return np.zeros(0, int), np.zeros(0, int)
    # Each group is offset to a separate x interval, so that one index holds all groups.
    step = (float(np.ptp(np.concatenate([first, second]))) + 1) * np.array([1, 0, 1, 0])

    def make_diagonals(bounds: np.ndarray, groups: np.ndarray) -> np.ndarray:
        """Return diagonals, which have the same bounds as rectangles and are faster to create."""
        return shapely.linestrings((bounds + groups[:, None] * step).reshape(-1, 2, 2))

    tree = shapely.STRtree(make_diagonals(second, second_groups))
    i, j = tree.query(make_diagonals(first, first_groups))
    return i, j
