"""The JSON of labelme and X-AnyLabeling. Each image has one file, with a list of `shapes`."""

import base64
import io
import math
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from fred.geometry import is_rotated
from fred.labels.report import Report
from fred.utils.errors import InputError

from .labels import BENT_LINE, Labels
from .parsing import check_count, expect_structure, parse_points, parse_size
from .rle import compute_rle_hull
from .shapes import UNROTATED, Shape, make_hbb, make_open_shapes

_RESERVED_KEYS = {
    *("label", "points", "shape_type", "direction", "mask", "difficult", "flags", "attributes"),
    "kie_linking",
}


def _parse_shapes(entry: dict[str, Any]) -> list[Shape]:
    shape_type = entry.get("shape_type") or "polygon"
    points = parse_points([value for x, y in entry["points"] for value in (x, y)])
    if shape_type in ("point", "points", "line", "linestrip") and len(points):
        return make_open_shapes(points, is_line=shape_type.startswith("line"))
    return [_parse_closed_shape(entry, shape_type, points)]


def _parse_closed_shape(entry: dict[str, Any], shape_type: str, points: np.ndarray) -> Shape:
    is_quadrilateral = shape_type in ("rotation", "quadrilateral") and len(points) == 4
    if shape_type == "polygon" or is_quadrilateral:
        return Shape(points, UNROTATED) if entry.get("direction") == 0 else Shape(points)
    if shape_type == "oriented_rectangle" and len(points) == 4:
        return Shape(points) if is_rotated(points) else Shape(points, UNROTATED)
    if shape_type == "rectangle" and len(points) in (2, 4):
        return make_hbb(*points.min(0), *points.max(0))
    if shape_type == "circle" and len(points) == 2:  # its center, and a point on it
        radius = math.dist(*points)
        return make_hbb(*(points[0] - radius), *(points[0] + radius))
    if shape_type == "mask":
        try:
            mask = np.asarray(Image.open(io.BytesIO(base64.b64decode(entry["mask"]))).convert("L"))
        except (OSError, Image.DecompressionBombError) as error:
            raise InputError("its mask is not a base64-encoded image") from error
        edges = np.flatnonzero(np.diff(mask.ravel() > 0, prepend=False))
        runs = np.diff(edges, prepend=0, append=mask.size).tolist()
        hull = compute_rle_hull(runs, mask.shape[1], mask.shape[0], column_major=False)
        return Shape(hull.polygon + points.min(0))
    raise InputError(f"a {shape_type!r} of {len(points)} point(s) is not a supported shape")


def read_labelme(path: Path, document: dict[str, Any], report: Report) -> list[Labels]:
    size = parse_size(document.get("imageWidth"), document.get("imageHeight"))
    labels = Labels(path, "labelme", str(document.get("imagePath") or ""), size)
    with expect_structure("a labelme file"):
        shapes = [] + document["shapes"]  # This fails for anything but a list.
    check_count(len(shapes))
    for number, entry in enumerate(shapes, 1):
        location = f"{path}, shape {number}"
        with report.collect(location), expect_structure("a labelme shape"):
            if not (parts := _parse_shapes(entry)):
                report.warn(BENT_LINE, location)
            keys = (entry.get("flags") or {}) | (entry.get("attributes") or {}) | entry
            extras = {k: v for k, v in keys.items() if k not in _RESERVED_KEYS and v != ""}
            name = "" if entry["label"] is None else str(entry["label"])
            group = None if entry.get("group_id") is None else str(entry["group_id"])
            for shape in parts:
                labels.add(location, shape, name, keys.get("difficult"), extras, group)
    return [labels]
