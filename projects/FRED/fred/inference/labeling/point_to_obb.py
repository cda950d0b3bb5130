"""Conversion of points and lines to oriented boxes (OBB) with a model.

The model's boxes near a label, at several scales and down to a low score, are its candidates. Each
is weighted by its score and by how well it explains the label, and the candidates then vote.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import shapely

from fred.geometry import (
    blend_boxes,
    canonicalize_corners,
    compute_heading_vectors,
    compute_long_axes,
    compute_rectangle_corners,
    find_overlapping_pairs,
    roll_corners_to_heading,
)
from fred.imagery.scene import Scene
from fred.inference.detector import Detector
from fred.structures.detections import Detections
from fred.structures.sample import LabelType, Sample

from .hbb_to_obb import compute_class_factors

_MIN_SCORE = 0.01
_SCALES, _UPSCALE = [2 ** (-step / 2) for step in range(7)], 2  # The objects' sizes are unknown.
_MIN_LENGTH = 24  # Around a shorter box, in the model's pixels, the image is also upscaled.
_SEARCH_RADIUS = 128  # from a label to a box's center, in the model's pixels
_CANDIDATE_COUNT = 12  # for each label
_BATCH_SIZE = 2048  # labels that vote at once
_MAX_OFFSET, _OFFSET_STD = 0.35, 0.1  # from a point to a box's center, in box lengths
_OUTSIDE_COST, _NEIGHBOR_COST = 2.0, 3.0  # for a point beside a box; for each other label in it
_LINE_ANGLE_STD, _LINE_LENGTH_STD = 0.2, 0.2  # in radians; of the log of a box's length
_MIN_SIZE_STD = 0.15  # of the log of a class's lengths and widths
_DEFAULT_SIDES = 32, 16  # pixels, if no label of a dataset gives a size


class Candidates(NamedTuple):
    """The K best boxes for each of an image's P points and lines."""

    corners: np.ndarray  # (P, K, 4, 2)
    scores: np.ndarray  # (P, K) 0 where a label has fewer candidates
    log_weights: np.ndarray  # (P, K) in descending order

    def compute_log_sides(self) -> np.ndarray:
        """Return the (P, K, 2) logs of length and width."""
        return _compute_log_sides(self.corners)


def _compute_log_sides(corners: np.ndarray) -> np.ndarray:
    return np.log(np.stack(compute_long_axes(corners)[1:], -1).clip(min=1))


