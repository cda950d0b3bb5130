"""Areas on a spherical Earth, for any CRS and on either side of the antimeridian."""

from typing import Any

import numpy as np
import shapely

from fred.structures.georeference import WGS84, Georeference, reproject

_RADIUS = 6_371_000.0  # meters
_SEGMENTS_PER_PERIMETER = 64  # A straight edge is a curve in another projection.


def densify_shapes(shapes: np.ndarray) -> np.ndarray:
    """Add vertices to (N,) shapes so that they can be projected vertex by vertex."""
    return shapely.segmentize(shapes, shapely.length(shapes).clip(1e-12) / _SEGMENTS_PER_PERIMETER)


def build_projection(longitude: float, latitude: float) -> Any:
    """Return the Lambert azimuthal equal-area `pyproj.Proj` with this origin."""
    from pyproj import Proj

    return Proj(proj="laea", R=_RADIUS, lon_0=longitude, lat_0=latitude)


def project_pixels(pixels: np.ndarray, georeference: Georeference, projection: Any) -> np.ndarray:
    """Convert (..., 2) pixels to meters in a `projection` from `build_projection`."""
    return np.stack(projection(*np.moveaxis(georeference.to_degrees(pixels), -1, 0)), -1)


def project_shapes(shapes: np.ndarray, georeference: Georeference, projection: Any) -> np.ndarray:
    """Apply `project_pixels` to (N,) polygonal shapes."""
    projected = shapely.transform(
        densify_shapes(shapes), lambda pixels: project_pixels(pixels, georeference, projection)
    )
    return shapely.make_valid(projected, method="structure", keep_collapsed=False)


def compute_areas(shapes: np.ndarray, crs: Any) -> np.ndarray:
    """Return the (N,) areas in square meters of polygonal shapes in `crs`.

    `pyproj.Geod` takes one shape per call, and cannot measure more than a hemisphere.
    """
    polygons, shape_indices = shapely.get_parts(densify_shapes(shapes), return_index=True)
    rings, polygon_indices = shapely.get_rings(polygons, return_index=True)
    points, ring_indices = shapely.get_coordinates(rings, return_index=True)
    longitude, latitude = np.radians(reproject(points, crs, WGS84)).T
    # Each edge contributes the area between itself and the nearer pole, which is also right for a
    # ring around that pole.
    is_edge, sines = np.diff(ring_indices) == 0, np.sin(latitude)
    pole = np.where(np.bincount(ring_indices, sines) < 0, -1, 1)[ring_indices]
    widths = np.diff(np.unwrap(longitude))
    strips = is_edge * widths * (pole[1:] - (sines[1:] + sines[:-1]) / 2)
    ring_areas = np.abs(np.bincount(ring_indices[1:], strips)) * _RADIUS**2
    is_hole = np.diff(polygon_indices, prepend=-1) == 0
    return np.bincount(shape_indices[polygon_indices], np.where(is_hole, -ring_areas, ring_areas))
