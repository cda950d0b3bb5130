"""CSV tables with one point, line or box in each row, such as DeepForest's."""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import shapely

from fred.labels.report import Report
from fred.structures.georeference import WGS84
from fred.utils.errors import InputError

from .gis import DEFAULT_CLASS, LabelLayer
from .gis_roles import CLASS_FIELDS
from .labels import Labels
from .parsing import check_count, parse_number, read_text
from .shapes import make_hbb, make_line, make_point

_BOX = "xmin", "ymin", "xmax", "ymax"
_LINE = "tailx", "taily", "nosex", "nosey"
_POINT, _DEGREES = ("x", "y"), ("longitude", "latitude")
_SHAPE_MAKERS: dict[Any, Any] = {_BOX: make_hbb, _LINE: make_line, _POINT: make_point}
_ALIASES = {"lon": "longitude", "long": "longitude", "lng": "longitude", "lat": "latitude"}
_IMAGE_COLUMNS = "imagepath", "image", "imagename", "filename", "file"
_CLASS_COLUMNS = *CLASS_FIELDS, "species"
_OUTPUT_COLUMNS = {"x4", "doubt", "trackid"}  # These mark FRED's detections, reviews and tracks.
_GROUPED_NUMBER = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_HEADER_LINES, _HEADER_BYTES = 10, 1 << 16  # The header is searched for within these limits.
EXPECTED_COLUMNS = "x,y or longitude,latitude or tail_x,tail_y,nose_x,nose_y or xmin,ymin,xmax,ymax"


class Header(NamedTuple):
    line_index: int
    delimiter: str
    names: list[str]  # as they are written
    keys: list[str]  # the same, from `_normalize_column`
    coordinates: tuple[str, ...]  # the keys of the columns that hold the shape

    def find_column(self, *names: str) -> str | None:
        """Return the key of the first of `names` that is a column."""
        return next((key for key in map(_normalize_column, names) if key in self.keys), None)

    @property
    def has_classes(self) -> bool:
        return self.find_column(*_CLASS_COLUMNS) is not None


class _Record(NamedTuple):
    source_location: str
    coordinates: list[float]  # empty in a row that names a background image
    image: str
    name: str
    extras: dict[str, str | None]


def _normalize_column(name: str) -> str:
    """Return a key that ignores case, separators and a unit in brackets."""
    key = re.sub(r"[(\[].*|[\W_]", "", name).casefold()
    return _ALIASES.get(key, key)


