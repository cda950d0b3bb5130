"""Converts between samples and Detectron2's dataset dicts, called records here."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import shapely
from detectron2.structures import BoxMode

from fred.geometry import boxes_to_corners, corners_to_boxes, fit_rectangles, is_rotated
from fred.labels.formats.shapes import make_hbb, to_quadrilaterals
from fred.structures.sample import LabelType, Sample

_BUILTIN_KEYS = {"bbox", "bbox_mode", "category_id", "corners", "difficulty", "label_kind"}


def to_record(sample: Sample, class_names: Sequence[str]) -> dict[str, Any]:
    """Convert a sample. Each annotation also keeps its corners, difficulty, type and extras."""
    ids = {name: index for index, name in enumerate(class_names)}
    columns = {key: values.tolist() for key, values in sample.extras.items()} | dict(
        bbox=corners_to_boxes(fit_rectangles(sample.corners)).tolist(),
        bbox_mode=[BoxMode.XYWHA_ABS] * len(sample.classes),
        category_id=[ids[name] for name in sample.classes],
        corners=sample.corners.tolist(),
        difficulty=sample.difficulty.tolist(),
        label_kind=sample.label_types.tolist(),
    )
    rows = zip(*columns.values(), strict=True)
    return dict(
        file_name=str(sample.image),
        image_id=sample.name,
        width=sample.size[0],
        height=sample.size[1],
        annotations=[dict(zip(columns, row, strict=True)) for row in rows],
        class_names=class_names,  # The model numbers its predictions by these.
        gsd=sample.gsd,
        labelled_area=sample.area,
        unlabeled_classes=sample.unlabeled_classes,
    )


def _parse_annotation(annotation: dict[str, Any]) -> tuple[np.ndarray, int]:
    """Return an annotation's (4, 2) corners and its `LabelType`."""
    label_type = annotation.get("label_kind", LabelType.ORIENTED)
    if "corners" in annotation:
        return np.reshape(annotation["corners"], (4, 2)), label_type
    box, mode = [float(value) for value in annotation["bbox"]], annotation["bbox_mode"]
    if mode == BoxMode.XYWHA_ABS:
        # The front is the side that the width points to.
        return np.roll(boxes_to_corners(np.array(box)), -1, 0), label_type
    polygons = annotation.get("segmentation")
    if isinstance(polygons, list) and polygons:
        points = np.concatenate(polygons).reshape(-1, 2)
        if is_rotated(points):
            return to_quadrilaterals([points])[0], label_type
    return make_hbb(*BoxMode.convert(box, mode, BoxMode.XYXY_ABS))


def _to_sample(record: dict[str, Any], class_names: Sequence[str], keys: Sequence[str]) -> Sample:
    objects = record.get("annotations", [])
    parsed = [_parse_annotation(entry) for entry in objects]
    sample = Sample(
        name=str(record["image_id"]),
        image=Path(record["file_name"]),
        corners=np.array([corners for corners, _ in parsed], float).reshape(-1, 4, 2),
        classes=np.array([class_names[entry["category_id"]] for entry in objects], object),
        difficulty=np.array([entry.get("difficulty", 0) for entry in objects], int),
        source_locations=np.full(len(objects), record["file_name"], object),
        size=(record["width"], record["height"]),
        gsd=record.get("gsd"),
        area=record.get("labelled_area"),
        unlabeled_classes=tuple(record.get("unlabeled_classes", ())),
        label_types=np.array([label_type for _, label_type in parsed], int),
        extras={
            key: np.fromiter((entry.get(key) for entry in objects), object, len(objects))
            for key in keys
        },
    )
    is_crowd = np.array([entry.get("iscrowd", 0) for entry in objects], bool)
    result = sample.select(~is_crowd)
    result.exclude_regions(shapely.polygons(sample.corners[is_crowd]))
    return result


def from_records(records: Sequence[dict[str, Any]], class_names: Sequence[str]) -> list[Sample]:
    """Convert any dataset's records to samples. Crowds are excluded from the labeled area.

    The annotations' other keys go to `Sample.extras`, with None where an annotation lacks one.
    """
    keys = {key for record in records for entry in record.get("annotations", []) for key in entry}
    return [_to_sample(record, class_names, sorted(keys - _BUILTIN_KEYS)) for record in records]
