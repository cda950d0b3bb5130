"""The parsed labels of one image, before that image is located and validated."""

import functools
import re
from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import shapely

from fred.geometry import is_rotated
from fred.labels.report import Report
from fred.structures.sample import LabelType, Sample
from fred.utils.errors import InputError

from .parsing import parse_difficulty
from .shapes import Shape, to_quadrilaterals

NO_POLYGON = "point(s) or line(s), which have no area, skipped"
BENT_LINE = "line(s) of more than two points, skipped"
_KEYPOINT = "point(s) or line(s) in a group with a box, skipped as its keypoints"
NO_AREA = "object(s) with no area, skipped"
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\ud800-\udfff]")
_MIN_AREA = 1e-3  # square pixels
_DUPLICATE_IOU = 0.5  # Grouped shapes are one object if the IoU of their bounds exceeds this.


class Row(NamedTuple):
    """One labeled shape. Those with the same `group` and name are parts of one object."""

    source_location: str
    shape: Shape
    name: str
    difficulty: int
    extras: Mapping[str, Any]
    group: Hashable


def _merge_group(members: list[Row]) -> list[Row]:
    """Merge a group's polygons, and drop its HBBs that duplicate an oriented shape."""
    polygons = [row for row in members if len(row.shape.polygon) > 4]
    oriented = [row for row in members if row.shape.label_type == LabelType.ORIENTED]
    exact = [row for row in oriented if len(row.shape.polygon) <= 4]
    if polygons:
        polygon = np.concatenate([row.shape.polygon for row in polygons])
        exact.append(polygons[0]._replace(shape=Shape(polygon)))
    bounds = np.array([shapely.multipoints(row.shape.polygon).envelope for row in exact], object)

    def is_duplicate(row: Row) -> bool:
        box = shapely.multipoints(row.shape.polygon).envelope
        intersection = shapely.area(shapely.intersection(box, bounds))
        return any(intersection > _DUPLICATE_IOU * shapely.area(shapely.union(box, bounds)))

    boxes = [row for row in members if row.shape.label_type != LabelType.ORIENTED]
    return exact + [row for row in boxes if not is_duplicate(row)]


def _merge_groups(rows: list[Row], report: Report) -> list[Row]:
    """Merge the shapes that labelme or CVAT grouped as one object."""
    groups = defaultdict(list)
    box_groups = {row.group for row in rows if not row.shape.is_unsized} - {None}
    for index, row in enumerate(rows):
        if row.shape.is_unsized and row.group in box_groups:
            report.warn(_KEYPOINT, row.source_location)
        else:
            is_single = row.group is None or row.shape.is_unsized
            groups[index if is_single else (row.group, row.name)].append(row)
    merged = (_merge_group(members) if len(members) > 1 else members for members in groups.values())
    return [row for members in merged for row in members]


@functools.cache
def _sanitize_name(name: str) -> str:
    name = " ".join(name.replace("\0", "").split())
    if not name:
        raise InputError("the object has no class")
    if _UNPRINTABLE.search(name):
        raise InputError(f"the class {name!r} has a control character")
    return name


@dataclass
class Labels:
    """The shapes of one image in one file. Readers fill it, and `to_sample` converts it."""

    file: Path
    format: str
    image: str = ""  # the name or path that the file states for the image, if any
    size: tuple[int, int] | None = None  # the image's width and height, if the file states them
    gsd: float | None = None
    rows: list[Row] = field(default_factory=list)
    ignored: list[shapely.Geometry] = field(default_factory=list)  # neither object nor background

    def add(
        self,
        location: str,
        shape: Shape,
        name: str,
        difficult: object = 0,  # a flag in any form that `parse_difficulty` accepts
        extras: Mapping[str, Any] | None = None,
        group: Hashable = None,
    ) -> None:
        if len(shape.polygon) == 5 and (shape.polygon[0] == shape.polygon[4]).all():
            shape = shape._replace(polygon=shape.polygon[:4])
        name, difficulty = _sanitize_name(name), parse_difficulty(difficult)
        self.rows.append(Row(location, shape, name, difficulty, extras or {}, group))

    @property
    def is_single_image_file(self) -> bool:
        """Whether the format has one file for each image."""
        return self.format in ("XML", "labelme") or not self.image

    @property
    def has_rotated_boxes(self) -> bool:
        return any(is_rotated(row.shape.polygon) for row in self.rows if not row.shape.is_unsized)

    @property
    def is_unsized(self) -> bool:
        """Whether there are shapes, and all are points or lines."""
        return bool(self.rows) and all(row.shape.is_unsized for row in self.rows)

    def to_sample(self, name: str, image: Path | None, report: Report) -> Sample:
        rows = self.rows
        if any(row.group is not None for row in rows):
            rows = _merge_groups(rows, report)
        sample = Sample(
            name,
            image,
            corners=to_quadrilaterals([row.shape.polygon for row in rows]),
            classes=np.array([row.name for row in rows], object),
            difficulty=np.array([row.difficulty for row in rows], int),
            source_locations=np.array([row.source_location for row in rows], object),
            size=self.size or (0, 0),
            gsd=self.gsd,
            label_types=np.array([row.shape.label_type for row in rows], int),
        )
        for key in dict.fromkeys(key for row in rows for key in row.extras):
            values = np.fromiter((row.extras.get(key) for row in rows), object, len(rows))
            if any(value is not None for value in values):
                sample.extras[key] = values
        is_degenerate = shapely.area(shapely.polygons(sample.corners)) < _MIN_AREA
        for location in sample.source_locations[is_degenerate]:
            report.warn(NO_AREA, location)
        sample = sample.select(~is_degenerate)
        sample.exclude_regions(np.array(self.ignored, object))
        return sample
