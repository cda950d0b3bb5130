"""Detections as GIS features: their geometries and attributes."""

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import shapely

from .georeference import Georeference
from .source_info import SourceInfo

if TYPE_CHECKING:
    from .detections import Detections

Columns = dict[str, np.ndarray]

# QGIS draws an image that has no georeference below the x axis, so layers in pixels lie there too.
PIXEL_NOTE = {"coordinates_in": "pixels, y negated"}


def _compute_displacements(paths: np.ndarray, source_info: SourceInfo) -> np.ndarray:
    """Return the (N, K - 1, 2) east and north steps along (N, K, 2) paths. North defaults to up."""
    if source_info.georeference is not None:
        return source_info.georeference.compute_ground_steps(paths)
    return np.diff(paths, axis=1) * (1, -1) * (source_info.gsd or 1)


def compute_side_lengths(detections: "Detections") -> np.ndarray:
    """Return the (N, 2) side lengths, in meters if the GSD is known and otherwise in pixels."""
    steps = _compute_displacements(detections.corners[:, :3], detections.source_info)
    return np.linalg.norm(steps, axis=-1)


def _compute_azimuths(steps: np.ndarray) -> np.ndarray:
    return np.degrees(np.arctan2(steps[..., 0], steps[..., 1])).round(2) % 360


def compute_attributes(detections: "Detections") -> Columns:
    """Return the attribute columns: class, score, size, bearing and `detections.columns`.

    The bearing is the direction of the long axis, from 0 to 180. The bearing and the heading are in
    degrees clockwise from true north. Sizes are in meters, or in pixels if the ground resolution is
    unknown.
    """
    info = detections.source_info
    steps = _compute_displacements(detections.label_corners[:, :3], info)  # (N, 2, 2)
    unit = "m" if info.georeference or info.gsd else "px"
    sides = np.linalg.norm(steps, axis=-1)  # (N, 2)
    long_sides = steps[np.arange(len(steps)), sides.argmax(1)]
    columns = {
        "class": detections.names,
        "score": detections.scores.astype(float).round(5),
        f"length_{unit}": sides.max(1).round(3),
        f"width_{unit}": sides.min(1).round(3),
        "bearing": (_compute_azimuths(long_sides) % 180).round(2),
    }
    columns |= round_columns(detections.columns)
    if "heading" in columns:  # The second side runs from the front to the back.
        azimuths = _compute_azimuths(-steps[:, 1])
        columns["heading"] = np.where(np.isfinite(detections.headings), azimuths, np.nan)
    return columns


def round_columns(columns: Mapping[str, np.ndarray]) -> Columns:
    return {
        name: values.astype(float).round(5) if values.dtype.kind == "f" else values
        for name, values in columns.items()
    }


def build_layer_shapes(
    corners: np.ndarray, georeference: Georeference | None, degrees: bool = False
) -> np.ndarray:
    """Return N Shapely polygons from (N, 4, 2) corners: in the raster's CRS, WGS 84 or pixels.

    Rings run counterclockwise, as RFC 7946 requires, and keep their first edge.
    """
    if georeference is None:
        rings = corners.astype(float).round(3) * (1, -1)
    elif degrees:
        rings = georeference.to_degrees(corners).round(9)
        # A box across the antimeridian stays in one piece, and does not circle the globe.
        rings[..., 0] -= 360 * np.round((rings[..., 0] - rings[:, :1, 0]) / 360)
    else:
        rings = georeference.to_map(corners)
    is_ccw = shapely.is_ccw(shapely.linearrings(rings))
    return shapely.polygons(np.where(is_ccw[:, None, None], rings, rings[:, [1, 0, 3, 2]]))


def to_records(columns: Mapping[str, np.ndarray]) -> list[dict[str, Any]]:
    """Return a dictionary of Python scalars for each row, with None for NaN."""
    lists = [[v if v == v else None for v in values.tolist()] for values in columns.values()]
    return [dict(zip(columns, row, strict=True)) for row in zip(*lists, strict=True)]


def to_geojson(
    shapes: np.ndarray, columns: Mapping[str, np.ndarray], in_pixels: bool
) -> dict[str, Any]:
    """Return a feature collection of Shapely geometries, with a property for each column."""
    geometries = json.loads(f"[{','.join(shapely.to_geojson(shapes))}]")
    features = [
        {"type": "Feature", "geometry": geometry, "properties": row}
        for geometry, row in zip(geometries, to_records(columns), strict=True)
    ]
    return {"type": "FeatureCollection", **(PIXEL_NOTE if in_pixels else {}), "features": features}
