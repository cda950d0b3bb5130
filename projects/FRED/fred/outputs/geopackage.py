"""Builds GeoPackages in memory, because GDAL interprets a path with "!" or ";" as an archive."""

import io
import re
import sqlite3
import tempfile
import warnings
from collections.abc import Iterable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element, SubElement, tostring

import numpy as np
import shapely

from fred.imagery.attributes import are_primary_keys, quote_identifier
from fred.utils.files import encode_text

from .tables import format_json, format_value, make_unique_name

_INTEGER_TYPES = {"int16": "SMALLINT", "int32": "MEDIUMINT", "int64": "INTEGER"}
_SQL_TYPES = _INTEGER_TYPES | {
    "bool": "BOOLEAN",
    "float32": "FLOAT",
    "float64": "REAL",
    "datetime64[D]": "DATE",
    "datetime64[ms]": "DATETIME",
}
_ISO_PATTERNS = {
    "DATE": re.compile(r"\d{4}-\d\d-\d\d"),
    "DATETIME": re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d+)?(Z|[+-]\d\d:\d\d)?"),
}
_OTHER_COLOR = "#ff00ff"
# QGIS reads a layer's default style from this table.
_STYLE_TABLE = """
CREATE TABLE IF NOT EXISTS layer_styles (
    id INTEGER PRIMARY KEY AUTOINCREMENT NOT NULL, f_table_catalog TEXT(256),
    f_table_schema TEXT(256), f_table_name TEXT(256), f_geometry_column TEXT(256),
    styleName TEXT(30), styleQML TEXT, styleSLD TEXT, useAsDefault BOOLEAN, description TEXT,
    owner TEXT(30), ui TEXT(30), update_time DATETIME
);
INSERT OR IGNORE INTO gpkg_contents (table_name, data_type, identifier, srs_id)
VALUES ('layer_styles', 'attributes', 'layer_styles', 0);
"""
_STYLE_ROW = """
INSERT INTO layer_styles (f_table_catalog, f_table_schema, f_table_name, f_geometry_column,
    styleName, styleQML, useAsDefault)
VALUES ('', '', ?, 'geom', 'default', ?, 1)
"""


class Layer(NamedTuple):
    """The N features of one layer."""

    shapes: np.ndarray  # (N,) Shapely geometries
    columns: Mapping[str, np.ndarray]
    geometry_type: str = "Polygon"


def _write_layer(
    target: io.BytesIO | Path, name: str, layer: Layer, crs: Any, **options: Any
) -> None:
    from pyogrio import raw

    is_multipart = shapely.GeometryType.MULTIPOLYGON in shapely.get_type_id(layer.shapes)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "'crs' was not provided")
        raw.write(
            target,
            shapely.to_wkb(layer.shapes),
            list(layer.columns.values()),
            list(layer.columns),
            layer=name,
            driver="GPKG",
            geometry_type="MultiPolygon" if is_multipart else layer.geometry_type,
            promote_to_multi=is_multipart,
            crs=crs.to_wkt() if hasattr(crs, "to_wkt") else crs,
            **options,
        )


def build_geopackage(
    shapes: np.ndarray, columns: Mapping[str, np.ndarray], crs: Any, name: str, **layer_options: str
) -> bytes:
    """Return a GeoPackage with the layer `name`, of (N,) polygonal `shapes` and `columns`."""
    buffer = io.BytesIO()
    _write_layer(buffer, name, Layer(shapes, columns), crs, layer_options=layer_options)
    return buffer.getvalue()


def build_layered_geopackage(layers: Mapping[str, Layer], crs: Any) -> bytes:
    """Return a GeoPackage of `layers`, by name. pyogrio can add a layer only to a file."""
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "layers.gpkg")
        for name, layer in layers.items():
            _write_layer(path, name, layer, crs)
        return path.read_bytes()


def _add_value_list(root: Element, column: str, values: Iterable[str]) -> None:
    """Make QGIS's attribute form offer `values` for `column`."""
    field = SubElement(SubElement(root, "fieldConfiguration"), "field", name=column)
    config = SubElement(SubElement(field, "editWidget", type="ValueMap"), "config")
    entries = SubElement(
        SubElement(config, "Option", type="Map"), "Option", name="map", type="List"
    )
    for value in values:
        entry = SubElement(entries, "Option", type="Map")
        SubElement(entry, "Option", type="QString", name=value, value=value)


