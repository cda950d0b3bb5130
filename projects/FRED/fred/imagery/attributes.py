"""Lossless reading of the attribute table of a vector layer.

pyogrio converts an integer or boolean field with nulls to floats, and GDAL coerces the mixed,
nested and case-duplicate properties of GeoJSON, so neither result can be written back unchanged.
"""

from typing import Any, NamedTuple

import numpy as np

_MAX_EXACT_FLOAT = 2**53


class Attributes(NamedTuple):
    """The attribute table of N features."""

    fields: dict[str, np.ndarray]  # (N,) Python objects by field name; None is null
    dtypes: dict[str, str]  # the declared NumPy dtype of each field, where GDAL reports one
    feature_ids: list[Any] | None  # GeoJSON's `id` members or a GeoPackage's primary keys


def _to_objects(values: list[Any]) -> np.ndarray:
    """Build an (N,) object array. `np.array` would add an axis for values that are lists."""
    return np.fromiter(values, object, len(values))


def _get_geojson_features(document: Any) -> list[dict[str, Any]] | None:
    object_type = document.get("type") if isinstance(document, dict) else None
    if object_type == "FeatureCollection":
        return document["features"]
    return [document] if object_type == "Feature" else None


def _read_geojson_attributes(features: list[dict[str, Any]], dtypes: dict[str, str]) -> Attributes:
    rows: list[dict[str, Any]] = [
        properties if isinstance(properties := feature.get("properties"), dict) else {}
        for feature in features
    ]
    names = dict.fromkeys(name for row in rows for name in row)
    fields = {name: _to_objects([row.get(name) for row in rows]) for name in names}
    feature_ids = [feature.get("id") for feature in features]
    if all(feature_id is None for feature_id in feature_ids):
        return Attributes(fields, dtypes, None)
    if "id" not in fields and not are_primary_keys(feature_ids):
        fields = {"id": _to_objects(feature_ids), **fields}
    return Attributes(fields, dtypes, feature_ids)


def are_primary_keys(feature_ids: list[Any]) -> bool:
    """Return whether a GeoPackage can store `feature_ids` as keys and keep the feature order."""
    are_integers = all(type(value) is int and 0 <= value < 2**63 for value in feature_ids)
    return are_integers and feature_ids == sorted(set(feature_ids))


def read_attributes(file: str, layer: str | int, document: Any = None) -> Attributes:
    """Read the attributes of `layer` in a `file` from `open_vector_file`.

    Args:
        document: the parsed content of `file`, if it is JSON.
    """
    from pyogrio import raw, read_info

    info = read_info(file, layer=layer)
    dtypes = dict(zip(info["fields"], map(str, info["dtypes"]), strict=True))
    if (features := _get_geojson_features(document)) is not None:
        return _read_geojson_attributes(features, dtypes)

    options = dict(layer=layer, read_geometry=False, return_fids=True, datetime_as_string=True)
    meta, feature_ids, _, columns = raw.read(file, **options)
    fields = {}
    for name, column in zip(meta["fields"], columns, strict=True):
        values = column.tolist()
        if dtypes[name] == "float32":  # 0.1, not 0.10000000149
            values = [float(str(value)) for value in column]
        elif column.dtype.kind == "f" and dtypes[name] != "float64":
            convert = bool if dtypes[name] == "bool" else int
            values = [convert(value) if value == value else None for value in values]
            if (np.abs(column) >= _MAX_EXACT_FLOAT).any():  # Without nulls, it is read as int64.
                where = f"{quote_identifier(name)} IS NOT NULL"
                _, keys, _, (integers,) = raw.read(file, columns=[name], where=where, **options)
                exact = dict(zip(keys.tolist(), integers.tolist(), strict=True))
                values = [exact.get(key) for key in feature_ids.tolist()]
        values = [value.tolist() if isinstance(value, np.ndarray) else value for value in values]
        fields[name] = _to_objects([value if value == value else None for value in values])
    return Attributes(fields, dtypes, feature_ids.tolist() if info["driver"] == "GPKG" else None)


def quote_identifier(name: str) -> str:
    """Quote a table or column name for SQL."""
    return '"{}"'.format(name.replace('"', '""'))
