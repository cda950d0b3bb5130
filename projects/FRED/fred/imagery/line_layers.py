"""GIS layers of counting lines, in the pixel coordinates of a video's first frame."""

from pathlib import Path
from typing import Self

import numpy as np
import shapely

from fred.structures.georeference import WGS84
from fred.utils.errors import InputError

from .kml import KML_SUFFIXES
from .vector_layers import PolygonLayer, read_single_layer


class LineLayer(PolygonLayer):
    """A layer whose `shapes` are open line strings."""

    @classmethod
    def read(cls, path: str | Path) -> Self:
        """Read a GeoJSON, GeoPackage or Shapefile in which each feature is one line."""
        path = Path(path)
        if path.suffix.lower() in KML_SUFFIXES:
            raise InputError(f"{path}: KML has map coordinates, but lines must be in pixels")
        crs, shapes, (fields, dtypes, feature_ids) = read_single_layer(path, "LineString")
        points = shapely.get_coordinates(shapes)
        if not len(points) or not np.isfinite(points).all():
            raise InputError(f"{path}: has no lines, or coordinates that are not finite")
        # GDAL reports EPSG:4326 for GeoJSON, even if the coordinates are out of range.
        if crs == WGS84 and (np.abs(points).max(0) > (360, 90)).any():
            crs = None
        for number, shape in enumerate(shapes, 1):
            parts = shapely.get_parts(shape)  # QGIS often saves a line as a MultiLineString.
            if len(parts) != 1 or parts[0].geom_type != "LineString" or not parts[0].length:
                raise InputError(f"{path}: feature {number} is not a single line with a length")
            if parts[0].is_closed:
                raise InputError(f"{path}: feature {number} is closed; use a polygon and --zones")
        lines = shapely.get_parts(shapes)
        return cls(path, crs, lines, fields, dtypes=dtypes, feature_ids=feature_ids)
