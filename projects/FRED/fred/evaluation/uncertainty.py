"""Confidence intervals of scores, and the independent regions that they are based on."""

import math
from collections.abc import Sequence

import numpy as np

from fred.labels.holdout import get_scene_name
from fred.structures.sample import Sample

from .matching import DetectionTable, LabelTable, Overlaps

_MIN_SCENE_COUNT = 10
_CELL_LENGTHS = 5  # a cell's side, in median object sizes
_Z_SCORE = 1.96  # for 95%


def group_by_region(
    samples: Sequence[Sample], labels: LabelTable, boxes: DetectionTable, overlaps: Overlaps
) -> tuple[np.ndarray, np.ndarray]:
    """Partition the images into regions; return the (M,) label and (N,) detection regions.

    Neighboring objects tend to be detected or missed together, so the regions, not the objects, are
    treated as independent. A region is a full scene if there are enough scenes, and otherwise a
    square cell within one.
    """
    names, scenes = np.unique([get_scene_name(sample) for sample in samples], return_inverse=True)
    keys = scenes[np.concatenate([labels.scenes, boxes.scenes])][:, None]
    if len(names) < _MIN_SCENE_COUNT:
        sized = labels.corners[~labels.is_unsized]
        corners = next(part for part in (sized, boxes.corners, labels.corners) if len(part))
        side = _CELL_LENGTHS * max(np.median(np.ptp(corners, axis=1).max(1)), 1)
        centers = np.concatenate([labels.corners, boxes.corners]).mean(1)
        keys = np.column_stack([keys, centers // side])
    groups = np.unique(keys, axis=0, return_inverse=True)[1].reshape(-1)
    label_groups, box_groups = groups[: len(labels)], groups[len(labels) :]
    matched = overlaps.matched_indices >= 0  # A matched box belongs to the region of its label.
    return label_groups, np.where(matched, label_groups[overlaps.matched_indices], box_groups)


def compute_confidence_interval(score: float, count: float, resampled: np.ndarray) -> list[float]:
    """Return the 95% Wilson interval of `score`, in percent.

    The bootstrap alone gives a perfect score on five objects zero variance. So it is used only to
    lower the effective number of objects, where their errors are correlated.

    Args:
        count: the number of objects that `score` was computed on.
        resampled: the score in each bootstrap sample.
    """
    fraction, variance = min(score / 100, 1), float(np.var(resampled / 100))
    if variance > 1e-12:
        count = min(count, max(fraction * (1 - fraction) / variance, 1))
    shrinkage = _Z_SCORE**2 / count
    center = fraction + shrinkage / 2
    radius = math.sqrt(shrinkage * (fraction * (1 - fraction) + shrinkage / 4))
    return [100 * (center + sign * radius) / (1 + shrinkage) for sign in (-1, 1)]
