"""Writes the boxes of many scenes as one GeoParquet 1.1 file, and reads its rows."""

import json
from collections.abc import Iterable
from datetime import datetime
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from fred.structures.features import Columns, build_layer_shapes
from fred.utils.errors import InputError
from fred.utils.files import encode_text

from .records import SceneRecord

_ROW_GROUP_SIZE = 8192  # This bounds the writer's memory.
_MAX_GROUP_SCENES = 512  # So does this, for scenes with few boxes.
_TEXT_COLUMNS = "scene", "image", "class"
_BOUNDS = "xmin", "ymin", "xmax", "ymax"


def _build_metadata(is_georeferenced: bool) -> dict[str, Any]:
    column = {
        "encoding": "WKB",
        "geometry_types": ["Polygon"],
        "orientation": "counterclockwise",
        "covering": {"bbox": {name: ["bbox", name] for name in _BOUNDS}},
        # Without this key the CRS is OGC:CRS84, and null declares that there is none.
        **({} if is_georeferenced else {"crs": None}),
    }
    return {"version": "1.1.0", "primary_column": "geometry", "columns": {"geometry": column}}


def _build_columns(name: str, record: SceneRecord, is_georeferenced: bool) -> Columns:
    row_count = len(record.detections)
    if not is_georeferenced:
        shapes = build_layer_shapes(record.detections.label_corners, None)
    elif record.wgs84_corners is not None:
        shapes = shapely.polygons(record.wgs84_corners)
    else:
        shapes = np.full(row_count, None)
    time = datetime.fromisoformat(record.datetime) if record.datetime else None
    constants = {"scene": name, "datetime": time}
    columns = {key: np.full(row_count, value, object) for key, value in constants.items()}
    return record.table | columns | {"geometry": shapes}


def _build_row_group(scenes: list[Columns], schema: Any) -> Any:
    import pyarrow as pa

    def concatenate_column(name: str) -> np.ndarray:
        return np.concatenate(
            [s[name] if name in s else np.full(len(s["scene"]), np.nan) for s in scenes]
        )

    shapes = concatenate_column("geometry")
    is_null = pa.array(shapely.is_missing(shapes))
    bounds = pa.StructArray.from_arrays(list(shapely.bounds(shapes).T), _BOUNDS, mask=is_null)
    arrays = {"geometry": pa.array(shapely.to_wkb(shapes), pa.binary()), "bbox": bounds}
    for field in schema:
        if field.name in _TEXT_COLUMNS:
            texts = map(encode_text, concatenate_column(field.name).tolist())
            arrays[field.name] = pa.array(texts, field.type)
        elif field.name not in arrays:  # With `from_pandas`, NaN becomes null.
            arrays[field.name] = pa.array(
                concatenate_column(field.name), field.type, from_pandas=True
            )
    return pa.table(arrays, schema)


def write_geoparquet(
    path: Path,
    records: Iterable[tuple[str, SceneRecord]],
    header: Iterable[str],
    is_georeferenced: bool,
) -> None:
    """Write a row for each box of the named `records`, holding one row group in memory.

    Args:
        header: the columns of the records' tables.
        is_georeferenced: whether any scene is. If so, the geometries are in WGS 84, and null for
            the scenes without a georeference. Otherwise they are in pixels.
    """
    import pyarrow as pa
    from pyarrow import parquet

    types = dict.fromkeys(("scene", "datetime", "image", "class", "score", *header), pa.float64())
    types |= dict.fromkeys(_TEXT_COLUMNS, pa.string()) | {
        "datetime": pa.timestamp("us", "UTC"),
        "geometry": pa.binary(),
        "bbox": pa.struct(dict.fromkeys(_BOUNDS, pa.float64())),
    }
    schema = pa.schema(types, {"geo": json.dumps(_build_metadata(is_georeferenced))})
    scenes, row_count = [], 0
    with path.open("wb") as file, parquet.ParquetWriter(file, schema, compression="zstd") as writer:
        for name, record in records:
            if len(record.detections):
                scenes.append(_build_columns(name, record, is_georeferenced))
                row_count += len(record.detections)
            if row_count >= _ROW_GROUP_SIZE or len(scenes) >= _MAX_GROUP_SCENES:
                writer.write_table(_build_row_group(scenes, schema))
                scenes, row_count = [], 0
        if scenes:
            writer.write_table(_build_row_group(scenes, schema))


def read_geoparquet(path: Path, names: Iterable[str]) -> tuple[Any, np.ndarray, Columns]:
    """Return the CRS or None, the (N,) geometries, and those of the columns `names` that exist."""
    import pyarrow as pa
    from pyarrow import parquet

    try:
        with path.open("rb") as file:
            reader = parquet.ParquetFile(file)
            metadata = json.loads((reader.metadata.metadata or {})[b"geo"])
            geometry = metadata["primary_column"]
            table = reader.read([geometry, *{*names} & {*reader.schema_arrow.names}])
    except (pa.ArrowException, OSError, KeyError) as error:
        cause = "it has no 'geo' metadata" if isinstance(error, KeyError) else error
        raise InputError(f"{path}: cannot be read as GeoParquet ({cause})") from error
    columns = {name: np.array(table[name].to_pylist(), object) for name in table.column_names}
    crs = metadata["columns"][geometry].get("crs", "EPSG:4326")
    shapes = shapely.from_wkb(columns.pop(geometry))
    return json.dumps(crs) if isinstance(crs, dict) else crs, shapes, columns