def read_header(path: Path) -> Header | None:
    """Return the header of a table of labels, or None if `path` is any other table."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        lines = file.read(_HEADER_BYTES).split("\n")[:_HEADER_LINES]
    for (index, line), delimiter in itertools.product(enumerate(lines), ",;\t|"):
        names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        keys = list(map(_normalize_column, names))
        # Without an image column, x and y beside degrees are usually projected coordinates.
        points = (_POINT, _DEGREES) if {*_IMAGE_COLUMNS} & {*keys} else (_DEGREES, _POINT)
        for coordinates in (_BOX, _LINE, *points):
            if {*coordinates} <= {*keys} and _OUTPUT_COLUMNS.isdisjoint(keys):
                return Header(index, delimiter, [n.strip() for n in names], keys, coordinates)
    return None


def _parse_coordinate(cell: str, delimiter: str) -> float:
    """Parse a number. Spreadsheets that use another delimiter write a decimal comma."""
    return parse_number(cell if delimiter == "," else cell.replace(",", "."))


def _check_separators(locations: dict[str, str]) -> None:
    """Reject pixel coordinates such as 980 and 1.010, whose separator may group thousands.

    Args:
        locations: the source location of each distinct cell.
    """
    for separator in ".,":
        cells = [cell for cell in locations if separator in cell]
        if 0 < len(cells) < len(locations) and all(map(_GROUPED_NUMBER.fullmatch, cells)):
            raise InputError(
                f"{locations[cells[0]]}: {cells[0]!r} is ambiguous; save the table without "
                "thousands separators, or with commas between its cells"
            )


def _read_records(
    path: Path, header: Header, class_field: str | None, report: Report
) -> Iterator[_Record]:
    class_key = header.find_column(*([class_field] if class_field else _CLASS_COLUMNS))
    if class_field and not class_key:
        raise InputError(f"{path}: has no column {class_field!r}; its columns are {header.names}")
    image_key = header.find_column(*_IMAGE_COLUMNS)
    used_keys = [*header.coordinates, *filter(None, (class_key, image_key))]
    if repeated := [key for key in used_keys if header.keys.count(key) > 1]:
        raise InputError(f"{path}:{header.line_index + 1}: has several columns {repeated[0]!r}")
    columns = zip(header.names, header.keys, strict=True)
    extra_keys = {name: key for name, key in columns if key and key not in used_keys}
    text = read_text(path)
    check_count(text.count("\n"), path)
    lines = itertools.islice(io.StringIO(text), header.line_index + 1, None)
    rows = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    cell_locations: dict[str, str] = {}
    try:
        for row in rows:
            location = f"{path}:{header.line_index + 1 + rows.line_num}"
            row = [cell.strip() for cell in row]
            if not any(row) or row == header.names:  # Concatenated files repeat the header.
                continue
            with report.collect(location):
                if any(row[len(header.keys) :]):
                    raise InputError(f"has {len(row)} cells, but the header has {len(header.keys)}")
                cells = dict(itertools.zip_longest(header.keys, row, fillvalue=""))
                image = cells[image_key] if image_key else ""
                if image_key and not image and header.coordinates != _DEGREES:
                    raise InputError("has no image name")
                values = [cells[key] for key in header.coordinates]
                values = values if any(values) or not image else []
                coordinates = [_parse_coordinate(value, header.delimiter) for value in values]
                if header.delimiter != "," and header.coordinates != _DEGREES:
                    cell_locations |= dict.fromkeys(values, location)
                extras = {name: cells[key] or None for name, key in extra_keys.items()}
                name = cells[class_key] if class_key else DEFAULT_CLASS
                yield _Record(location, coordinates, image, name, extras)
    except csv.Error as error:
        line = header.line_index + 1 + rows.line_num
        raise InputError(f"{path}:{line}: is not valid CSV ({error})") from error
    _check_separators(cell_locations)


def _build_layer(path: Path, records: list[_Record], has_classes: bool) -> LabelLayer:
    """Return a layer of points in longitude and latitude."""
    records = [record for record in records if record.coordinates]
    points = np.reshape([record.coordinates for record in records], (-1, 2))
    for index in np.flatnonzero((abs(points) > (360, 90)).any(1))[:1]:
        location, (x, y) = records[index].source_location, points[index]
        raise InputError(f"{location}: longitude {x:g} or latitude {y:g} is out of range")
    return LabelLayer(
        path,
        WGS84,
        shapely.points(points),
        {
            k: np.array([r.extras[k] for r in records], object)
            for r in records[:1]
            for k in r.extras
        },
        name=path.stem,
        has_classes=has_classes,
        is_drawn=True,
        declares_pixels=False,
        is_area=False,
        classes=np.array([record.name for record in records], object),
        source_locations=np.array([record.source_location for record in records], object),
    )


def _build_labels(
    path: Path, records: list[_Record], columns: tuple[str, ...], report: Report
) -> list[Labels]:
    """Return the labels of each image, from records in pixels."""
    points = np.reshape([r.coordinates for r in records if any(r.coordinates)], (-1, 2))
    if len(points) > 1 and 0 < np.ptp(points, axis=0).max() < 1:
        raise InputError(
            f"{path}: all coordinates are within one pixel; expected pixels, or degrees in columns "
            "named longitude and latitude"
        )
    images: dict[str, Labels] = {}
    for location, coordinates, image, name, extras in records:
        labels = images.setdefault(image, Labels(path, "CSV", image))
        # DeepForest marks a background image by a box of zeros.
        if coordinates and (columns != _BOX or any(coordinates)):
            with report.collect(location):
                difficult = extras.pop("difficult", None)
                labels.add(location, _SHAPE_MAKERS[columns](*coordinates), name, difficult, extras)
    return list(images.values()) or [Labels(path, "CSV")]


def read_table(path: Path, class_field: str | None, report: Report) -> list[Labels] | LabelLayer:
    """Return the labels of each image, or a layer if the table is in longitude and latitude."""
    if (header := read_header(path)) is None:
        raise InputError(f"{path}: expected a UTF-8 header with the columns {EXPECTED_COLUMNS}")
    records = list(_read_records(path, header, class_field, report))
    if header.coordinates == _DEGREES:
        return _build_layer(path, records, header.has_classes or bool(class_field))
    return _build_labels(path, records, header.coordinates, report)
