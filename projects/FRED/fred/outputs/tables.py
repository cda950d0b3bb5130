"""Writes columns as CSV files that are safe to open in a spreadsheet."""

import csv
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from fred.structures.detections import Detections
from fred.structures.features import Columns, compute_attributes, to_records

CORNER_COLUMNS = [f"{axis}{corner}" for corner in "1234" for axis in "xy"]
_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


def format_json(value: Any) -> str:
    """Serialize attribute values as JSON. Binary values become hexadecimal text."""
    return json.dumps(value, ensure_ascii=False, default=bytes.hex)


def format_value(value: Any) -> Any:
    """Convert a list, a dictionary or bytes to the text of a cell. Other values are unchanged."""
    if isinstance(value, list | dict):
        return format_json(value)
    return value.hex() if isinstance(value, bytes) else value


def make_unique_name(name: str, used_names: Iterable[str]) -> str:
    """Return `name`, with a number appended if `used_names` has it in upper or lower case."""
    used = {used_name.casefold() for used_name in used_names}
    candidates = [name, *(f"{name}_{number}" for number in range(2, len(used) + 2))]
    return next(candidate for candidate in candidates if candidate.casefold() not in used)


def escape_formula(value: Any) -> Any:
    """Prefix an apostrophe to text that a spreadsheet would evaluate as a formula."""
    is_formula = isinstance(value, str) and value.lstrip(" '").startswith(_FORMULA_PREFIXES)
    return f"'{value}" if is_formula else value


def unescape_formula(cell: str) -> str:
    """Reverse `escape_formula`."""
    return cell[1:] if escape_formula(cell[1:]) == cell else cell


def build_box_table(detections: Detections, **constants: Any) -> Columns:
    """Return a row per box, with corners in pixels, and longitude and latitude if known.

    Args:
        constants: leading columns with one value for all rows, such as the image name.
    """
    columns = {name: np.full(len(detections), value, object) for name, value in constants.items()}
    columns |= compute_attributes(detections)
    corners = detections.corners.astype(float)
    columns |= zip(CORNER_COLUMNS, corners.reshape(-1, 8).round(2).T, strict=True)
    if (georeference := detections.source_info.georeference) is not None:
        centers = georeference.to_degrees(corners.mean(1)).round(9)
        columns |= zip(("longitude", "latitude"), centers.T, strict=True)
    return columns


@contextmanager
def open_table(
    path: Path, header: Iterable[str] = ()
) -> Iterator[Callable[[Mapping[str, np.ndarray]], None]]:
    """Yield a function that appends rows. The default `header` is the first call's columns."""
    names = list(header)
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file)
        if names:
            writer.writerow(map(escape_formula, names))

        def append_rows(columns: Mapping[str, np.ndarray]) -> None:
            if not names:
                names.extend(columns)
                writer.writerow(map(escape_formula, names))
            writer.writerows(
                [escape_formula(format_value(row.get(n))) for n in names]
                for row in to_records(columns)
            )

        yield append_rows


def write_table(path: Path, columns: Mapping[str, np.ndarray]) -> None:
    with open_table(path) as append_rows:
        append_rows(columns)
