"""Reads one file of detections, in any format that `fred detect` writes except Task1.

All but CSV and GeoParquet are also label formats, and are parsed by `fred.labels.formats`.
"""

import csv
import io
import logging
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import shapely

from fred.geometry import compute_enclosing_corners, compute_heading_vectors
from fred.labels.formats import gis, yolo
from fred.labels.formats.documents import IsVectorLayer, UnknownFormat, read_document
from fred.labels.formats.parsing import parse_number, parse_points, read_lines, read_text
from fred.labels.report import Report
from fred.structures.detections import Detections
from fred.structures.features import to_records
from fred.structures.georeference import Georeference
from fred.structures.headings import to_directions, to_headings
from fred.utils.errors import InputError

from .geoparquet import read_geoparquet
from .tables import CORNER_COLUMNS, unescape_formula

logger = logging.getLogger(__name__)

_Row = tuple[str, np.ndarray, dict[str, Any]]  # the source location, (K, 2) polygon and fields
_HEADING_COLUMNS = "heading", "heading_confidence"
_PARSING_ERRORS = KeyError, TypeError, AttributeError, ValueError, csv.Error, shapely.GEOSException


class NotDetectionsError(InputError):
    """The file holds other data, such as zone counts."""


@dataclass
class ParsedDetections:
    """The detections of one file, in that file's coordinates."""

    detections: Detections
    image_names: np.ndarray  # (N,) the image that each row names, or ""
    uses_true_north: np.ndarray  # (N,) whether the heading is from true north, not the image's top
    crs: Any = None  # the CRS of the corners, if they are map coordinates
    is_normalized: bool = False  # whether the corners are fractions of the image size

    def __getitem__(self, index: np.ndarray) -> Self:
        arrays = "detections", "image_names", "uses_true_north"
        return replace(self, **{name: getattr(self, name)[index] for name in arrays})

    def to_pixels(self, size: tuple[int, int], georeference: Georeference | None) -> Detections:
        """Convert to the pixels of an image. `georeference` is required if `crs` is set."""
        detections = self.detections[:]
        if self.is_normalized:
            detections.corners = detections.corners * size
        if self.crs is not None:
            assert georeference is not None
            detections.corners = georeference.to_pixels(detections.corners, self.crs)
        if self.uses_true_north.any():
            detections.columns["heading"] = _compute_image_headings(detections, georeference)
        return detections


def _compute_image_headings(boxes: Detections, georeference: Georeference | None) -> np.ndarray:
    """Convert (N,) headings from true north to headings from the top of the image."""
    if georeference is None:
        return np.full(len(boxes), np.nan)
    paths = boxes.corners.mean(1, keepdims=True) + [(0, 0), (1, 0), (1, 1)]
    jacobians = georeference.compute_ground_steps(paths).transpose(0, 2, 1)  # (N, 2, 2)
    east_north = to_directions(boxes.headings) * (1, -1)
    return to_headings(np.linalg.solve(jacobians, east_north[..., None])[..., 0])


def _compute_corners(polygon: np.ndarray) -> np.ndarray:
    """Return the (4, 2) corners of a (K, 2) quadrilateral, or else its minimum-area rectangle."""
    if len(polygon) < 4:
        raise InputError(f"has {len(polygon)} corners; expected at least 4")
    if len(polygon) == 4 or (len(polygon) == 5 and (polygon[0] == polygon[4]).all()):
        return polygon[:4]
    points = shapely.multipoints(polygon - polygon[0])  # Map coordinates would lose precision.
    return compute_enclosing_corners(np.array([points]))[0] + polygon[0]


def _build_detections(rows: Iterable[_Row], report: Report, crs: Any = None) -> ParsedDetections:
    """Validate and stack `rows`. Raise their errors together with those already in `report`."""
    table = []
    for source_location, polygon, fields in rows:
        with report.collect(source_location):
            for key in ("class", "score"):
                if fields.get(key) in (None, ""):
                    raise InputError(f"has no {key}")
            cells = [fields.get(key) for key in ("score", *_HEADING_COLUMNS)]
            numbers = [np.nan if cell in (None, "") else parse_number(cell) for cell in cells]
            names = str(fields["class"]).strip(), fields.get("image") or ""
            is_georeferenced = crs is not None or bool(fields.get("longitude"))
            table.append((_compute_corners(polygon), numbers, *names, is_georeferenced))
    report.raise_errors()
    corners, values, classes, images, true_north = zip(*table, strict=True) if table else [()] * 5
    class_names, labels = np.unique(np.array(classes, str), return_inverse=True)
    scores, *headings = np.reshape(values, (-1, 1 + len(_HEADING_COLUMNS))).T
    detections = Detections(np.reshape(corners, (-1, 4, 2)), scores, labels, class_names.tolist())
    detections.columns = dict(zip(_HEADING_COLUMNS, headings, strict=True))
    return ParsedDetections(detections, np.array(images, object), np.array(true_north, bool), crs)


