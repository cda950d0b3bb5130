"""Merging of the `<Folder>` elements of a KML file, which GDAL reads as separate layers."""

from collections.abc import Sequence

import numpy as np
import shapely

from .attributes import Attributes

KML_SUFFIXES = {".kml", ".kmz"}
# GDAL adds these fields to every layer.
_RENDERING_FIELDS = {"altitudeMode", "tessellate", "extrude", "visibility", "drawOrder", "icon"}
_OPTIONAL_FIELDS = {"id", "description", "Description", "timestamp", "begin", "end"}


def combine_kml_layers(
    layers: Sequence[tuple[np.ndarray, Attributes]],
) -> tuple[np.ndarray, Attributes]:
    """Concatenate the (N,) shapes and attributes of `layers`, without points and lines."""
    shapes = np.concatenate([layer_shapes for layer_shapes, _ in layers])
    parts, indices = shapely.get_parts(shapes, return_index=True)
    parts, part_indices = shapely.get_parts(parts, return_index=True)  # MultiGeometry can nest.
    is_polygon = shapely.get_type_id(parts) == shapely.GeometryType.POLYGON
    selected, groups = np.unique(indices[part_indices][is_polygon], return_inverse=True)
    shapes = shapes[selected]
    shapely.multipolygons(parts[is_polygon], indices=groups, out=shapes)
    is_single = shapely.get_num_geometries(shapes) == 1
    shapes[is_single] = shapely.get_geometry(shapes[is_single], 0)

    dtypes = {name: dtype for _, table in layers for name, dtype in table.dtypes.items()}
    fields = {}
    for name in (name for name in dtypes if name not in _RENDERING_FIELDS):
        columns = [table.fields.get(name, np.full(len(rows), None)) for rows, table in layers]
        values = np.concatenate(columns)[selected]
        if name not in _OPTIONAL_FIELDS or any(values):
            fields[name] = values
    return shapes, Attributes(fields, dtypes, None)
