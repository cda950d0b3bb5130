"""Matching of detections to labels, by the DOTA devkit's rules."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import NamedTuple, Self

import numpy as np
import shapely

from fred.geometry import (
    compute_bounds,
    compute_extent_overlap,
    compute_heading_vectors,
    compute_paired_iou,
    compute_side_vectors,
    find_overlapping_pairs,
)
from fred.labels.fingerprints import TRAINED_DIFFICULTY
from fred.structures.detections import Detections
from fred.structures.headings import to_headings
from fred.structures.sample import LabelType, Sample, normalize_class_name

from .devkit_iou import compute_devkit_iou

MATCH_IOU = 0.5  # the IoU threshold of the counts, the `front` metric and the review
IOU_THRESHOLDS = [round(MATCH_IOU + 0.05 * step, 2) for step in range(10)]
_TIE_TOLERANCE = 1e-7  # Within this distance of a threshold, rounding decides a match.


@dataclass
class BoxTable:
    """The boxes of all scenes in one table."""

    corners: np.ndarray  # (N, 4, 2)
    scenes: np.ndarray  # (N,) indices into the samples
    classes: np.ndarray  # (N,) indices into the class names
    headings: np.ndarray  # (N,) degrees clockwise from up; NaN without a heading

    def __len__(self) -> int:
        return len(self.scenes)

    def select(self, index: np.ndarray) -> Self:
        return replace(self, **{f.name: getattr(self, f.name)[index] for f in fields(self)})


@dataclass
class LabelTable(BoxTable):
    ignored: np.ndarray  # (N,) whether the label is excluded from the metrics
    is_hbb: np.ndarray  # (N,) whether the label is a horizontal (axis-aligned) box
    is_unsized: np.ndarray  # (N,) whether the label is a point or a line


@dataclass
class DetectionTable(BoxTable):
    scores: np.ndarray  # (N,)
    points: np.ndarray  # (N, K, 2) the model's point sets; the corners for boxes from a file


class Overlaps(NamedTuple):
    """The label that each detection overlaps most."""

    ious: np.ndarray  # (N,) 1 for a point that the detection contains
    matched_indices: np.ndarray  # (N,) indices into the labels; -1 for none

    def match_detections(
        self, labels: LabelTable, threshold: float = MATCH_IOU
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the (N,) true positive and false positive masks of score-sorted detections.

        The first detection that overlaps a label by more than `threshold` is a true positive, and
        later ones are false positives. A detection on an ignored label is neither.
        """
        matched = np.flatnonzero(self.ious > threshold)
        is_ignored = labels.ignored[self.matched_indices[matched]]
        candidates = matched[~is_ignored]
        first = np.unique(self.matched_indices[candidates], return_index=True)[1]
        is_tp = np.zeros(len(self.ious), bool)
        is_tp[candidates[first]] = True
        is_fp = ~is_tp
        is_fp[matched[is_ignored]] = False
        return is_tp, is_fp


def _fit_points_to_boxes(detections: DetectionTable) -> np.ndarray:
    """Return the (N, K, 2) point sets, scaled to fill their boxes, which voting may have moved.

    An HBB label is tight around its object. So are the points, whereas the corners of the oriented
    box protrude. Such a label is therefore compared with the points.
    """
    sides = compute_side_vectors(detections.corners)
    centers = detections.corners.mean(1, keepdims=True)
    coordinates = (detections.points - centers) @ np.linalg.pinv(sides)  # in side lengths
    spans = np.ptp(coordinates, 1, keepdims=True).clip(min=1e-9)
    return centers + ((coordinates - coordinates.min(1, keepdims=True)) / spans - 0.5) @ sides


def _match_points(
    detections: DetectionTable, labels: LabelTable, i: np.ndarray, j: np.ndarray, best: Overlaps
) -> None:
    """Match detections to the points that they contain, and update `best` in place.

    In order of score, each detection takes the unmatched point that is nearest to its center.

    Args:
        i, j: (P,) indices of the pairs of a detection and a point, or a line's midpoint.
    """
    corners, points = detections.corners[i], labels.corners[j].mean(1)
    is_inside = shapely.intersects_xy(shapely.polygons(corners), points)
    distances = np.linalg.norm(corners.mean(1) - points, axis=1)
    order = np.lexsort((distances, i))
    order = order[(is_inside & (best.ious[i] <= MATCH_IOU))[order]]
    matched_labels = set()
    for row, label in zip(i[order].tolist(), j[order].tolist(), strict=True):
        if best.ious[row] < 1 and label not in matched_labels:
            best.ious[row], best.matched_indices[row] = 1, label
            matched_labels.add(label)
    duplicates = order[best.ious[i[order]] < 1][::-1]  # The last write, the nearest point, wins.
    best.ious[i[duplicates]], best.matched_indices[i[duplicates]] = 1, j[duplicates]


