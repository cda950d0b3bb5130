"""Rectangle fitting and headings for labeled polygons, in NumPy."""

import numpy as np
import shapely

from .boxes import compute_side_normals
from .hull import compute_min_area_rectangle

_ROUNDING_TOLERANCE = 0.002  # pixels
_ROTATION_TOLERANCE = 0.05  # pixels


def fit_rectangles(corners: np.ndarray) -> np.ndarray:
    """Fit minimum-area rectangles to (N, 4, 2) quadrilaterals, regardless of corner order."""
    # Labels at integer pixels often have two smallest rectangles of equal area. Undoing the
    # rounding errors of the label format makes every format choose the same one.
    snapped = corners.round(1)
    corners = np.where(np.abs(corners - snapped) < _ROUNDING_TOLERANCE, snapped, corners)
    x, y = corners.round(2).transpose(2, 0, 1)
    ordered = np.take_along_axis(corners, np.lexsort((y, x))[..., None], 1)
    return compute_min_area_rectangle(ordered)


def compute_enclosing_corners(shapes: np.ndarray) -> np.ndarray:
    """Return (N, 4, 2) minimum-area rectangles of Shapely shapes; zeros for those with no area."""
    envelopes = shapely.oriented_envelope(shapely.convex_hull(shapes))
    has_area = shapely.area(envelopes) > 0
    corners = np.zeros((len(shapes), 4, 2))
    corners[has_area] = shapely.get_coordinates(envelopes[has_area]).reshape(-1, 5, 2)[:, :4]
    return corners


def is_rotated(polygons: np.ndarray) -> np.ndarray:
    """Return (...) whether (..., K, 2) polygons are anything other than axis-aligned boxes."""
    if not polygons.shape[-2]:
        return np.zeros(polygons.shape[:-2], bool)
    low, high = polygons.min(-2, keepdims=True), polygons.max(-2, keepdims=True)
    return np.minimum(polygons - low, high - polygons).max((-2, -1)) > _ROTATION_TOLERANCE


def compute_heading_vectors(corners: np.ndarray) -> np.ndarray:
    """Return (N, 2) vectors from the centers of (N, 4, 2) boxes to their first edges' midpoints."""
    return corners[:, :2].mean(1) - corners.mean(1)


def roll_corners_to_heading(rectangles: np.ndarray, directions: np.ndarray) -> np.ndarray:
    """Roll (N, 4, 2) corners so that the first edge is the one that (N, 2) directions point to."""
    front = (compute_side_normals(rectangles) * directions[:, None]).sum(-1).argmax(1)
    return np.take_along_axis(rectangles, ((front[:, None] + np.arange(4)) % 4)[..., None], 1)
