"""Conversion of horizontal boxes (HBB) to oriented boxes (OBB) with a model.

The model supplies an object's direction and aspect ratio. The label supplies its position and size.
"""

import numpy as np

from fred.geometry import (
    canonicalize_corners,
    compute_bounds,
    compute_extent_overlap,
    compute_long_axes,
    compute_rectangle_corners,
    find_overlapping_pairs,
    roll_corners_to_heading,
)
from fred.structures.detections import DEFAULT_SCORE, Detections
from fred.structures.headings import to_directions
from fred.structures.sample import LabelType, Sample, normalize_class_name

_MIN_OVERLAP, _CONFIDENT_OVERLAP = 0.3, 0.5  # IoU of a detection's extents with its label
_SCORE_POWER = 0.25  # A match is ranked by its overlap times its score to this power.
_CLASS_MISMATCH_FACTOR = 0.5  # multiplies the rank if the classes differ

# The assumed standard deviations of a detection's angle in degrees, of the log of its aspect ratio,
# and of the log of a label's aspect ratio.
_ANGLE_STD, _RATIO_STD, _LABEL_STD = 6.0, 0.2, 0.05
_STEPS = np.linspace(-3, 3, 19)  # in standard deviations
_BATCH_SIZE = 2048


def compute_class_factors(
    labels: Sample, detections: Detections, i: np.ndarray, j: np.ndarray
) -> np.ndarray:
    """Return (P,) weights for pairs of labels `i` and detections `j`, lower if classes differ."""
    label_names = np.array([normalize_class_name(name) for name in labels.classes], object)
    class_names = np.array([normalize_class_name(n) for n in detections.class_names], object)
    return np.where(label_names[i] == class_names[detections.labels[j]], 1, _CLASS_MISMATCH_FACTOR)


def _match_labels(labels: Sample, detections: Detections) -> tuple[np.ndarray, np.ndarray]:
    """Return each label's detection index, or -1, and their overlap. Matching is one-to-one."""
    i, j = find_overlapping_pairs(
        compute_bounds(labels.corners),
        np.zeros(len(labels.corners), int),
        compute_bounds(detections.corners),
        np.zeros(len(detections), int),
    )
    overlap, _ = compute_extent_overlap(detections.corners[j], labels.corners[i])
    match_scores = overlap * detections.scores[j] ** _SCORE_POWER
    match_scores *= compute_class_factors(labels, detections, i, j)

    matches, overlaps, used = np.full(len(labels.classes), -1), np.zeros(len(labels.classes)), set()
    for pair in np.argsort(-match_scores, kind="stable"):
        if overlap[pair] >= _MIN_OVERLAP and matches[i[pair]] < 0 and j[pair] not in used:
            matches[i[pair]], overlaps[i[pair]] = j[pair], overlap[pair]
            used.add(j[pair])
    return matches, overlaps


def _compute_extents(ratios: np.ndarray, axes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the axis-aligned width and height of rectangles of length `ratios` and width 1.

    Args:
        axes: the directions of their long sides, as complex numbers of length 1.
    """
    cos, sin = abs(axes.real), abs(axes.imag)
    return ratios * cos + sin, ratios * sin + cos


def fit_to_extents(detected: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return the (N, 4, 2) rectangles that resemble `detected` and fill the HBB `labels`.

    A label's aspect ratio gives one equation in two unknowns: the box's direction and its aspect
    ratio. Both are averaged over a grid around the detected values. Each grid point is weighted by
    how well it agrees with the label and with the detection.
    """
    axes, length, width = compute_long_axes(detected)
    axes, sides = axes @ (1, 1j), np.ptp(labels, axis=1)  # A complex product is a rotation.
    angles = np.radians(_ANGLE_STD) * _STEPS[:, None]  # (S, 1)
    log_ratios = np.log(length / width.clip(min=1e-3))[:, None, None] + _RATIO_STD * _STEPS
    grid_axes = axes[:, None, None] * np.exp(1j * angles)
    widths, heights = _compute_extents(np.exp(log_ratios), grid_axes)  # (N, S, S)
    residual = np.log(widths / heights) - np.log(sides[:, 0] / sides[:, 1])[:, None, None]
    cost = _STEPS[:, None] ** 2 + _STEPS**2 + (residual / _LABEL_STD) ** 2
    weights = np.exp((cost.min((1, 2), keepdims=True) - cost) / 2)
    weights /= weights.sum((1, 2), keepdims=True)

    axes = axes * np.exp(1j * (weights * angles).sum((1, 2)))
    ratio = np.exp((weights * log_ratios).sum((1, 2)))
    width = np.sqrt(sides.prod(1) / np.prod(_compute_extents(ratio, axes), axis=0))
    axes = np.column_stack([axes.real, axes.imag])
    corners = compute_rectangle_corners(labels.mean(1), axes, ratio * width, width)
    return canonicalize_corners(corners)


def _get_review_reason(overlap: float, score: float) -> str | None:
    if not overlap:
        return "the model found nothing here, so the box was not rotated"
    if overlap < _CONFIDENT_OVERLAP:
        return "the model's box does not fit the label"
    return "the model is unsure of this object" if score < DEFAULT_SCORE else None


def orient_hbbs(sample: Sample, detections: Detections) -> Sample:
    """Replace a sample's HBB labels by oriented ones, as `orient_samples` describes."""
    rows = np.flatnonzero(sample.label_types == LabelType.HBB)
    matches, overlaps = _match_labels(sample.select(rows), detections)
    rotated_rows, matched = np.flatnonzero(matches >= 0), detections[matches[matches >= 0]]
    corners = sample.corners[rows]
    for start in range(0, len(rotated_rows), _BATCH_SIZE):
        batch = slice(start, start + _BATCH_SIZE)
        corners[rotated_rows[batch]] = fit_to_extents(
            matched.corners[batch], corners[rotated_rows[batch]]
        )
    has_heading = ~np.isnan(matched.headings)
    heading_rows = rotated_rows[has_heading]
    directions = to_directions(matched.headings[has_heading])
    corners[heading_rows] = roll_corners_to_heading(corners[heading_rows], directions)
    # Labels without a match become oriented too, so that a labeling tool can rotate them.
    types, scores = np.full(len(rows), LabelType.ORIENTED), np.zeros(len(rows))
    types[heading_rows], scores[rotated_rows] = LabelType.HEADING, matched.scores
    flags = [match >= 0 or None for match in matches.tolist()]
    reasons = list(map(_get_review_reason, overlaps, scores))
    return sample.relabel(rows, corners, types, model_labelled=flags, doubt=reasons)
