"""Tuning of per-class score thresholds, so that false positives and false negatives balance.

Each threshold is a posterior mean over a grid of candidates. The likelihood comes from the count
error, and the Gaussian prior keeps a threshold with little evidence near the default.
"""

from collections.abc import Mapping, Sequence

import numpy as np

from fred.structures.detections import DEFAULT_SCORE, Detections
from fred.structures.sample import Sample

from .average_precision import MIN_EVALUATION_SCORE
from .matching import find_best_overlaps, index_classes, tabulate_detections, tabulate_labels
from .uncertainty import group_by_region

_CANDIDATES = np.arange(MIN_EVALUATION_SCORE, 0.95, 0.005)
_COMMON_STD = 0.15  # the prior standard deviation of the common threshold around the default
_CLASS_STD = 0.07  # the same for a class's threshold around the common one


def _compute_count_cost(
    scores: np.ndarray, is_tp: np.ndarray, groups: np.ndarray, label_groups: np.ndarray
) -> np.ndarray:
    """Return the (T,) negative log likelihood of each candidate, from its count error.

    Args:
        scores, is_tp, groups: (N,) for each true or false positive: its score, whether it is a
            true positive, and its region from `group_by_region`.
        label_groups: (M,) the region of each label.
    """
    regions = np.unique(np.concatenate([groups, label_groups]), return_inverse=True)[1]
    passed = _CANDIDATES.searchsorted(scores, "right")  # the number of candidates per box
    table = np.zeros((regions.max() + 1, len(_CANDIDATES) + 1))
    np.add.at(table, (regions[: len(groups)], passed), 1)
    counts = table[:, :0:-1].cumsum(1)[:, ::-1]  # (G, T)
    errors = counts - np.bincount(regions[len(groups) :], minlength=len(table))[:, None]
    tp_counts = np.count_nonzero(passed[is_tp][:, None] > np.arange(len(_CANDIDATES)), axis=0)
    error_counts = counts.sum(0) + len(label_groups) - 2 * tp_counts
    # The variance is that of independent errors, or higher if they cluster in regions.
    variance = np.maximum(error_counts, len(errors) * errors.var(0)) + 1
    return errors.sum(0) ** 2 / variance / 2


def _compute_posterior_mean(count_cost: np.ndarray, prior: float, std: float) -> float:
    """Return the posterior mean threshold, under a Gaussian prior of mean `prior` and `std`."""
    cost = count_cost + ((_CANDIDATES - prior) / std) ** 2 / 2
    return round(float(np.average(_CANDIDATES, weights=np.exp(cost.min() - cost))), 3)


def choose_thresholds(
    samples: Sequence[Sample],
    detections: Mapping[str, Detections],
    class_names: Sequence[str],
    score_difficult: bool = False,
) -> dict[str, float]:
    """Return the score threshold of each class that minimizes its count error.

    All classes together give a common threshold. Each class then moves away from it as far as its
    objects justify. A class with few objects stays near it, and a class with none keeps it.

    Args:
        detections: one box for each object, down to `MIN_EVALUATION_SCORE`.
    """
    label_names = [name for sample in samples for name in dict.fromkeys(sample.classes)]
    class_ids = index_classes([*class_names, *label_names])[1]
    labels = tabulate_labels(samples, class_ids, score_difficult)
    boxes = tabulate_detections(samples, detections, class_ids)
    overlaps = find_best_overlaps(boxes, labels)
    is_tp, is_fp = overlaps.match_detections(labels)
    label_groups, groups = group_by_region(samples, labels, boxes, overlaps)

    def compute_cost(classes: Sequence[int]) -> np.ndarray:
        label_mask = ~labels.ignored & np.isin(labels.classes, classes)
        mask = (is_tp | is_fp) & np.isin(boxes.classes, classes)
        if not label_mask.any():
            return np.zeros(len(_CANDIDATES))
        regions = label_groups[label_mask]
        return _compute_count_cost(boxes.scores[mask], is_tp[mask], groups[mask], regions)

    present = set(labels.classes[~labels.ignored].tolist())
    known = [class_ids[name] for name in class_names if class_ids[name] in present]
    common = _compute_posterior_mean(compute_cost(known), DEFAULT_SCORE, _COMMON_STD)
    tuned = {i: _compute_posterior_mean(compute_cost([i]), common, _CLASS_STD) for i in known}
    return {name: tuned.get(class_ids[name], common) for name in class_names}
