"""Areas and overlaps of simple polygons, in either winding."""

from .arrays import (
    Array,
    compute_length,
    compute_min_max,
    detach,
    get_namespace,
    move_coordinates_first,
    upcast,
)
from .boxes import compute_side_vectors
from .hull import compute_convex_hull

# The ends of a vertical edge would get no gradient. A shear tilts such edges and keeps all areas.
_SHEAR = 0.3183
_CHUNK_SIZE = 8192


def compute_polygon_area(polygons: Array) -> Array:
    """Return the (...) areas of (..., K, 2) polygons."""
    xp, polygons = get_namespace(polygons), upcast(polygons)
    relative = polygons - polygons[..., :1, :]
    x, y = relative[..., 0], relative[..., 1]
    return abs((x * xp.roll(y, -1, -1) - y * xp.roll(x, -1, -1)).sum(-1)) / 2


def _compute_edges(polygons: Array) -> tuple[Array, ...]:
    """Return each edge of (..., K, 2) polygons as a line over an x interval, in (K, N) arrays."""
    xp = get_namespace(polygons)
    x, y = move_coordinates_first(polygons)
    x = x + _SHEAR * y
    next_x = xp.roll(x, -1, 0)
    run = next_x - x
    slope = (xp.roll(y, -1, 0) - y) / xp.where(abs(run) > 1e-9, run, 1.0)
    return x, y, slope, xp.minimum(x, next_x), xp.maximum(x, next_x), xp.sign(detach(run))


def compute_intersection_area(first: Array, second: Array) -> Array:
    """Return the (...) intersection area of (..., J, 2) and (..., K, 2) polygons.

    A polygon is the signed sum of the regions under its edges. So the intersection is half the
    signed sum, over pairs of edges, of the area between the two edges. Each term is continuous in
    the vertices: shared edges and repeated points need no special case and no jitter.
    """
    xp, first, second = get_namespace(first), upcast(first), upcast(second)
    origin = detach(second[..., :1, :])
    first, second = first - origin, second - origin
    shape = first.shape[:-2]
    second = xp.broadcast_to(second, (*shape, *second.shape[-2:]))
    x1, y1, slope1, low1, high1, sign1 = (
        part[:, None] for part in _compute_edges(first)
    )  # (J, 1, N)
    x2, y2, slope2, low2, high2, sign2 = _compute_edges(second)  # (K, N)

    left = xp.maximum(low1, low2)  # (J, K, N)
    width = (xp.minimum(high1, high2) - left).clip(min=0)
    start = (y1 + slope1 * (left - x1)) - (y2 + slope2 * (left - x2))
    end = start + (slope1 - slope2) * width
    # The gap between the edges runs linearly from start to end, and may change sign on the way.
    # This is the mean of its absolute value.
    total = abs(start) + abs(end)
    mean_gap = total / 2 + (start * end).clip(max=0) / total.clip(min=1e-12)
    return abs((sign1 * sign2 * width * mean_gap).sum((0, 1))).reshape(shape) / 2


def _compute_intersection_and_union(first: Array, second: Array) -> tuple[Array, Array]:
    intersection = compute_intersection_area(first, second)
    union = compute_polygon_area(first) + compute_polygon_area(second) - intersection
    return intersection, union.clip(min=1e-9)


def compute_polygon_iou(first: Array, second: Array) -> Array:
    """Return the (...) IoU of (..., J, 2) and (..., K, 2) polygons."""
    intersection, union = _compute_intersection_and_union(first, second)
    return (intersection / union).clip(max=1)


def compute_paired_iou(first: Array, second: Array, i: Array, j: Array) -> Array:
    """Return `compute_polygon_iou(first[i], second[j])` for (P,) indices, in bounded memory."""
    chunks = (slice(n, n + _CHUNK_SIZE) for n in range(0, max(len(i), 1), _CHUNK_SIZE))
    ious = [compute_polygon_iou(first[i[chunk]], second[j[chunk]]) for chunk in chunks]
    return get_namespace(first).concatenate(ious)


def compute_convex_giou(points: Array, corners: Array) -> Array:
    """Return the (...) generalized IoU of the hulls of (..., K, 2) points and (..., 4, 2) boxes."""
    intersection, union = _compute_intersection_and_union(compute_convex_hull(points), corners)
    hull = compute_convex_hull(get_namespace(points).concatenate([points, corners], -2))
    return intersection / union - 1 + union / compute_polygon_area(hull).clip(min=1e-9)


def compute_extent_overlap(points: Array, corners: Array) -> tuple[Array, Array]:
    """Compare rectangles with the bounds of point sets, taken along each rectangle's sides.

    Args:
        points, corners: (..., K, 2) and (..., 4, 2).

    Returns:
        (...) IoU, and (...) generalized IoU.
    """
    xp, sides = get_namespace(points), compute_side_vectors(upcast(corners))
    half = compute_length(sides) / 2  # (..., 2)
    axes = sides / (2 * half[..., None] + 1e-9)
    centered = upcast(points) - corners.mean(-2)[..., None, :]
    projections = (centered[..., None, :] * axes[..., None, :, :]).sum(-1)  # (..., K, 2)
    low, high = compute_min_max(projections, -2)

    def compute_area(size: Array) -> Array:
        return size[..., 0] * size[..., 1]

    intersection = compute_area((xp.minimum(high, half) - xp.maximum(low, -half)).clip(min=0))
    union = (compute_area(high - low) + compute_area(2 * half) - intersection).clip(min=1e-9)
    enclosure = compute_area(xp.maximum(high, half) - xp.minimum(low, -half)).clip(min=1e-9)
    return intersection / union, intersection / union - 1 + union / enclosure
