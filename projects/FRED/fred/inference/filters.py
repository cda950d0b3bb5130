"""Filtering of detections by area of interest and by length."""

import math
from pathlib import Path

import numpy as np
import shapely

from fred.imagery.scene import Scene
from fred.imagery.vector_layers import PolygonLayer
from fred.structures.detections import Detections
from fred.structures.features import compute_side_lengths
from fred.utils.errors import InputError

type Area = str | Path | PolygonLayer | shapely.Geometry


def get_aoi_shapes(aoi: Area, scene: Scene) -> np.ndarray:
    """Return `aoi` as (N,) Shapely geometries in scene pixels. They may overlap."""
    if isinstance(aoi, shapely.Geometry):
        return np.array([aoi])
    layer = aoi if isinstance(aoi, PolygonLayer) else PolygonLayer.read(aoi)
    shapes = layer.intersect_grid(scene)[1]
    if not shapely.intersects(shapes, shapely.box(0, 0, *scene.size)).any():
        scene.warnings.append(f"lies outside {layer.path}, so it was not searched")
    return shapes


def filter_by_center(detections: Detections, shapes: np.ndarray) -> Detections:
    """Return the detections whose centers lie in any of `shapes`."""
    centers = shapely.STRtree(shapely.points(detections.corners.mean(1)))
    return detections[np.unique(centers.query(shapes, "intersects")[1])]


def check_lengths(min_length: float | None, max_length: float | None) -> tuple[float, float] | None:
    """Validate and return the range of lengths to keep, or None if it is unbounded."""
    low, high = min_length or 0, math.inf if max_length is None else max_length
    if not 0 <= low <= high:
        raise InputError(f"--min-length must be from 0 to --max-length ({high} m), got {low}")
    return None if (low, high) == (0, math.inf) else (low, high)


def filter_by_length(detections: Detections, low: float, high: float) -> Detections:
    """Return the detections whose long side is from `low` to `high` meters."""
    lengths = compute_side_lengths(detections).max(1)
    return detections[(low <= lengths) & (lengths <= high)]
