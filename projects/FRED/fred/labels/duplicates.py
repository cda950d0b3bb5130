"""Deduplication of objects that several label files contain."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import shapely

from fred.labels.formats.labels import Labels, Row
from fred.labels.formats.shapes import to_quadrilaterals
from fred.structures.sample import LabelType, Sample, normalize_class_name
from fred.utils.errors import InputError

from .report import Report

_DUPLICATE_IOU = 0.7  # Above this, two layers' boxes of one class are the same object.
_IDENTICAL_IOU = 0.98  # Above this, boxes differ only by the rounding of their formats.
_ROUNDING_PIXELS = 1.0  # An export may round its corners to integer pixels.
_DUPLICATE_WARNING = "object(s) that another layer also contains, read once"
_BOXED_WARNING = "point(s) or line(s) on an object that also has a box, read as that box"


def _get_corners(rows: Sequence[Row]) -> np.ndarray:
    return to_quadrilaterals([row.shape.polygon for row in rows])


def _find_overlaps(
    first: Sequence[Row], second: Sequence[Row], match_bounds: bool = False
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Find the P pairs of objects whose bounds intersect.

    Args:
        match_bounds: report IoU 1 where a box of `second` is the bounding box of one in `first`
            that has its class.

    Returns:
        (P,) indices into `first`, indices into `second`, IoUs, and whether the classes are equal.
    """

    def compute_iou(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        intersection = shapely.area(shapely.intersection(a, b))
        return intersection / (shapely.area(a) + shapely.area(b) - intersection).clip(min=1e-9)

    corners = [_get_corners(rows) for rows in (first, second)]
    a, b = (shapely.convex_hull(shapely.polygons(points)) for points in corners)
    i, j = shapely.STRtree(b).query(a)
    ious = compute_iou(a[i], b[j])
    keys = [[normalize_class_name(row.name) for row in rows] for rows in (first, second)]
    same_class = np.array(keys[0], object)[i] == np.array(keys[1], object)[j]
    if match_bounds:
        pairs = np.flatnonzero(same_class)
        bounds_ious = compute_iou(shapely.envelope(a[i[pairs]]), b[j[pairs]])
        ious[pairs[bounds_ious > _IDENTICAL_IOU]] = 1
    return i, j, ious, same_class


def have_same_objects(first: Labels, second: Labels) -> bool:
    """Return whether two files are copies, such as a tool's native file and its export."""
    a, b = (shapely.polygons(_get_corners(labels.rows)) for labels in (first, second))
    i, j, ious, same_class = _find_overlaps(first.rows, second.rows)
    is_rounded = shapely.hausdorff_distance(a[i], b[j]) < _ROUNDING_PIXELS
    identical = same_class & (is_rounded | (ious > _IDENTICAL_IOU))
    # Objects without an area are skipped later, so they need no match.
    unmatched = np.concatenate([np.delete(a, i[identical]), np.delete(b, j[identical])])
    return not shapely.area(unmatched).any()


def _check_copies(layers: Sequence[Labels]) -> None:
    """Reject files such as `a.gpkg` and `a.geojson` if only one of them was edited.

    Their union would restore the objects that the user deleted.
    """
    by_stem: dict[Path, dict[Path, Labels]] = defaultdict(dict)
    for labels in layers:
        files = by_stem[labels.file.with_suffix("")]
        files.setdefault(labels.file, replace(labels, rows=[])).rows += labels.rows
    for files in by_stem.values():
        for first, second in itertools.combinations(files.values(), 2):
            overlap = (_find_overlaps(first.rows, second.rows)[2] > _DUPLICATE_IOU).any()
            is_copy = overlap or not (first.rows and second.rows)
            if is_copy and not have_same_objects(first, second):
                raise InputError(
                    f"{second.file}: is a copy of {first.file}, but their objects differ; keep one"
                )


def merge_layers(layers: Sequence[Labels], report: Report) -> Labels:
    """Merge the objects of several layers over one image, so that each appears once.

    Of an oriented and an axis-aligned copy, the oriented one is kept.
    """
    if len(layers) == 1:
        return layers[0]
    _check_copies(layers)
    layers = sorted(layers, key=lambda labels: not labels.has_rotated_boxes)
    rows: list[Row] = []
    for labels in layers:
        if not labels.rows:
            continue
        i, j, ious, same_class = _find_overlaps(rows, labels.rows, not labels.has_rotated_boxes)
        is_duplicate = np.isin(np.arange(len(labels.rows)), j[same_class & (ious > _DUPLICATE_IOU)])
        for pair in np.flatnonzero((ious > _IDENTICAL_IOU) & ~is_duplicate[j]):
            row, other = labels.rows[j[pair]], rows[i[pair]]
            report.errors.append(
                f"{row.source_location}: has the class {row.name!r}, but the same object has the "
                f"class {other.name!r} in {other.source_location}; keep one"
            )
        for row, duplicate in zip(labels.rows, is_duplicate, strict=True):
            if duplicate:
                report.warn(_DUPLICATE_WARNING, row.source_location)
            else:
                rows.append(row)
    return replace(layers[0], rows=rows)


def drop_boxed_points(sample: Sample, report: Report) -> Sample:
    """Drop the points and lines that are centered in a box of their class."""
    if not 0 < np.count_nonzero(sample.is_unsized) < len(sample.corners):
        return sample
    rows, boxes = np.flatnonzero(sample.is_unsized), sample.select(~sample.is_unsized)
    centers = boxes.corners.mean(1, keepdims=True)
    # The corners of an HBB may cover its neighbors, so only its central half counts.
    factors = np.where(boxes.label_types == LabelType.HBB, 0.5, 1)[:, None, None]
    polygons = shapely.polygons(centers + (boxes.corners - centers) * factors)
    i, j = shapely.STRtree(polygons).query(shapely.points(sample.corners[rows].mean(1)), "within")
    keys = np.array([normalize_class_name(name) for name in sample.classes], object)
    boxed_rows = rows[i[keys[rows[i]] == keys[~sample.is_unsized][j]]]
    for location in sample.source_locations[boxed_rows]:
        report.warn(_BOXED_WARNING, location)
    return sample.select(np.delete(np.arange(len(keys)), boxed_rows))
