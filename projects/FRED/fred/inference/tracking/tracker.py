"""A tracker of oriented boxes, with ByteTrack's two passes by score.

The state is in the pixels of the latest frame, and is moved with the camera before each update.
"""

from typing import NamedTuple

import numpy as np

from fred.geometry import compute_intersection_area, compute_long_axes
from fred.structures.detections import Detections
from fred.structures.headings import to_directions
from fred.structures.homography import apply_homography, compute_jacobians

from .association import Boxes, assign_pairs, compute_similarities, find_overlaps

LOW_SCORE_FRACTION = 0.65  # of its class's threshold; a box with this score can continue a track
_MIN_HIGH_SIMILARITY, _MIN_LOW_SIMILARITY = 0.15, 0.2
_TENTATIVE_WEIGHT = 0.25  # in the assignment, relative to a confirmed track
_MIN_HITS = 3  # boxes above the threshold that confirm a track
_MIN_CONFIDENCE = 0.95  # the mean of score / threshold that confirms a track
_CONFIDENCE_MARGIN = 0.3  # added to it, divided by the number of frames
_CONFIDENCE_FRAMES = 20  # the length of that mean
_MAX_TENTATIVE_MISSES = 2
_MOVING_TIMEOUT, _STATIONARY_TIMEOUT = 3.0, 30.0  # seconds without a box, after which a track ends
_EDGE_MARGIN = 0.003  # of the frame's longer side
_MAX_DUPLICATE_OVERLAP = 0.4
# The constant-velocity Kalman filter. Distances are in lengths of the object, and times in seconds.
_POSITION_NOISE, _TRUNCATED_POSITION_NOISE = 0.05, 0.2
_INITIAL_SPEED_NOISE = 5.0  # about 80 km/h for a car
_ACCELERATION_NOISE = 1.0
_MAX_UNCERTAINTY = 3.0
_MAX_STATIONARY_SPEED = 0.4
_MAX_LENGTH_NOISE = 0.1  # A larger change of length means that part of the object is hidden.
# The weight of a new box in a track's running means: normally, if it is longer, and if shorter.
_SMOOTHING, _GROWTH_SMOOTHING, _PARTIAL_SMOOTHING = 0.3, 0.5, 0.04

_TRACK = np.dtype(
    [
        ("key", int),  # unique among all tracks, also the tentative ones
        ("id", int),  # 0 until the track is confirmed
        ("center", float, 2),
        ("velocity", float, 2),
        ("covariance", float, (2, 2)),  # of position and velocity; the same for x and y
        ("axis", float, 2),
        ("size", float, 2),
        ("heading", float, 2),
        ("label", int),
        ("anchor", float, 2),  # the center when the object last moved by half of its length
        ("anchor_time", float),  # -1 if it has never moved that far
        ("last_time", float),
        ("hits", int),
        ("misses", int),  # consecutive frames
        ("confidence", float),
        ("confidence_weight", float),
    ]
)


class TrackerUpdate(NamedTuple):
    """The result for a frame with N boxes."""

    keys: np.ndarray  # (N,) each box's track key, or 0
    ids_by_key: dict[int, int]  # of the confirmed tracks that have a box in this frame
    ended_ids: list[int]


