"""Serialization of samples as label files. The corner order, and so the heading, is preserved."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import shapely
import yaml

from fred.structures.sample import LabelType, Sample

_LABELME_VERSION = "2.4.0"  # X-AnyLabeling's version. It adds rotated boxes to labelme's format.
_LABELME_KEYS = ("score", "group_id", "description")  # Other extras go into `attributes`.
_RECTANGLE_TOLERANCE = 0.05  # pixels


def _iterate_extras(sample: Sample) -> Iterator[dict[str, Any]]:
    """Yield each object's extras, without None and non-finite values."""
    columns = {key: values.tolist() for key, values in sample.extras.items()}
    for index in range(len(sample.corners)):
        values = ((key, column[index]) for key, column in columns.items())
        yield {
            key: value
            for key, value in values
            if value is not None and not (isinstance(value, float) and not math.isfinite(value))
        }


def _format_json(document: dict[str, Any]) -> str:
    return json.dumps(document, ensure_ascii=False, default=str) + "\n"


def format_dota(sample: Sample) -> str:
    """Format a sample as DOTA's `labelTxt`. Spaces in class names become hyphens."""
    lines = [f"gsd:{sample.gsd:.6g}"] if sample.gsd else []
    columns = sample.corners.reshape(-1, 8).tolist(), sample.classes, sample.difficulty.tolist()
    for corners, name, difficulty in zip(*columns, strict=True):
        lines.append(("{:.2f} " * 8).format(*corners) + f"{'-'.join(name.split())} {difficulty}")
    return "".join(f"{line}\n" for line in lines)


def format_yolo(sample: Sample, class_names: Sequence[str]) -> str:
    """Format a sample as YOLO rows: nine columns for an oriented label, five for an HBB."""
    class_ids = {name: class_id for class_id, name in enumerate(class_names)}
    lines = []
    fractions = sample.corners / sample.size
    boxes = np.hstack([fractions.mean(1), np.ptp(fractions, axis=1)]).tolist()
    polygons, is_hbb = fractions.reshape(-1, 8).tolist(), sample.label_types == LabelType.HBB
    for index, name in enumerate(sample.classes):
        values = boxes[index] if is_hbb[index] else polygons[index]
        lines.append(str(class_ids[name]) + (" {:.8f}" * len(values)).format(*values))
    return "".join(f"{line}\n" for line in lines)


def format_yaml(class_names: Sequence[str], splits: Mapping[str, str] | None = None) -> str:
    """Format YOLO's `data.yaml`. `splits` maps each split to its image directory."""
    settings = {**(splits or {}), "names": dict(enumerate(map(str, class_names)))}
    return yaml.safe_dump(settings, allow_unicode=True, sort_keys=False)


def format_coco(
    samples: Sequence[Sample], class_names: Sequence[str], file_names: Sequence[str]
) -> str:
    """Format samples as COCO JSON. An oriented label is a polygon; `bbox` is always its HBB."""
    class_ids = {name: class_id for class_id, name in enumerate(class_names, 1)}
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    for image_id, (sample, file_name) in enumerate(zip(samples, file_names, strict=True), 1):
        width, height = map(int, sample.size)
        images.append(dict(id=image_id, file_name=file_name, width=width, height=height))
        corners = sample.corners.astype(float).round(3)
        polygons, is_hbb = corners.reshape(-1, 8).tolist(), sample.label_types == LabelType.HBB
        bounds = np.hstack([corners.min(1), np.ptp(corners, axis=1)]).round(3).tolist()
        areas = shapely.area(shapely.polygons(corners)).round(3).tolist()
        for index, extras in enumerate(_iterate_extras(sample)):
            annotation = dict(
                id=len(annotations) + 1,
                image_id=image_id,
                category_id=class_ids[sample.classes[index]],
                segmentation=[] if is_hbb[index] else [polygons[index]],
                bbox=bounds[index],
                area=areas[index],
                iscrowd=0,
            )
            if sample.difficulty[index]:
                annotation["difficult"] = int(sample.difficulty[index])
            annotations.append(extras | annotation)
    categories = [dict(id=class_id, name=name) for name, class_id in class_ids.items()]
    return _format_json(dict(images=images, categories=categories, annotations=annotations))


def format_area(area: shapely.Geometry, is_drawn: bool) -> str:
    """Format a labeled area as GeoJSON in pixels, with y negated to match QGIS's display.

    Args:
        is_drawn: False if the area is only the image minus its ignored regions.
    """
    parts = shapely.get_parts(shapely.transform(area, lambda xy: xy * (1, -1)))
    features = [
        dict(type="Feature", properties={}, geometry=part.__geo_interface__)
        for part in parts[shapely.area(parts) > 0]
    ]
    header = dict(type="FeatureCollection", coordinates_in="pixels, y negated", drawn=is_drawn)
    return _format_json(dict(header, features=features))


def _iterate_labelme_shapes(sample: Sample) -> Iterator[dict[str, Any]]:
    """Yield the points and the shape type of each object."""
    corners = sample.corners.astype(float)
    radii = np.linalg.norm(corners - corners.mean(1, keepdims=True), axis=-1)
    is_rectangle = np.ptp(radii, axis=1) <= _RECTANGLE_TOLERANCE
    first_edges = (corners[:, 1] - corners[:, 0]).tolist()
    is_hbb = sample.label_types == LabelType.HBB
    for index, points in enumerate(corners.round(3).tolist()):
        if sample.label_types[index] == LabelType.POINT:
            yield dict(points=[corners[index].mean(0).round(3).tolist()], shape_type="point")
        elif sample.label_types[index] == LabelType.LINE:
            ends = corners[index].reshape(2, 2, 2).mean(1)[::-1]
            yield dict(points=ends.round(3).tolist(), shape_type="line")
        elif is_hbb[index]:
            yield dict(points=points, shape_type="rectangle")
        elif is_rectangle[index]:
            x, y = first_edges[index]
            yield dict(points=points, shape_type="rotation", direction=math.atan2(y, x) % math.tau)
        else:
            yield dict(points=points, shape_type="polygon")


def format_labelme(sample: Sample, image_path: str) -> str:
    """Format a sample as X-AnyLabeling's JSON. `image_path` is relative to that file."""
    objects = zip(_iterate_labelme_shapes(sample), _iterate_extras(sample), strict=True)
    shapes = [
        {
            "label": sample.classes[index],
            **shape,
            **{key: extras.pop(key, None) for key in _LABELME_KEYS},
            "difficult": bool(sample.difficulty[index]),
            "flags": {},
            "attributes": extras,
        }
        for index, (shape, extras) in enumerate(objects)
    ]
    width, height = map(int, sample.size)
    image = dict(imagePath=image_path, imageData=None, imageHeight=height, imageWidth=width)
    return _format_json(dict(version=_LABELME_VERSION, flags={}, shapes=shapes, **image))


def format_unlabeled_list(sample: Sample) -> tuple[str, str]:
    """Return the path of a sample's `unlabeled_classes` within its split, and the file's text."""
    text = "".join(f"{name}\n" for name in sample.unlabeled_classes)
    return f"images/{sample.name}.unlabeled-classes.txt", text
