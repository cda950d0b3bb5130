"""Convex hulls and minimum-area rectangles of small point sets, with fixed shapes."""

import math

import numpy as np

from .arrays import (
    Array,
    arange,
    compute_min_max,
    detach,
    get_namespace,
    move_coordinates_first,
    take_along,
    upcast,
)

# A triangle has three smallest rectangles of equal area. Earlier point pairs are favored by this
# fraction, so the order of the points breaks the tie. Unlike rounding errors, that order does not
# change when the image is rotated.
_TIE_BREAK = 1e-5
_CHUNK_SIZE = 768  # NumPy handles this many sets at a time, so that they fit the CPU's cache.


def compute_convex_hull(points: Array) -> Array:
    """Order each set's extreme points clockwise on screen.

    Args:
        points: (..., K, 2).

    Returns:
        (..., K, 2). A hull of fewer than K vertices is padded with its first one.
    """
    xp, points = get_namespace(points), upcast(points)
    centered = detach(points) - detach(points).mean(-2)[..., None, :]
    x, y = centered[..., 0], centered[..., 1]  # (..., K)
    dx, dy = x[..., :, None] - x[..., None, :], y[..., :, None] - y[..., None, :]
    # A point is a vertex if, seen from it, all points lie within a half-plane. Bearings are
    # measured from the direction of the mean. Adding zero maps -0.0, whose bearing is pi, to 0.0.
    across = x[..., None] * dy - y[..., None] * dx
    ahead = x[..., None] * dx + y[..., None] * dy + 0.0
    bearing = xp.arctan2(across, ahead)  # (..., K, K)
    extreme = (xp.amax(bearing, -1) - xp.amin(bearing, -1) < math.pi) & ((x != 0) | (y != 0))
    order = xp.argsort(xp.where(extreme, xp.arctan2(y, x), math.inf), stable=True)
    order = xp.where(take_along(extreme, order, -1), order, order[..., :1])
    return take_along(points, xp.stack([order, order], -1), -2)


def _compute_pair_differences(values: Array) -> Array:
    """Return the (K (K - 1) / 2, N) differences of all pairs of (K, N) values."""
    pairs = [values[:index] - values[index] for index in range(1, values.shape[0])]
    return get_namespace(values).concatenate(pairs)


def _compute_extent(x: Array, y: Array, dx: Array, dy: Array) -> Array:
    """Return the (P, N) range of the dot products of (K, N) points with (P, N) directions."""
    low, high = compute_min_max(x[:, None] * dx + y[:, None] * dy, 0)
    return high - low


def compute_min_area_rectangle(points: Array) -> Array:
    """Return the minimum-area rectangle that encloses each point set.

    One of its sides lies along a hull edge, so trying every pair of points finds it without a hull.

    Args:
        points: (..., K, 2).

    Returns:
        (..., 4, 2) corners, clockwise on screen.
    """
    xp, points = get_namespace(points), upcast(points)
    if xp is np and points.ndim > 2 and len(points) > _CHUNK_SIZE:
        parts = np.array_split(points, math.ceil(len(points) / _CHUNK_SIZE))
        return np.concatenate([compute_min_area_rectangle(part) for part in parts])
    origin = points.mean(-2)[..., None, :]
    x, y = move_coordinates_first(points - origin)  # (K, N)
    dx, dy = _compute_pair_differences(x), _compute_pair_differences(y)  # (P, N)

    px, py, ux, uy = map(detach, (x, y, dx, dy))
    squared = ux * ux + uy * uy
    area = _compute_extent(px, py, ux, uy) * _compute_extent(px, py, -uy, ux)
    area = area / squared.clip(min=1e-12)
    preference = 1 + _TIE_BREAK * arange(dx.shape[0], x)[:, None]
    best = xp.where(squared > 1e-12, area * preference, math.inf).argmin(0)[None]

    dx, dy = take_along(dx, best, 0), take_along(dy, best, 0)  # (1, N)
    dx = xp.where(dx * dx + dy * dy > 1e-12, dx, 1.0)  # arbitrary if all points coincide
    norm = xp.sqrt(dx * dx + dy * dy)
    cos, sin = dx / norm, dy / norm
    along, across = x * cos + y * sin, y * cos - x * sin  # (K, N)
    (left, right), (top, bottom) = compute_min_max(along, 0), compute_min_max(across, 0)
    u = xp.stack([left, right, right, left])  # (4, N)
    v = xp.stack([top, top, bottom, bottom])
    corners = xp.stack([u * cos - v * sin, u * sin + v * cos], -1).swapaxes(0, 1)
    return corners.reshape(*points.shape[:-2], 4, 2) + origin
