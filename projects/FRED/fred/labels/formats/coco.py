"""COCO JSON and its dialects: those of Detectron2, CVAT and SODA-A."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from fred.geometry import is_rotated
from fred.labels.report import Report
from fred.utils.errors import InputError

from .labels import Labels
from .parsing import (
    check_count,
    expect_structure,
    parse_difficulty,
    parse_number,
    parse_points,
    parse_size,
)
from .rle import compute_rle_hull, decode_coco_counts
from .shapes import UNROTATED, Shape, make_hbb, make_rotated_box, rotate_bounds, select_exact_shape

_MIN_ANGLE_COUNT = 5
_CORNERS_MODE = 0  # Detectron2's BoxMode.XYXY_ABS
_RESERVED_KEYS = {  # Any other key goes to `Sample.extras`.
    *("id", "image_id", "category_id", "segmentation", "poly", "bbox", "bbox_mode", "area"),
    *("iscrowd", "difficult", "ignore", "attributes", "rotation"),
}

Entry = dict[str, Any]


def _read_mask(rle: Entry, labels: Labels) -> Shape:
    """Read an RLE mask, which must match the image size. If that is unknown, the mask sets it."""
    height, width = (round(parse_number(side)) for side in rle["size"])
    if min(width, height) <= 0:
        raise InputError(f"its mask is {width} x {height} px, expected a positive size")
    labels.size = labels.size or (width, height)
    if labels.size != (width, height):
        image_size = "{} x {}".format(*labels.size)
        raise InputError(f"its mask is {width} x {height} px, but its image is {image_size} px")
    counts = rle["counts"]
    counts = decode_coco_counts(counts) if isinstance(counts, str) else counts
    return compute_rle_hull(counts, width, height, column_major=True)


def _parse_polygon(annotation: Entry, labels: Labels) -> Shape | None:
    shape = annotation.get("segmentation") or annotation.get("poly")
    if isinstance(shape, dict):
        return _read_mask(shape, labels)
    if not shape or not any(shape):
        return None
    parts = shape if isinstance(shape[0], list) else [shape]
    return Shape(np.concatenate([parse_points(part) for part in parts]))


def _parse_box(annotation: Entry) -> Shape | None:
    box = [parse_number(value) for value in annotation.get("bbox") or ()]
    if len(box) == 5:
        return make_rotated_box(box[0], box[1], box[2], box[3], -box[4])
    if len(box) != 4:
        return Shape(parse_points(box)) if len(box) == 8 else None
    left, top, right, bottom = box
    if annotation.get("bbox_mode") != _CORNERS_MODE:
        right, bottom = left + right, top + bottom
    rotation = (annotation.get("attributes") or {}).get("rotation")
    if rotation is None:
        return make_hbb(left, top, right, bottom)
    return rotate_bounds(left, top, right, bottom, parse_number(rotation))


def _parse_shape(annotation: Entry, labels: Labels) -> Shape:
    shapes = list(filter(None, (_parse_polygon(annotation, labels), _parse_box(annotation))))
    if not shapes:
        raise InputError("has neither a segmentation nor a bbox of four or five numbers")
    shape = select_exact_shape(shapes)
    # Many tools repeat an axis-aligned box as its polygon.
    if shape is shapes[0] and len(shapes) > 1 and not is_rotated(shape.polygon):
        return shape._replace(label_type=UNROTATED)
    return shape


def _check_degrees(annotations: list[Entry]) -> None:
    """Reject five-number boxes whose angles appear to be in radians."""
    angles = [
        abs(entry["bbox"][4])
        for entry in annotations
        if len(entry.get("bbox") or ()) == 5
        and isinstance(entry["bbox"][4], float)
        and not entry.get("segmentation")
        and "bbox_mode" not in entry
    ]
    if np.count_nonzero(angles) >= _MIN_ANGLE_COUNT and max(angles) <= math.tau:
        raise InputError(
            f"no angle is over {max(angles):.2f}, so they look like radians. Boxes are "
            '(cx, cy, w, h, degrees counterclockwise); if these are, set "bbox_mode": 4'
        )


def _index_by_id(entries: list[Entry], key: str) -> dict[str, str]:
    table: dict[str, str] = {}
    for entry in entries:
        text = "" if entry[key] is None else str(entry[key])
        if table.setdefault(str(entry["id"]), text) != text:
            raise InputError(f"the id {entry['id']} has more than one {key}")
    return table


def _is_crowd(annotation: Entry) -> bool:
    return str(annotation.get("iscrowd")).lower() in ("1", "true")


def _add_annotation(
    labels: Labels, location: str, annotation: Entry, name: str, use_crowds: bool
) -> None:
    shape, attributes = _parse_shape(annotation, labels), annotation.get("attributes") or {}
    # CVAT, which gives every shape the attribute "occluded", marks each of its masks as a crowd.
    is_region = use_crowds and _is_crowd(annotation) and "occluded" not in attributes
    if "poly" in annotation and name == "ignore" and len(shape.polygon) > 2:  # SODA-A's regions
        labels.ignored.append(shapely.Polygon(shape.polygon))
    elif is_region:
        labels.ignored.append(shapely.multipoints(shape.polygon).convex_hull)
    else:
        keys = attributes | annotation
        extras = {key: value for key, value in keys.items() if key not in _RESERVED_KEYS}
        difficulty = parse_difficulty(keys.get("difficult")) or parse_difficulty(keys.get("ignore"))
        labels.add(location, shape, name, difficulty, extras)


def read_coco(path: Path, document: Entry, report: Report) -> list[Labels]:
    with expect_structure("a COCO file of images, annotations and categories"):
        # HIT-UAV has the keys "annotation" and "filename", and SODA-A has one image in each file.
        annotations = document["annotation" if "annotation" in document else "annotations"]
        images = document["images"]
        images = [images] if isinstance(images, dict) else images
        key = "file_name" if any("file_name" in entry for entry in images) else "filename"
        names, files = _index_by_id(document["categories"], "name"), _index_by_id(images, key)
        labels = {}
        for entry in images:
            name = files[str(entry["id"])]
            size = parse_size(entry.get("width"), entry.get("height"))
            labels[name] = Labels(path, "COCO", name, size)
        _check_degrees(annotations)
        # If every annotation is an RLE crowd, the tool used `iscrowd` to mark masks.
        use_crowds = not all(
            _is_crowd(entry) and isinstance(entry.get("segmentation"), dict)
            for entry in annotations
        )
    check_count(len(annotations))

    for number, annotation in enumerate(annotations, 1):
        location = f"{path}, annotation {annotation.get('id', number)}"
        with report.collect(location), expect_structure("a COCO annotation"):
            image, category = str(annotation.get("image_id")), str(annotation.get("category_id"))
            if image not in files:
                raise InputError(f"no image has the id {image}")
            if category not in names:
                known = ", ".join(f"{key}: {name}" for key, name in names.items())
                raise InputError(f"unknown category {category}; the categories are {known}")
            _add_annotation(labels[files[image]], location, annotation, names[category], use_crowds)
    return list(labels.values())