def find_truncated_boxes(corners: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Return whether each of (N, 4, 2) boxes touches the edge of a frame of this `size`."""
    margin = _EDGE_MARGIN * max(size)
    return ((corners < margin) | (corners > np.subtract(size, margin))).any((1, 2))


def _to_boxes(detections: Detections) -> Boxes:
    corners = detections.corners.astype(float)
    axes, lengths, widths = compute_long_axes(corners)
    confidences = detections.columns.get("heading_confidence", np.ones(len(detections)))
    headings = to_directions(detections.headings) * (2 * confidences[:, None] - 1).clip(min=0)
    sizes = np.column_stack([lengths, widths]).clip(min=1)
    return Boxes(corners.mean(1), axes, sizes, np.nan_to_num(headings), detections.labels)


class Tracker:
    """Assigns the boxes of successive frames to tracks.

    Args:
        thresholds: the (K,) score threshold of each class.
    """

    def __init__(self, thresholds: np.ndarray) -> None:
        self._thresholds = thresholds.clip(min=1e-3)
        self._tracks = np.zeros(0, _TRACK)
        self._time = 0.0
        self._key_count = self._id_count = 0

    def update(
        self, detections: Detections, time: float, camera_step: np.ndarray, size: tuple[int, int]
    ) -> TrackerUpdate:
        """Add a frame.

        Args:
            detections: its boxes, down to `LOW_SCORE_FRACTION` of the thresholds.
            time: in seconds.
            camera_step: the (3, 3) homography from the previous frame's pixels to this frame's.
            size: the frame's width and height.
        """
        ended_ids = self._remove_expired_tracks(time)
        self._apply_camera_step(camera_step)
        self._predict_motion(time - self._time)
        self._time, boxes = time, _to_boxes(detections)
        confidences = detections.scores / self._thresholds[detections.labels]
        is_truncated = find_truncated_boxes(detections.corners, size)
        indices = self._match_boxes(boxes, confidences >= 1, is_truncated)
        new = self._find_new_objects(boxes, indices, confidences)
        indices[new] = self._start_tracks(boxes.select(new))
        matched = np.flatnonzero(indices >= 0)
        self._correct_tracks(indices[matched], boxes.select(matched), is_truncated[matched])
        self._confirm_tracks(indices[matched], confidences[matched], is_truncated[matched])
        tracks, keys = self._tracks[indices[matched]], np.zeros(len(detections), int)
        keys[matched], confirmed = tracks["key"], tracks[tracks["id"] > 0]
        ids_by_key = dict(zip(confirmed["key"].tolist(), confirmed["id"].tolist(), strict=True))
        return TrackerUpdate(keys, ids_by_key, ended_ids)

    def _find_stationary_tracks(self) -> np.ndarray:
        """Return the (T,) mask of the confirmed tracks that were not moving when last detected."""
        tracks = self._tracks
        is_slow = (
            np.linalg.norm(tracks["velocity"], axis=1)
            < _MAX_STATIONARY_SPEED * tracks["size"][:, 0]
        )
        has_stayed = (tracks["anchor_time"] < 0) | (tracks["last_time"] - tracks["anchor_time"] > 2)
        return (tracks["id"] > 0) & (is_slow | has_stayed)

    def _remove_expired_tracks(self, time: float) -> list[int]:
        tracks, is_stationary = self._tracks, self._find_stationary_tracks()
        is_parked = is_stationary & (tracks["misses"] > 0)
        tracks["velocity"][is_parked] = 0
        tracks["covariance"][is_parked] = np.diag([2 * _POSITION_NOISE, _MAX_STATIONARY_SPEED]) ** 2
        timeouts = np.where(is_stationary, _STATIONARY_TIMEOUT, _MOVING_TIMEOUT)
        is_expired = np.where(
            tracks["id"] > 0,
            (time - tracks["last_time"] > timeouts) & (tracks["misses"] > 0),
            tracks["misses"] > _MAX_TENTATIVE_MISSES,
        )
        self._tracks = tracks[~is_expired]
        return tracks["id"][is_expired & (tracks["id"] > 0)].tolist()

    def _apply_camera_step(self, step: np.ndarray) -> None:
        tracks = self._tracks
        jacobians = compute_jacobians(step, tracks["center"])
        scales = np.sqrt(abs(np.linalg.det(jacobians)))[:, None].clip(0.1, 10)
        for name in ("center", "anchor"):
            tracks[name] = apply_homography(step, tracks[name])
        for name in ("velocity", "axis", "heading"):
            tracks[name] = (jacobians @ tracks[name][..., None])[..., 0]
        tracks["axis"] /= np.linalg.norm(tracks["axis"], axis=1, keepdims=True)
        tracks["heading"] /= scales
        tracks["size"] *= scales

    def _predict_motion(self, seconds: float) -> None:
        tracks, transition = self._tracks, np.array([[1, seconds], [0, 1]])
        noise = np.array([[seconds**3 / 3, seconds**2 / 2], [seconds**2 / 2, seconds]])
        tracks["center"] += tracks["velocity"] * seconds
        tracks["covariance"] = transition @ tracks["covariance"] @ transition.T
        tracks["covariance"] += _ACCELERATION_NOISE**2 * noise
        tracks["misses"] += 1

    def _get_boxes(self) -> Boxes:
        return Boxes(*(self._tracks[n] for n in ("center", "axis", "size", "heading", "label")))

    def _match_boxes(
        self, boxes: Boxes, is_high: np.ndarray, is_truncated: np.ndarray
    ) -> np.ndarray:
        """Return the (N,) track index of each box, or -1."""
        tracks = self._tracks
        deviations = np.sqrt(tracks["covariance"][:, 0, 0])
        uncertainties = (2 * deviations).clip(max=_MAX_UNCERTAINTY) * tracks["size"][:, 0]
        i, j, similarities = compute_similarities(
            self._get_boxes(), uncertainties, boxes, is_truncated
        )
        # Margins raise the IoU, so a track with a certain position has priority.
        weights = similarities / (1 + deviations[i].clip(max=1))
        is_confirmed = tracks["id"][i] > 0
        is_high_pair = is_high[j] & (similarities > _MIN_HIGH_SIMILARITY)
        is_low_pair = ~is_high[j] & (similarities > _MIN_LOW_SIMILARITY)
        weights *= np.where(is_confirmed, 1, _TENTATIVE_WEIGHT)
        indices, is_free = np.full(len(is_high), -1), np.ones(len(tracks), bool)
        for is_candidate in (is_high_pair, is_low_pair):
            selected = is_candidate & is_free[i]
            rows, columns = assign_pairs(i[selected], j[selected], weights[selected])
            indices[columns], is_free[rows] = rows, False
        return indices

    def _find_new_objects(
        self, boxes: Boxes, indices: np.ndarray, confidences: np.ndarray
    ) -> np.ndarray:
        """Return the indices of the unmatched boxes that are not a second box of some object."""
        unmatched, corners = np.flatnonzero(indices < 0), boxes.compute_corners()
        areas, is_matched = boxes.sizes.prod(1), indices >= 0
        # A matched box may show only one part of its object, and an unmatched box another.
        tracks = self._get_boxes().select(indices[is_matched])
        corners[is_matched], areas[is_matched] = tracks.compute_corners(), tracks.sizes.prod(1)
        rows, j = find_overlaps(corners[unmatched], corners)
        i = unmatched[rows]
        priorities = np.where(indices < 0, confidences, np.inf)
        # The area test keeps a ship in a harbor.
        is_candidate = (priorities[j] > priorities[i]) & (
            abs(np.log(areas[i] / areas[j])) < np.log(4)
        )
        i, j = i[is_candidate], j[is_candidate]
        if not len(i):
            return unmatched
        overlaps = compute_intersection_area(corners[i], corners[j]) / np.minimum(
            areas[i], areas[j]
        )
        return np.setdiff1d(unmatched, i[overlaps > _MAX_DUPLICATE_OVERLAP])

    def _start_tracks(self, boxes: Boxes) -> np.ndarray:
        """Add a tentative track for each of N boxes, and return their (N,) indices."""
        tracks = np.zeros(len(boxes.labels), _TRACK)
        tracks["key"] = self._key_count + 1 + np.arange(len(tracks))
        for name, values in zip(("center", "axis", "size", "heading", "label"), boxes, strict=True):
            tracks[name] = values
        tracks["anchor"], tracks["anchor_time"] = boxes.centers, -1
        tracks["covariance"] = np.diag([1, _INITIAL_SPEED_NOISE**2])
        self._key_count += len(tracks)
        self._tracks = np.concatenate([self._tracks, tracks])
        return np.arange(len(self._tracks) - len(tracks), len(self._tracks))

    def _correct_tracks(self, indices: np.ndarray, boxes: Boxes, is_truncated: np.ndarray) -> None:
        """Update the tracks at (N,) `indices` with their N `boxes`."""
        tracks = self._tracks[indices]
        # One end of a partly hidden object is missing from its box, so a change of length moves
        # the center along the axis by up to half as much. That is no motion of the object.
        growth = boxes.sizes[:, 0] - tracks["size"][:, 0]
        is_resized = abs(growth) > _MAX_LENGTH_NOISE * tracks["size"][:, 0]
        is_partial, is_longer = is_resized & (growth < 0), growth > 0
        residuals, limits = boxes.centers - tracks["center"], abs(growth) * is_resized / 2
        shifts = (residuals * tracks["axis"]).sum(1).clip(-limits, limits)[:, None] * tracks["axis"]
        residuals -= shifts
        tracks["center"] += _GROWTH_SMOOTHING * shifts * is_longer[:, None]
        length_errors = abs(boxes.sizes[:, 0] / tracks["size"][:, 0] - 1)
        noise = np.where(is_truncated, _TRUNCATED_POSITION_NOISE, _POSITION_NOISE)
        noise, covariances = noise + length_errors, tracks["covariance"]
        gains = covariances[:, 0] / (covariances[:, 0, :1] + noise[:, None] ** 2)  # (N, 2)
        tracks["center"] += gains[:, :1] * residuals
        tracks["velocity"] += gains[:, 1:] * residuals
        tracks["covariance"] = covariances - gains[:, :, None] * covariances[:, None, 0]
        weights = np.where(is_partial, _PARTIAL_SMOOTHING, _SMOOTHING)[:, None]
        size_weights = np.where(is_longer[:, None], _GROWTH_SMOOTHING, _PARTIAL_SMOOTHING)
        tracks["size"] += size_weights * (boxes.sizes - tracks["size"])
        tracks["heading"] += weights * (boxes.headings - tracks["heading"])
        signs = np.where((boxes.axes * tracks["axis"]).sum(1, keepdims=True) < 0, -1, 1)
        axes = tracks["axis"] + 2 * weights * (signs * boxes.axes - tracks["axis"])
        tracks["axis"] = axes / np.linalg.norm(axes, axis=1, keepdims=True)
        tracks["label"] = np.where(is_partial, tracks["label"], boxes.labels)
        distances = np.linalg.norm(tracks["center"] - tracks["anchor"], axis=1)
        has_moved = distances > tracks["size"][:, 0] / 2
        tracks["anchor"][has_moved], tracks["anchor_time"][has_moved] = (
            boxes.centers[has_moved],
            self._time,
        )
        tracks["last_time"], tracks["misses"] = self._time, 0
        self._tracks[indices] = tracks

    def _confirm_tracks(
        self, indices: np.ndarray, confidences: np.ndarray, is_truncated: np.ndarray
    ) -> None:
        """Give an ID to each track whose recent scores are above the threshold on average.

        A count of hits alone would eventually confirm every false positive that flickers.
        """
        tracks = self._tracks
        values, weights = np.full(len(tracks), LOW_SCORE_FRACTION / 2), np.ones(len(tracks))
        values[indices], weights[indices] = confidences, np.where(is_truncated, 0.3, 1)
        totals = (tracks["confidence_weight"] + weights).clip(max=_CONFIDENCE_FRAMES)
        tracks["confidence"] += weights / totals * (values - tracks["confidence"])
        tracks["confidence_weight"] = totals
        tracks["hits"][indices] += confidences >= 1
        # Scores near the threshold need more frames, because their mean is uncertain.
        is_confident = tracks["confidence"] >= _MIN_CONFIDENCE + _CONFIDENCE_MARGIN / totals
        is_new = (
            (tracks["id"] == 0)
            & (tracks["hits"] >= _MIN_HITS)
            & is_confident
            & (tracks["misses"] == 0)
        )
        tracks["id"][is_new] = self._id_count + 1 + np.arange(is_new.sum())
        self._id_count += int(is_new.sum())
