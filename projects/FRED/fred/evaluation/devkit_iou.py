"""Reproduces the DOTA devkit's rounding for an IoU that equals a threshold.

Coordinates are rounded in label and result files, so an IoU can be exactly 0.75. The devkit
requires an IoU above the threshold, so its rounding error of about 1e-12 decides such a tie. To get
the same error, this module takes the same steps in the same order. It splits both quadrilaterals
into signed triangles at the image's origin, and clips each triangle of one by each of the other.
"""

import numpy as np

Point = tuple[float, float]

_ORIGIN = (0.0, 0.0)
_TOLERANCE = 1e-8


def _get_sign(value: float) -> int:
    return 0 if abs(value) <= _TOLERANCE else 1 if value > 0 else -1


def _compute_cross(start: Point, end: Point, point: Point) -> float:
    """Return twice the signed area of the triangle of `start`, `end` and `point`."""
    (x, y), (end_x, end_y) = start, end
    return (end_x - x) * (point[1] - y) - (point[0] - x) * (end_y - y)


def _list_edges(polygon: list[Point]) -> list[tuple[Point, Point]]:
    return list(zip(polygon, polygon[1:] + polygon[:1], strict=True))


def _compute_signed_area(polygon: list[Point]) -> float:
    total = 0.0
    for (x, y), (next_x, next_y) in _list_edges(polygon):  # `sum` would round differently.
        total += x * next_y - y * next_x
    return total / 2


def _clip_polygon(polygon: list[Point], start: Point, end: Point) -> list[Point]:
    """Clip a convex polygon to the positive side of a line, and drop repeated vertices."""
    points = []
    for p, q in _list_edges(polygon):
        p_cross, q_cross = _compute_cross(start, end, p), _compute_cross(start, end, q)
        if _get_sign(p_cross) > 0:
            points.append(p)
        if _get_sign(p_cross) != _get_sign(q_cross):
            x, y = ((p[k] * q_cross - q[k] * p_cross) / (q_cross - p_cross) for k in (0, 1))
            points.append((x, y))

    def is_equal(p: Point, q: Point) -> bool:
        return not _get_sign(p[0] - q[0]) and not _get_sign(p[1] - q[1])

    kept = [p for n, p in enumerate(points) if not n or not is_equal(p, points[n - 1])]
    while len(kept) > 1 and is_equal(kept[-1], kept[0]):
        kept.pop()
    return kept


def _triangulate_fan(polygon: list[Point]) -> list[tuple[int, list[Point]]]:
    """Return the signed triangles from the origin to each edge, with positive winding."""
    signed = [(_get_sign(_compute_cross(_ORIGIN, p, q)), p, q) for p, q in _list_edges(polygon)]
    return [(sign, [_ORIGIN, *[p, q][::sign]]) for sign, p, q in signed if sign]


def compute_devkit_iou(label: np.ndarray, detection: np.ndarray) -> float:
    """Return the IoU of two (4, 2) quadrilaterals, with the devkit's rounding."""
    polygons = ([(x, y) for x, y in corners.tolist()] for corners in (label, detection))
    first, second = (p[::-1] if _compute_signed_area(p) < 0 else p for p in polygons)
    intersection = 0.0
    for sign, triangle in _triangulate_fan(first):
        for other_sign, other in _triangulate_fan(second):
            clipped = triangle
            for edge in _list_edges(other):
                clipped = _clip_polygon(clipped, *edge)
            intersection += sign * other_sign * abs(_compute_signed_area(clipped))
    total_area = abs(_compute_signed_area(first)) + abs(_compute_signed_area(second))
    return intersection / (total_area - intersection)
