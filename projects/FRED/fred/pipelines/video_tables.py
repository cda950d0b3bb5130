"""The tables of an output directory that describe its videos: tracks, zone counts and line counts.

Each video's rows are kept in its record, and each command rewrites the tables from all records.
"""

from collections.abc import Sequence

import numpy as np
import shapely

from fred.imagery.vector_layers import PolygonLayer
from fred.outputs.records import load_record, read_scene_names
from fred.outputs.store import Store
from fred.outputs.tables import make_unique_name, open_table
from fred.structures.features import Columns
from fred.structures.headings import to_headings

from .zonal_counts import ZONE_TABLE

TRACK_TABLE, LINE_TABLE = "tracks.csv", "lines.csv"
VIDEO_TABLES = {TRACK_TABLE, ZONE_TABLE, LINE_TABLE}
_OWNER = "videos"  # The zone counts of images have the same file name, and another owner.
_DIRECTIONS = np.array(["up", "right", "down", "left"], object)


def _join_columns(
    layer: PolygonLayer, noun: str, repeats: int, computed: Columns, counts: Columns
) -> Columns:
    """Return the fields or numbers of the features, `computed` and `counts`, with unique names."""
    results = dict(computed)
    for name, values in counts.items():
        results[make_unique_name(name, ["video", *results])] = values
    columns: Columns = {}
    for name, values in (layer.fields or {noun: np.arange(1, len(layer.shapes) + 1)}).items():
        if make_unique_name(name, ["video", *results]) != name:
            name = make_unique_name(f"{noun}_{name}", [*layer.fields, *results, *columns])
        columns[name] = values.repeat(repeats)
    return columns | results


def build_zone_table(
    layer: PolygonLayer, counts: np.ndarray, class_names: Sequence[str]
) -> Columns:
    """Return a row for each zone, from (Z, K) `counts`."""
    by_class = dict(zip(class_names, counts.T, strict=True))
    return _join_columns(layer, "zone", 1, {"total": counts.sum(1)}, by_class)


def build_line_table(
    layer: PolygonLayer, lines: np.ndarray, counts: np.ndarray, class_names: Sequence[str]
) -> Columns:
    """Return a row for each direction of the (L,) `lines` in pixels, from (L, 2, K) `counts`."""
    starts, ends = (shapely.get_coordinates(shapely.get_point(lines, index)) for index in (0, -1))
    headings = to_headings(ends - starts).round(1)
    headings = np.column_stack([headings + 90, headings + 270]).ravel() % 360
    counts = counts.reshape(len(headings), -1)
    computed = {
        "direction": _DIRECTIONS[((headings + 45) // 90 % 4).astype(int)],
        "heading": headings.round(1),
        "total": counts.sum(1),
    }
    return _join_columns(layer, "line", 2, computed, dict(zip(class_names, counts.T, strict=True)))


def write_video_tables(store: Store) -> None:
    """Write each table that a video in `store` has rows for, and remove the others."""
    with store.acquire_lock("combined.lock"):
        headers: dict[str, dict[str, None]] = {}
        video_names = []
        for name in sorted(read_scene_names(store.directory).values()):
            if (record := load_record(store.directory, name)) and record.video_tables:
                video_names.append(name)
                for file_name, table in record.video_tables.items():
                    headers.setdefault(file_name, {"video": None}).update(dict.fromkeys(table))
        for file_name in VIDEO_TABLES - headers.keys():
            store.remove(file_name, _OWNER)
        for file_name, header in headers.items():
            with store.open_output(file_name, _OWNER) as path, open_table(path, header) as add_rows:
                for name in video_names:  # Read again, so that memory holds one video's rows.
                    record = load_record(store.directory, name)
                    if record and (table := record.video_tables.get(file_name, {})):
                        row_count = len(next(iter(table.values())))
                        add_rows({"video": np.full(row_count, name, object)} | table)