def _measure_lines(corners: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the (N, 2) unit vectors from tail to nose, and (N,) lengths of (N, 4, 2) lines."""
    vectors = compute_heading_vectors(corners)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True), compute_long_axes(corners)[1]


def _measure_along(corners: np.ndarray, directions: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return boxes' (N,) sides along and across (N, 2) `directions`, and their angles to them."""
    axes, lengths, widths = compute_long_axes(corners)
    angles = np.arccos(abs((axes * directions).sum(1)).clip(max=1))
    is_across = angles > np.pi / 4
    along, across = np.where(is_across, [widths, lengths], [lengths, widths])
    return along, across, np.where(is_across, np.pi / 2 - angles, angles)


def rank_candidates(sample: Sample, detections: Detections) -> Candidates:
    """Select the best of `detections` for each point and line of `sample`."""
    corners, points = detections.corners.astype(float), sample.corners.mean(1)
    centers, (axes, lengths, widths) = corners.mean(1), compute_long_axes(corners)
    bounds = np.tile(centers, 2) + 0.6 * lengths[:, None] * (-1, -1, 1, 1)
    groups = np.zeros(len(points), int), np.zeros(len(corners), int)
    i, j = find_overlapping_pairs(np.tile(points, 2), groups[0], bounds, groups[1])
    offsets = ((points[i] - centers[j]) @ (1, 1j)) / (axes[j] @ (1, 1j))  # in each box's frame
    lateral, relative = abs(offsets.imag) / widths[j], offsets / lengths[j]

    # An object may contain those of another class, as a harbor contains ships.
    is_covered = (abs(relative.real) < 0.5) & (lateral < 0.5)
    class_ids = np.unique(sample.classes.astype(str), return_inverse=True)[1]
    keys = np.unique(j * len(points) + class_ids[i], return_inverse=True)[1]
    costs = _NEIGHBOR_COST * (np.bincount(keys, is_covered)[keys] - is_covered)
    costs += (abs(relative) / _OFFSET_STD) ** 2 / 2 + _OUTSIDE_COST * (lateral > 0.5)
    is_line = sample.label_types[i] == LabelType.LINE
    directions, line_lengths = _measure_lines(sample.corners[i[is_line]])
    along, _, angles = _measure_along(corners[j[is_line]], directions)
    residuals = angles / _LINE_ANGLE_STD, np.log(along / line_lengths) / _LINE_LENGTH_STD
    costs[is_line] += np.square(residuals).sum(0) / 2
    factors = compute_class_factors(sample, detections, i, j)
    log_weights = np.log(detections.scores[j] * factors) - costs

    order = np.lexsort((-log_weights, i))
    order = order[(sample.is_unsized[i] & (abs(relative) < _MAX_OFFSET))[order]]
    ranks = np.arange(len(order)) - i[order].searchsorted(i[order])
    order, ranks = order[ranks < _CANDIDATE_COUNT], ranks[ranks < _CANDIDATE_COUNT]
    unsized = sample.corners[sample.is_unsized]
    shape = len(unsized), _CANDIDATE_COUNT
    result = Candidates(
        np.repeat(unsized[:, None], _CANDIDATE_COUNT, 1), np.zeros(shape), np.full(shape, -1e6)
    )
    cells = np.cumsum(sample.is_unsized)[i[order]] - 1, ranks
    result.corners[cells], result.scores[cells] = corners[j[order]], detections.scores[j[order]]
    result.log_weights[cells] = log_weights[order]
    return result


def _detect_near_points(detector: Detector, scene: Scene, sample: Sample) -> Detections:
    """Run `detector` at several scales on the tiles around the points and lines of `sample`."""
    points, model_scale = sample.corners[sample.is_unsized].mean(1), detector.info.scale

    def detect(scale: float, points: np.ndarray) -> Detections:
        radius = _SEARCH_RADIUS / (scale * model_scale)
        cells = np.unique(points // radius, axis=0)  # Dense points share a square.
        aoi = shapely.union_all(shapely.box(*np.hstack([cells - 1, cells + 2]).T * radius))
        boxes = detector(scene, score=_MIN_SCORE, every_class=True, scales=[scale], aoi=aoi)
        # A downscaled image on its padding looks like one object.
        return boxes[shapely.area(shapely.polygons(boxes.corners)) < np.prod(scene.size) / 2]

    detections = Detections.join([detect(s, points) for s in _SCALES], detector.class_names)
    log_lengths = rank_candidates(sample, detections).compute_log_sides()[:, 0, 0]
    is_small = log_lengths < np.log(_MIN_LENGTH)
    if model_scale > 1 or not is_small.any():
        return detections
    return Detections.join([detections, detect(_UPSCALE, points[is_small])], detector.class_names)


# Maps a scene, its points and lines, and their typical length in pixels to more candidate boxes.
type Segmenter = Callable[[Scene, Sample, float], Detections]


def find_candidates(
    detector: Detector, scene: Scene, sample: Sample, segmenter: Segmenter | None
) -> Candidates:
    """Return the candidates for the points and lines of `sample`, from either model."""
    detections = _detect_near_points(detector, scene, sample)
    candidates = rank_candidates(sample, detections)
    if segmenter is None:
        return candidates
    length = float(np.exp(np.median(candidates.compute_log_sides()[:, 0, 0])))
    masks = segmenter(scene, sample.select(sample.is_unsized), length)
    masks = replace(masks, labels=masks.labels + len(detector.class_names))
    names = detector.class_names + masks.class_names
    return rank_candidates(sample, Detections.join([masks, detections], names))


type SizePrior = tuple[np.ndarray, np.ndarray]  # (2,) mean and deviation of log length and width


def estimate_size_priors(
    samples: Sequence[Sample], candidates: Sequence[Candidates | None]
) -> dict[str, SizePrior]:
    """Estimate each class's sizes from its oriented labels and its labels' best candidates."""
    tables = []
    for sample, boxes in zip(samples, candidates, strict=True):
        oriented = sample.select(sample.label_types <= LabelType.HEADING)
        weights = np.ones(len(oriented.classes))
        tables.append((oriented.classes, _compute_log_sides(oriented.corners), weights))
        if boxes is not None:
            sides = boxes.compute_log_sides()[:, 0]
            tables.append((sample.classes[sample.is_unsized], sides, boxes.scores[:, 0]))
    names, sides, weights = map(np.concatenate, zip(*tables, strict=True))
    priors = {}
    for name in set(names):
        mask = names == name if weights[names == name].any() else weights > 0
        if not mask.any():
            priors[name] = np.log(_DEFAULT_SIDES), np.ones(2)
            continue
        mean = np.average(sides[mask], 0, weights[mask])
        variance = np.average((sides[mask] - mean) ** 2, 0, weights[mask])
        # The last term keeps the prior of a class with few objects wide.
        priors[name] = mean, np.sqrt(variance + _MIN_SIZE_STD**2 + 1 / np.count_nonzero(mask))
    return priors


def _vote(corners: np.ndarray, log_weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the (P,) index of the candidate that most others resemble, and its (P, 4, 2) blend."""
    count, rows = log_weights.shape[1], np.arange(len(corners))
    weights = np.repeat(np.exp(log_weights - log_weights.max(1, keepdims=True)), count, 0).T
    neighbors = np.repeat(rows, count) * count + np.arange(count)[:, None]  # (K, P K)
    blended, similarity = blend_boxes(corners.reshape(-1, 4, 2), neighbors, weights)
    best = (similarity * weights).sum(0).reshape(-1, count).argmax(1)
    return best, blended[rows * count + best]


def fit_to_points(
    labels: Sample, candidates: Candidates, priors: dict[str, SizePrior]
) -> tuple[np.ndarray, np.ndarray]:
    """Return (P, 4, 2) boxes and their (P,) scores, for `labels` that are points and lines.

    A line keeps its center, length and heading. A label without candidates gets the score 0, and
    the typical size of its class.
    """
    means, deviations = np.moveaxis(np.array([priors[name] for name in labels.classes]), 1, 0)
    residuals = (candidates.compute_log_sides() - means[:, None]) / deviations[:, None]
    log_priors = -2.5 * np.log1p(residuals**2 / 4).sum(-1)  # Student's t with 4 degrees of freedom
    starts = range(_BATCH_SIZE, len(means), _BATCH_SIZE)
    batches = (
        np.split(x, starts) for x in (candidates.corners, candidates.log_weights + log_priors)
    )
    best, corners = map(np.concatenate, zip(*map(_vote, *batches), strict=True))
    scores = candidates.scores[np.arange(len(best)), best]
    centers, sides = labels.corners.mean(1), np.exp(means)
    typical = compute_rectangle_corners(centers, np.array([1.0, 0]), *sides.T)
    corners = canonicalize_corners(np.where(scores[:, None, None] > 0, corners, typical))

    is_line = labels.label_types == LabelType.LINE
    directions, lengths = _measure_lines(labels.corners[is_line])
    typical_widths = lengths * (sides[:, 1] / sides[:, 0])[is_line]
    along, across, _ = _measure_along(corners[is_line], directions)
    fits = (scores[is_line] > 0) & (abs(np.log(along / lengths)) < 2 * _LINE_LENGTH_STD)
    widths = np.where(fits, across, typical_widths)
    boxes = compute_rectangle_corners(centers[is_line], directions, lengths, widths)
    corners[is_line] = roll_corners_to_heading(boxes, directions)
    scores[is_line] *= fits
    return corners, scores
