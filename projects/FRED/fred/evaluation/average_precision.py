"""Average precision as the DOTA devkit computes it, and counts at the score thresholds."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fred.structures.detections import Detections
from fred.structures.sample import Sample
from fred.utils.errors import InputError

from .matching import (
    IOU_THRESHOLDS,
    DetectionTable,
    LabelTable,
    Overlaps,
    compute_ignore_mask,
    find_best_overlaps,
    index_classes,
    tabulate_detections,
    tabulate_labels,
)
from .scores import Curve, Scores
from .uncertainty import compute_confidence_interval, group_by_region

METRICS = ("voc07", "area")
MIN_EVALUATION_SCORE = 0.05  # AP uses the detections that score at least this value.
_MAX_HEADING_ERROR = 45  # degrees
_BOOTSTRAP_COUNT = 100


def compute_average_precision(recall: np.ndarray, precision: np.ndarray, metric: str) -> float:
    """Return AP in percent, by VOC 2007's 11 points or the area under the precision envelope."""
    envelope = np.append(np.maximum.accumulate(precision[::-1])[::-1], 0)
    # In floating point, the levels 0.3, 0.6 and 0.7 are slightly too high. So are the devkit's.
    if metric == "voc07":
        return 100 * float(envelope[np.searchsorted(recall, np.arange(0, 1.1, 0.1))].mean())
    return 100 * float(np.diff(recall, prepend=0) @ envelope[:-1])


