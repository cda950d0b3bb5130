"""Dataset statistics: class counts, histograms and per-class shape properties."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from tabulate import tabulate

from fred.geometry import corners_to_boxes, fit_rectangles
from fred.structures.sample import TRUNCATED, UNKNOWN_HEADING, LabelType, Sample

from .classes import count_classes
from .dataset import Dataset

_LENGTH_EDGES = [0, 4, 8, 16, 32, 64, 128, 256, 512, 1024, np.inf]
_ANGLE_EDGES = list(range(-90, 91, 15))
_MAX_SQUARE_ASPECT, _MAX_AXIS_ANGLE = 1.25, 5.0  # length / width; degrees from an axis
_MAX_TILT = 20.0  # degrees between a standing object's long side and the vertical
_ROUND_FRACTION, _STANDING_FRACTION = 0.85, 0.7  # of a class's labels
_MIN_OBJECTS = 10  # per class


def get_object_boxes(samples: Sequence[Sample]) -> np.ndarray:
    """Return the (N, 5) canonical boxes of all objects."""
    corners = np.concatenate([sample.corners for sample in samples])
    return corners_to_boxes(fit_rectangles(corners))


def _is_axis_aligned_square(samples: Sequence[Sample]) -> np.ndarray:
    """Return an (N,) mask of the labels that are approximately axis-aligned squares."""
    _, _, width, height, angle = get_object_boxes(samples).T
    return (width < _MAX_SQUARE_ASPECT * height) & (abs((angle + 45) % 90 - 45) < _MAX_AXIS_ANGLE)


def can_mark_heading(sample: Sample) -> np.ndarray:
    """Return an (N,) mask that is False for HBBs, points, and `UNKNOWN_HEADING`."""
    is_unknown = sample.get_extra(UNKNOWN_HEADING).astype(bool)
    return ~(is_unknown | np.isin(sample.label_types, (LabelType.HBB, LabelType.POINT)))


def assign_label_types(
    sample: Sample, heading_classes: Sequence[str], round_classes: Sequence[str]
) -> np.ndarray:
    """Return the (N,) `LabelType` of each label, given its class.

    A round object's square carries no orientation, so it is treated as an HBB.
    """
    types = sample.label_types.copy()
    types[types == LabelType.HEADING] = LabelType.ORIENTED
    has_heading = np.isin(sample.classes, heading_classes) & can_mark_heading(sample)
    types[has_heading & (types == LabelType.ORIENTED)] = LabelType.HEADING
    if (is_round := np.isin(sample.classes, round_classes)).any():
        types[is_round & _is_axis_aligned_square([sample])] = LabelType.HBB
    return types


def _find_flagged_classes(samples: list[Sample], flags: np.ndarray, fraction: float) -> list[str]:
    """Return the classes in which (N,) `flags` is set for at least `fraction` of objects."""
    names = np.concatenate([sample.classes for sample in samples])
    totals, flagged = Counter(names), Counter(names[flags])
    return sorted(c for c, n in flagged.items() if n >= max(_MIN_OBJECTS, fraction * totals[c]))


def find_round_classes(samples: Sequence[Sample]) -> list[str]:
    """Find the classes whose oriented labels are nearly all axis-aligned squares."""
    untruncated = [
        s.select((s.difficulty != TRUNCATED) & (s.label_types != LabelType.HBB)) for s in samples
    ]
    return _find_flagged_classes(untruncated, _is_axis_aligned_square(untruncated), _ROUND_FRACTION)


def find_standing_classes(samples: Sequence[Sample]) -> list[str]:
    """Find the classes whose objects are nearly all vertical, like people in an oblique view."""
    untruncated = [sample.select(sample.difficulty != TRUNCATED) for sample in samples]
    _, _, width, height, angle = get_object_boxes(untruncated).T
    standing = (width > _MAX_SQUARE_ASPECT * height) & (np.abs(angle) > 90 - _MAX_TILT)
    return _find_flagged_classes(untruncated, standing, _STANDING_FRACTION)


def compute_histograms(samples: Sequence[Sample]) -> dict[str, tuple[np.ndarray, Sequence[float]]]:
    """Compute the counts and bin edges of object length and angle, keyed by title."""
    boxes = get_object_boxes(samples)
    return {
        "long side (px)": (np.histogram(boxes[:, 2], _LENGTH_EDGES)[0], _LENGTH_EDGES),
        "angle (degrees CCW)": (np.histogram(boxes[:, 4], _ANGLE_EDGES)[0], _ANGLE_EDGES),
    }


def format_class_table(dataset: Dataset) -> str:
    """Format a table of object counts per class, and image counts, for each split."""
    splits = dataset.splits.values()
    counts = [count_classes(split) for split in splits]
    difficult_counts = [sum(np.count_nonzero(s.difficulty) for s in split) for split in splits]
    rows = [[name, *(count[name] for count in counts)] for name in dataset.class_names]
    rows += [
        ["(all objects)", *(count.total() for count in counts)],
        ["(difficult or truncated)", *difficult_counts],
        ["(images)", *map(len, splits)],
        ["(background images)", *(sum(not len(s.classes) for s in split) for split in splits)],
    ]
    return tabulate(rows, headers=["class", *dataset.splits], disable_numparse=[0])
