"""The shapes that label formats have in common, and their reduction to four corners."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import shapely

from fred.geometry import boxes_to_corners, compute_enclosing_corners, is_rotated
from fred.structures.sample import LabelType

# The type of a box with angle 0 in a format that has angles, until `infer_label_types` runs.
UNROTATED = -1


class Shape(NamedTuple):
    polygon: np.ndarray  # (K, 2)
    label_type: int = LabelType.ORIENTED  # a `LabelType`, or `UNROTATED`

    @property
    def is_unsized(self) -> bool:
        return self.label_type >= LabelType.POINT


def make_hbb(left: float, top: float, right: float, bottom: float) -> Shape:
    corners = [[left, top], [right, top], [right, bottom], [left, bottom]]
    return Shape(np.array(corners, float), LabelType.HBB)


def make_point(x: float, y: float) -> Shape:
    return Shape(make_hbb(x - 0.5, y - 0.5, x + 0.5, y + 0.5).polygon, LabelType.POINT)


def make_line(tail_x: float, tail_y: float, nose_x: float, nose_y: float) -> Shape:
    """Make a line along an object. One that is under a pixel long is a point."""
    tail, nose = np.array([[tail_x, tail_y], [nose_x, nose_y]], float)
    if (length := math.dist(tail, nose)) < 1:
        return make_point(*(tail + nose) / 2)
    right = (nose - tail)[::-1] * (-0.5, 0.5) / length
    return Shape(np.array([nose - right, nose + right, tail + right, tail - right]), LabelType.LINE)


def make_open_shapes(points: np.ndarray, is_line: bool) -> list[Shape]:
    """Make a shape of each of (K, 2) points, or one line. A line with a bend gives no shape."""
    if not is_line:
        return [make_point(*point) for point in points]
    points = points[np.diff(points, axis=0, prepend=np.nan).any(1)]  # A double click repeats one.
    return [make_line(*points[0], *points[-1])] if len(points) in (1, 2) else []


def make_rotated_box(x: float, y: float, width: float, height: float, clockwise: float) -> Shape:
    """Make a box that is rotated about its center by `clockwise` degrees on screen."""
    corners = boxes_to_corners(np.array([x, y, width, height, -clockwise], float))
    return Shape(corners, LabelType.ORIENTED if clockwise else UNROTATED)


def rotate_bounds(left: float, top: float, right: float, bottom: float, clockwise: float) -> Shape:
    """Make CVAT's box from its bounds before the rotation about its center."""
    x, y = (left + right) / 2, (top + bottom) / 2
    return make_rotated_box(x, y, right - left, bottom - top, clockwise)


def select_exact_shape(shapes: Sequence[Shape]) -> Shape:
    """Return the first of an object's shapes that is rotated, or else the first."""
    if len(shapes) == 1:  # Fast path for the common case.
        return shapes[0]
    rotated = (shape for shape in shapes if is_rotated(shape.polygon))
    return next(rotated, shapes[0])


def to_quadrilaterals(polygons: Sequence[np.ndarray]) -> np.ndarray:
    """Return (N, 4, 2) corners. A non-quadrilateral becomes its minimum-area rectangle."""
    corners = np.zeros((len(polygons), 4, 2))
    for index, polygon in enumerate(polygons):
        if len(polygon) == 4:
            corners[index] = polygon
        elif len(polygon):
            corners[index] = compute_enclosing_corners(np.array([shapely.multipoints(polygon)]))[0]
    # Corners that are listed in a Z pattern make edges cross, so they are sorted by their angle.
    crossed = ~shapely.is_valid(shapely.polygons(corners))
    x, y = (corners - corners.mean(1, keepdims=True))[crossed].transpose(2, 0, 1)
    angles = np.arctan2(y, x)
    order = ((angles - angles[:, :1]) % (2 * np.pi)).argsort(1, kind="stable")
    corners[crossed] = np.take_along_axis(corners[crossed], order[..., None], 1)
    return corners