def compute_recall_precision(
    is_tp: np.ndarray, weights: np.ndarray, label_count: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return recall and precision after each of (N,) weighted true or false positives."""
    tp_weights = np.cumsum(np.where(is_tp, weights, 0))
    return tp_weights / label_count, tp_weights / np.cumsum(weights)


def _compute_count_metrics(
    labels: LabelTable, counted: DetectionTable, classes: Sequence[int]
) -> dict[int, dict[str, Any]]:
    """Return each class's count, precision, recall, F1 and percentage of correct headings."""
    overlaps = find_best_overlaps(counted, labels)
    is_tp, is_fp = overlaps.match_detections(labels)
    angles = abs((counted.headings - labels.headings[overlaps.matched_indices] + 180) % 360 - 180)
    metrics = {}
    for index in classes:
        mask = counted.classes == index
        label_count = int(np.sum(~labels.ignored & (labels.classes == index)))
        tp_count, count = int(np.sum(is_tp & mask)), int(np.sum((is_tp | is_fp) & mask))
        metrics[index] = dict(
            count=count,
            count_error=100 * (count - label_count) / label_count,
            precision=100 * tp_count / max(count, 1),
            recall=100 * tp_count / label_count,
            F1=200 * tp_count / (count + label_count),
        )
        if len(heading_errors := angles[is_tp & mask & ~np.isnan(angles)]):
            metrics[index]["front"] = 100 * float(np.mean(heading_errors <= _MAX_HEADING_ERROR))
    return metrics


def _resample_ap50(
    samples: Sequence[Sample],
    labels: LabelTable,
    boxes: DetectionTable,
    overlaps: Overlaps,
    classes: Sequence[int],
    metric: str,
) -> np.ndarray:
    """Return (R, C) AP50 values from a Bayesian bootstrap, which weights regions randomly."""
    label_groups, groups = group_by_region(samples, labels, boxes, overlaps)
    is_tp, is_fp = overlaps.match_detections(labels)
    count = max(label_groups.max(), groups.max(initial=0)) + 1
    # Integer weights sum exactly, so a full recall stays exactly 1.
    weights = np.ceil(np.random.default_rng(0).exponential(1000, (_BOOTSTRAP_COUNT, count)))
    values = np.zeros((_BOOTSTRAP_COUNT, len(classes)))
    for column, index in enumerate(classes):
        mask = (is_tp | is_fp) & (boxes.classes == index)
        class_is_tp, box_regions = is_tp[mask], groups[mask]
        label_regions = label_groups[~labels.ignored & (labels.classes == index)]
        for row, weight in enumerate(weights):
            total = weight[label_regions].sum()
            curve = compute_recall_precision(class_is_tp, weight[box_regions], total)
            values[row, column] = compute_average_precision(*curve, metric)
    return values


def _build_notes(labels: LabelTable, per_class: Mapping[str, Mapping[str, Any]]) -> list[str]:
    notes = []
    is_hbb = labels.is_hbb[~labels.ignored]
    if is_hbb.any():
        notes.append(
            f"{np.count_nonzero(is_hbb):,} of {len(is_hbb):,} labels are axis-aligned. They are "
            "compared with the detections' axis-aligned bounds, so they do not test the angles."
        )
    if point_count := np.count_nonzero(labels.is_unsized[~labels.ignored]):
        notes.append(
            f"{point_count:,} of {len(is_hbb):,} labels are points or lines. A box matches the "
            "point, or the line's midpoint, that it contains, so its size and angle are untested."
        )
    if any("front" in row for row in per_class.values()):
        notes.append(
            f"The front column is the percentage of correct boxes whose heading is within "
            f"{_MAX_HEADING_ERROR} degrees of their label's first edge."
        )
    return notes


def can_score(samples: Sequence[Sample], score_difficult: bool = False) -> bool:
    """Return whether `samples` have any label that is not ignored."""
    return not all(compute_ignore_mask(sample, score_difficult).all() for sample in samples)


def score_detections(
    samples: Sequence[Sample],
    detections: Mapping[str, Detections],
    class_names: Sequence[str],
    metric: str = "voc07",
    score_difficult: bool = False,
    counted: Mapping[str, Detections] | None = None,
) -> Scores:
    """Score each scene's detections, by its name, against its labels. Classes match by name.

    Args:
        score_difficult: treat nothing as difficult, as DOTA-v1.5's scripts do.
        counted: the detections that pass the score thresholds. By default, all are counted.
    """
    if metric not in METRICS:
        raise InputError(f"metric must be {' or '.join(METRICS)}, got {metric!r}")
    if not can_score(samples, score_difficult):
        raise InputError("there is no labeled object to score against")
    detected = dict.fromkeys(name for boxes in detections.values() for name in boxes.class_names)
    names, class_ids = index_classes([*class_names, *detected])
    labels = tabulate_labels(samples, class_ids, score_difficult)
    boxes = tabulate_detections(samples, detections, class_ids)
    passed = boxes if counted is None else tabulate_detections(samples, counted, class_ids)
    totals = np.bincount(labels.classes[~labels.ignored])
    classes = np.flatnonzero(totals).tolist()

    overlaps = find_best_overlaps(boxes, labels)
    matches = [overlaps.match_detections(labels, threshold) for threshold in IOU_THRESHOLDS]
    resampled = _resample_ap50(samples, labels, boxes, overlaps, classes, metric)
    counts = _compute_count_metrics(labels, passed, classes)
    per_class: dict[str, dict[str, Any]] = {}
    curves: dict[str, Curve] = {}
    point_classes = set(labels.classes[labels.is_unsized & ~labels.ignored].tolist())
    for column, index in enumerate(classes):
        rows, label_count, values = np.flatnonzero(boxes.classes == index), int(totals[index]), []
        for is_tp, is_fp in matches:
            scored = rows[is_tp[rows] | is_fp[rows]]
            curve = compute_recall_precision(is_tp[scored], np.ones(len(scored)), label_count)
            curves.setdefault(names[index], Curve(*curve, boxes.scores[scored]))
            values.append(compute_average_precision(*curve, metric))
        per_class[names[index]] = dict(
            AP50=values[0],
            **({} if index in point_classes else dict(AP75=values[5], AP=float(np.mean(values)))),
            objects=label_count,
            AP50_interval=compute_confidence_interval(values[0], label_count, resampled[:, column]),
            **counts[index],
        )
    mean = float(np.mean([row["AP50"] for row in per_class.values()]))
    # Every class has the same weight in the mean, so the rare classes decide its uncertainty.
    effective_count = len(classes) ** 2 / float(np.sum(1 / totals[classes]))
    bounds = compute_confidence_interval(mean, effective_count, resampled.mean(1))
    notes = _build_notes(labels, per_class)
    return Scores(metric, names, per_class, bounds, curves, labels, passed, notes)
