"""Writes polygons and their attributes as a GeoJSON or GeoPackage layer."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from shapely.affinity import translate

from fred.structures.features import to_geojson
from fred.structures.georeference import WGS84, reproject
from fred.utils.files import encode_text

from .equal_area import densify_shapes
from .geopackage import add_qgis_style, build_geopackage, build_typed_geopackage
from .tables import format_json

_DECIMALS = 9  # of a degree; about 0.1 mm


def write_layer(
    path: Path,
    shapes: np.ndarray,
    columns: Mapping[str, np.ndarray],
    crs: Any,
    color_column: str = "class",
    colors: Mapping[str, str] | None = None,
    name: str = "detections",
    dtypes: Mapping[str, str] | None = None,
    feature_ids: list[Any] | None = None,
) -> None:
    """Write (N,) `shapes` and `columns` as a GeoPackage if `path` ends in .gpkg, else as GeoJSON.

    Args:
        crs: the CRS to store, or None for pixels. For GeoJSON, `shapes` must be in WGS 84.
        color_column: the column by which QGIS colors a GeoPackage.
        colors: "#rrggbb" for each value of that column. With None, no style is stored.
        name: the layer name in a GeoPackage.
        dtypes, feature_ids: those of a `PolygonLayer`, to write its attributes unchanged.
    """
    if path.suffix != ".gpkg":
        collection = to_geojson(shapes, columns, crs is None)
        for feature, feature_id in zip(collection["features"], feature_ids or (), strict=False):
            if feature_id is not None:
                feature["id"] = feature_id
        data = encode_text(format_json(collection))
    elif dtypes is not None:
        data = build_typed_geopackage(shapes, columns, crs, name, dtypes, feature_ids)
    else:
        data = build_geopackage(shapes, columns, crs, name)
        data = add_qgis_style(data, name, color_column, colors) if colors else data
    path.write_bytes(data)


def _split_at_antimeridian(shape: shapely.Geometry) -> shapely.Geometry:
    """Split a shape with continuous longitudes into parts from -180 to 180 (RFC 7946, 3.1.9)."""
    shape = shapely.make_valid(shape, method="structure", keep_collapsed=False)
    world = shapely.box(-180, -90, 180, 90)
    parts = [translate(shape, shift) & world for shift in (-360, 0, 360)]
    return shapely.union_all(shapely.buffer(parts, 0), grid_size=10**-_DECIMALS)


def _reproject_ring(ring: shapely.LinearRing, crs: str) -> shapely.Geometry:
    """Return the area inside `ring` in WGS 84, where it may contain the antimeridian or a pole."""
    points = reproject(shapely.get_coordinates(densify_shapes(np.array([ring]))), crs, WGS84)
    points[:, 0] = np.unwrap(points[:, 0], period=360)
    if abs(points[-1, 0] - points[0, 0]) > 180:
        pole = np.copysign(90, points[0, 1])
        points = np.vstack([points, (points[-1, 0], pole), (points[0, 0], pole)])
    return _split_at_antimeridian(shapely.Polygon(points))


def convert_to_rfc7946(shapes: np.ndarray, crs: str | None) -> np.ndarray:
    """Orient (N,) shapes. With a `crs`, convert them to WGS 84, split at the antimeridian."""
    if crs is None:
        return shapely.orient_polygons(shapes)
    converted = shapes.copy()
    if crs != WGS84:
        converted = shapely.transform(shapes, lambda xy: reproject(xy, crs, WGS84).round(_DECIMALS))
    left, _, right, _ = shapely.bounds(converted).T
    for index in np.flatnonzero((left < -180) | (right > 180)):
        converted[index] = _split_at_antimeridian(converted[index])
    for index in np.flatnonzero(right - left > 180) if crs != WGS84 else ():
        polygons = [
            _reproject_ring(polygon.exterior, crs)
            - shapely.union_all([_reproject_ring(ring, crs) for ring in polygon.interiors])
            for polygon in shapely.get_parts(shapes[index])
        ]
        converted[index] = shapely.union_all(polygons)
    return shapely.orient_polygons(converted)