def _read_csv(path: Path, report: Report) -> ParsedDetections:
    text, rows = read_text(path), []
    delimiter = max(",;\t", key=text.partition("\n")[0].count)
    table = csv.DictReader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    table.fieldnames = header = [name.strip().lower() for name in table.fieldnames or []]
    if missing := [name for name in ("class", "score", *CORNER_COLUMNS) if name not in header]:
        error_type = InputError if "score" in text and "x1" in text else NotDetectionsError
        raise error_type(f"{path}: the header has no column {missing[0]!r}")
    if "frame" in header:
        raise NotDetectionsError(f"{path}: holds the detections of a video")
    for row in table:
        with report.collect(source_location := f"{path}:{table.line_num}"):
            if None in row:
                raise InputError("has more cells than the header")
            if any(cell.strip() for cell in row.values() if cell):
                names = {key: unescape_formula(row.get(key) or "") for key in ("class", "image")}
                polygon = parse_points([row[name] for name in CORNER_COLUMNS])
                rows.append((source_location, polygon, row | names))
    return _build_detections(rows, report)


def _read_layer(path: Path, report: Report) -> ParsedDetections:
    # The file is named after its raster, so a stem such as "area" has no special meaning.
    layers = gis.read_layers(path, {path.stem}, None, report)
    layer = next((layer for layer in layers if "score" in layer.fields), None)
    if layer is None:
        if not layers or report.errors or any(len(layer.shapes) for layer in layers):
            raise NotDetectionsError(f"{path}: has no layer of detections with a field 'score'")
        layer = layers[0]  # GeoJSON without features has no fields.
    for warning in report.format_summary():
        logger.warning(warning)
    # An editor may drop the member that declares pixels, but no object is a degree long.
    is_geographic = str(layer.crs).endswith(("4326", "4979", "CRS84"))
    in_pixels = layer.declares_pixels or (is_geographic and any(shapely.length(layer.shapes) > 4))
    columns = {k: v for k, v in layer.fields.items() if k in ("score", "image", *_HEADING_COLUMNS)}
    fields = to_records(columns | ({"class": layer.classes} if layer.has_classes else {}))
    polygons = map(shapely.get_coordinates, layer.shapes)
    rows = zip(layer.source_locations, polygons, fields, strict=True)
    parsed = _build_detections(rows, report, None if in_pixels else layer.crs)
    corners = parsed.detections.corners
    if parsed.crs is None and len(corners) and np.median(corners[..., 1]) < 0:
        corners[..., 1] *= -1
    return parsed


def _read_json(path: Path, report: Report) -> ParsedDetections:
    """Read COCO, labelme or GeoJSON."""
    try:
        images = read_document(path, None, report)
    except UnknownFormat as error:
        raise NotDetectionsError(str(error)) from error
    except IsVectorLayer:
        return _read_layer(path, report)
    rows: list[_Row] = []
    for sample in (labels.to_sample(labels.image, None, report) for labels in images):
        records = to_records(sample.extras | {"class": sample.classes})
        fields = (record | {"image": sample.name} for record in records)
        rows += zip(sample.source_locations, sample.corners, fields, strict=True)
    parsed = _build_detections(rows, report)
    # The heading is recomputed from the first edge, because the user may have rotated the box.
    headings = to_headings(compute_heading_vectors(parsed.detections.corners))
    parsed.detections.columns["heading"][:] = np.where(
        np.isnan(parsed.detections.headings), np.nan, headings
    )
    return parsed


def _read_yolo(path: Path, report: Report) -> ParsedDetections:
    if not (names_path := path.with_name("data.yaml")).exists():
        raise NotDetectionsError(f"{path}: a YOLO file requires a data.yaml with the class names")
    field_counts = {len(line.split()) for _, line in read_lines(path)}
    if field_counts and 9 not in field_counts:
        raise NotDetectionsError(f"{path}: has no lines of `class x1 y1 ... x4 y4`")
    rows = (
        (row.source_location, row.shape.polygon, {"class": row.name, "score": 1, **row.extras})
        for row in yolo.read_yolo(
            path, yolo.read_class_names(names_path), (1, 1), False, report
        ).rows
    )
    return replace(_build_detections(rows, report), is_normalized=True)


def _read_geoparquet(path: Path, report: Report) -> ParsedDetections:
    names = "scene", "class", "score", "longitude", *_HEADING_COLUMNS, *CORNER_COLUMNS
    crs, shapes, columns = read_geoparquet(path, names)
    if not {"class", "score"} <= columns.keys():
        raise NotDetectionsError(f"{path}: has no columns 'class' and 'score'")
    columns["image"] = columns.pop("scene", np.full(len(shapes), ""))
    # The rows of a scene without a georeference have no map coordinates, but all have pixels.
    if len(shapes) and (crs is None or shapely.is_missing(shapes).any()):
        corners = np.column_stack([columns[name] for name in CORNER_COLUMNS]).astype(float)
        crs, polygons = None, list(corners.reshape(-1, 4, 2))
    else:
        polygons = list(map(shapely.get_coordinates, shapes))
    locations = (f"{path}, row {index + 1}" for index in range(len(shapes)))
    return _build_detections(
        zip(locations, polygons, to_records(columns), strict=True), report, crs
    )


READERS = {
    ".parquet": _read_geoparquet,
    ".txt": _read_yolo,
    ".json": _read_json,
    ".gpkg": _read_layer,
    ".geojson": _read_layer,
    ".csv": _read_csv,
}


def parse_detections(path: Path) -> ParsedDetections:
    """Read `path` with the reader for its suffix."""
    if path.suffix.lower() not in READERS:
        raise NotDetectionsError(f"{path}: expected one of the suffixes {', '.join(READERS)}")
    try:
        return READERS[path.suffix.lower()](path, Report())
    except InputError:
        raise
    except _PARSING_ERRORS as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(f"{path}: cannot be read as detections ({cause})") from error