def find_best_overlaps(
    detections: DetectionTable, labels: LabelTable, any_class: bool = False
) -> Overlaps:
    """Pair each detection with a label of its scene and, unless `any_class`, of its class."""
    count = max(detections.classes.max(initial=0), labels.classes.max(initial=0)) + 1
    groups = [t.scenes if any_class else t.scenes * count + t.classes for t in (detections, labels)]
    bounds = compute_bounds(detections.corners), compute_bounds(labels.corners)
    i, j = find_overlapping_pairs(bounds[0], groups[0], bounds[1], groups[1])
    point_pairs = i[labels.is_unsized[j]], j[labels.is_unsized[j]]
    i, j = i[~labels.is_unsized[j]], j[~labels.is_unsized[j]]
    ious, is_hbb = compute_paired_iou(detections.corners, labels.corners, i, j), labels.is_hbb[j]
    contours = _fit_points_to_boxes(detections.select(i[is_hbb]))
    ious[is_hbb] = compute_extent_overlap(contours, labels.corners[j[is_hbb]])[0]
    # The last write wins, so each detection gets its highest IoU, and in a tie the first label.
    order = np.lexsort((-j, ious))
    best_ious, matches = np.zeros(len(detections)), np.full(len(detections), -1)
    best_ious[i[order]], matches[i[order]] = ious[order], j[order]
    for n in np.flatnonzero((np.abs(best_ious[:, None] - IOU_THRESHOLDS) < _TIE_TOLERANCE).any(1)):
        if not labels.is_hbb[matches[n]]:
            best_ious[n] = compute_devkit_iou(labels.corners[matches[n]], detections.corners[n])
    _match_points(detections, labels, *point_pairs, best := Overlaps(best_ious, matches))
    return best


def _is_scored(sample: Sample, corners: np.ndarray, names: np.ndarray) -> np.ndarray:
    """Return (N,) whether boxes are of a class that is labeled, and are centered in the area.

    A box also counts if it contains a point label in the area, which may lie on its boundary.
    """
    unlabeled = set(map(normalize_class_name, sample.unlabeled_classes))
    is_scored = np.ones(len(corners), bool)
    if unlabeled:
        is_scored[:] = [normalize_class_name(name) not in unlabeled for name in names]
    if sample.area is None:
        return is_scored
    shapely.prepare(sample.area)
    is_inside = shapely.intersects_xy(sample.area, corners.mean(1))
    if len(points := shapely.points(sample.corners[sample.is_unsized].mean(1))):
        tree = shapely.STRtree(points[shapely.intersects(sample.area, points)])
        is_inside[tree.query(shapely.polygons(corners), "intersects")[0]] = True
    return is_scored & is_inside


def compute_ignore_mask(sample: Sample, score_difficult: bool) -> np.ndarray:
    """Return the (N,) mask of labels that are difficult, trained on, or not `_is_scored`."""
    flagged = sample.difficulty == TRAINED_DIFFICULTY if score_difficult else sample.difficulty != 0
    return flagged | ~_is_scored(sample, sample.corners, sample.classes)


def index_classes(names: Sequence[str]) -> tuple[list[str], dict[str, int]]:
    """Return the distinct classes, each by its first name, and the class index of every name."""
    canonical_names: dict[str, str] = {}
    for name in names:
        canonical_names.setdefault(normalize_class_name(name), name)
    indices = {key: index for index, key in enumerate(canonical_names)}
    return list(canonical_names.values()), {n: indices[normalize_class_name(n)] for n in names}


def tabulate_labels(
    samples: Sequence[Sample], class_ids: Mapping[str, int], score_difficult: bool
) -> LabelTable:
    corners = np.concatenate([sample.corners for sample in samples]).astype(float)
    label_types = np.concatenate([sample.label_types for sample in samples])
    has_no_front = np.isin(label_types, (LabelType.HBB, LabelType.POINT))
    return LabelTable(
        corners,
        np.repeat(np.arange(len(samples)), [len(sample.classes) for sample in samples]),
        np.array([class_ids[name] for sample in samples for name in sample.classes], int),
        np.where(has_no_front, np.nan, to_headings(compute_heading_vectors(corners))),
        np.concatenate([compute_ignore_mask(sample, score_difficult) for sample in samples]),
        label_types == LabelType.HBB,
        np.concatenate([sample.is_unsized for sample in samples]),
    )


def tabulate_detections(
    samples: Sequence[Sample], detections: Mapping[str, Detections], class_ids: Mapping[str, int]
) -> DetectionTable:
    """Return the detections of the labeled classes and area, sorted by score."""
    parts = []
    for sample in samples:
        boxes = detections.get(sample.name) or Detections.join([], [])
        boxes = boxes[_is_scored(sample, boxes.corners, boxes.names)]
        labels = np.array([class_ids[name] for name in boxes.class_names], int)[boxes.labels]
        parts.append(replace(boxes, labels=labels, columns={"heading": boxes.headings}))
    joined = Detections.join(parts, [])
    table = DetectionTable(
        joined.corners.astype(float),
        np.repeat(np.arange(len(samples)), [len(part) for part in parts]),
        joined.labels,
        joined.headings,
        joined.scores,
        joined.corners if joined.points is None else joined.points,
    )
    return table.select(np.argsort(-table.scores, kind="stable"))