def add_qgis_style(
    data: bytes,
    name: str,
    column: str,
    colors: Mapping[str, str],
    is_point: bool = False,
    is_editable: bool = False,
    label_column: str | None = None,
) -> bytes:
    """Add a default style (QML) to layer `name`, with a color for each value of `column`.

    Args:
        column: a field, or a QGIS expression.
        is_editable: offer the values in the attribute form, and draw features that have none.
        label_column: the field that is displayed on each feature.
    """
    root = Element("qgis", version="3.28.0", styleCategories="Symbology|Labeling|Fields|Forms")
    if is_editable:
        _add_value_list(root, column, colors)
        colors = {**colors, "": _OTHER_COLOR}  # QGIS applies an empty value to all other features.
    if label_column:
        root.set("labelsEnabled", "1")
        labeling = SubElement(SubElement(root, "labeling", type="simple"), "settings")
        text = dict(fieldName=label_column, fontSize="14", textColor="255,255,255,255")
        SubElement(labeling, "text-style", text)
    renderer = SubElement(root, "renderer-v2", type="categorizedSymbol", attr=column)
    categories, symbols = SubElement(renderer, "categories"), SubElement(renderer, "symbols")
    symbol_type, opacity = ("marker", 255) if is_point else ("fill", 40)
    for index, (value, color) in enumerate(colors.items()):
        key, rgb = str(index), ",".join(map(str, bytes.fromhex(color[1:])))
        SubElement(categories, "category", value=value, label=value, symbol=key, render="true")
        symbol = SubElement(symbols, "symbol", type=symbol_type, name=key, alpha="1")
        attributes = {"class": f"Simple{symbol_type.title()}", "enabled": "1"}
        options = SubElement(SubElement(symbol, "layer", attributes), "Option", type="Map")
        settings = dict(color=f"{rgb},{opacity}", outline_color=f"{rgb},255", outline_width="0.4")
        for option, setting in settings.items():
            SubElement(options, "Option", type="QString", name=option, value=setting)
    SubElement(root, "layerGeometryType").text = "0" if is_point else "2"
    with closing(sqlite3.connect(":memory:")) as database:
        database.deserialize(data)
        database.executescript(_STYLE_TABLE)
        database.execute(_STYLE_ROW, (name, tostring(root, "unicode")))
        database.commit()
        return database.serialize()


def _choose_sql_type(column: list[Any], dtype: str) -> str:
    """Return the GeoPackage type of `dtype`, or another if that cannot hold `column` exactly."""
    values = [value for value in column if value is not None]
    types, declared = set(map(type, values)), _SQL_TYPES.get(dtype, "TEXT")
    if not types:
        return declared
    if types == {bool}:
        return "BOOLEAN"
    if types == {bytes}:
        return "BLOB"
    if types == {int} and all(-(2**63) <= value < 2**63 for value in values):
        return _INTEGER_TYPES.get(dtype, "INTEGER")
    if types <= {int, float} and all(type(v) is float or abs(v) <= 2**53 for v in values):
        return "FLOAT" if declared == "FLOAT" else "REAL"
    pattern = _ISO_PATTERNS.get(declared)
    is_iso_8601 = pattern and types == {str} and all(map(pattern.fullmatch, values))
    return declared if is_iso_8601 else "TEXT"


def _format_text(value: Any) -> str | None:
    value = format_value(value)
    if value is None:
        return None
    return encode_text(value if isinstance(value, str) else format_json(value)).decode()


def build_typed_geopackage(
    shapes: np.ndarray,
    columns: Mapping[str, np.ndarray],
    crs: Any,
    name: str,
    dtypes: Mapping[str, str],
    keys: list[Any] | None,
) -> bytes:
    """Return a GeoPackage that preserves the `dtypes` of `columns`, and the primary `keys`.

    GDAL writes the geometries, and SQLite the columns, some of whose types pyogrio lacks.
    """
    key, geometry = (make_unique_name(default, columns) for default in ("fid", "geom"))
    if keys is None or not are_primary_keys(keys):
        keys = list(range(1, len(shapes) + 1))
    # The triggers of a spatial index call functions that only GDAL defines.
    options = dict(FID=key, GEOMETRY_NAME=geometry, SPATIAL_INDEX="NO")
    table, used_names = quote_identifier(name), [key, geometry]
    with closing(sqlite3.connect(":memory:")) as database:
        database.deserialize(build_geopackage(shapes, {key: np.array(keys)}, crs, name, **options))
        for column_name, column in columns.items():
            field, values = encode_text(column_name).decode().replace("\0", ""), column.tolist()
            if field.casefold() in map(str.casefold, used_names):  # SQLite ignores their case.
                field = make_unique_name(field, [*used_names, *columns])
            used_names.append(field)
            sql_type = _choose_sql_type(values, dtypes[column_name])
            database.execute(f"ALTER TABLE {table} ADD COLUMN {quote_identifier(field)} {sql_type}")
            database.executemany(
                f"UPDATE {table} SET {quote_identifier(field)} = ? WHERE {key} = ?",
                zip(map(_format_text, values) if sql_type == "TEXT" else values, keys, strict=True),
            )
        database.commit()
        return database.serialize()
