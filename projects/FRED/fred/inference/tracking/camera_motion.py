"""Registration of each frame of a video to its first frame.

Frames are registered to a keyframe, not to their predecessor, so a hovering camera does not drift.
"""

from typing import Any

import cv2
import numpy as np

from fred.geometry import compute_polygon_area
from fred.structures.homography import apply_homography

_WORKING_SIDE = 400  # pixels; frames are reduced to at most this size
_MAX_FEATURES, _MIN_INLIERS = 100, 12
_INLIER_DISTANCE = 0.7  # working pixels
_MIN_INLIER_FRACTION = 0.25  # of the features that optical flow has followed
_MIN_KEYFRAME_FRACTION = 0.55  # With fewer of its features as inliers, a keyframe is replaced.
_MIN_HOMOGRAPHY_GAIN = 1.25  # in inliers over a similarity, which drifts less
_MAX_MASKED_FRACTION = 0.02  # A box that covers more of the frame is assumed to be stationary.
_MIN_CORNER_STRENGTH = 1e-4  # the smaller eigenvalue of the gradients; compression noise has less
_FLOW_OPTIONS: dict[str, Any] = dict(
    winSize=(13, 13),
    maxLevel=2,
    criteria=(cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 8, 0.02),
)
_MAX_SCALE_CHANGE = 2.0  # from a keyframe


def _reduce_frame(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a small gray image of (H, W, 3) `pixels`, and the (3, 3) map to its coordinates."""
    height, width = pixels.shape[:2]
    factor = min(_WORKING_SIDE / max(height, width), 1)
    size = max(round(width * factor), 1), max(round(height * factor), 1)
    if factor < 0.5:  # Area averaging of a full 4K frame would take longer than the registration.
        pixels = cv2.resize(pixels, (2 * size[0], 2 * size[1]), interpolation=cv2.INTER_LINEAR)
    gray = cv2.resize(
        cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), size, interpolation=cv2.INTER_LINEAR
    )
    # OpenCV puts the first pixel's center at 0, not at 0.5.
    return gray, np.array([[size[0] / width, 0, -0.5], [0, size[1] / height, -0.5], [0, 0, 1]])


def _build_background_mask(shape: tuple[int, ...], corners: np.ndarray) -> np.ndarray:
    """Return an (H, W) mask that is 0 on and around (N, 4, 2) boxes, whose objects may move."""
    mask = np.full(shape, 255, np.uint8)
    for box in corners[compute_polygon_area(corners) < _MAX_MASKED_FRACTION * mask.size]:
        cv2.fillConvexPoly(mask, box.round().astype(np.int32), 0)
    return cv2.erode(mask, np.ones((7, 7), np.uint8))


def _fit_transform(source: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, int] | None:
    """Return the (3, 3) transform between (N, 2) points and its inlier count, if there is one."""
    if len(source) < _MIN_INLIERS:
        return None
    affine, inliers = cv2.estimateAffinePartial2D(
        source, target, ransacReprojThreshold=_INLIER_DISTANCE, maxIters=300
    )
    if affine is None:
        return None
    matrix, count = np.vstack([affine, (0, 0, 1)]), int(inliers.sum())
    if _MIN_HOMOGRAPHY_GAIN * count < len(source):  # The camera may be tilted.
        homography, inliers = cv2.findHomography(
            source, target, cv2.RANSAC, _INLIER_DISTANCE, maxIters=50
        )
        if homography is not None and inliers.sum() > _MIN_HOMOGRAPHY_GAIN * count:
            matrix, count = homography, int(inliers.sum())
    is_plausible = _MAX_SCALE_CHANGE**-2 < np.linalg.det(matrix) < _MAX_SCALE_CHANGE**2
    has_support = count >= max(_MIN_INLIERS, _MIN_INLIER_FRACTION * len(source))
    return (matrix, count) if is_plausible and has_support else None


class _Keyframe:
    """A reduced frame, with corner features on its background."""

    def __init__(self, gray: np.ndarray, mask: np.ndarray) -> None:
        self.gray, self.mask = gray, mask
        self.features: np.ndarray = np.zeros((0, 2), np.float32)
        features, strengths = cv2.goodFeaturesToTrackWithQuality(
            gray, _MAX_FEATURES, 0.003, max(gray.shape) / 32, mask
        )
        if features is not None:
            self.features = features[strengths.ravel() > _MIN_CORNER_STRENGTH, 0]

    def register(self, gray: np.ndarray, guess: np.ndarray) -> tuple[np.ndarray, int] | None:
        """Refine `guess`, the (3, 3) map from this keyframe to `gray`, by optical flow."""
        expected = apply_homography(guess, self.features)
        features = self.features[((expected > 2) & (expected + 3 < gray.shape[::-1])).all(1)]
        if len(features) < _MIN_INLIERS:
            return None
        # Optical flow models only translation, so the expected rotation is removed first.
        flags, size = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP, self.gray.shape[::-1]
        if abs(guess[2, :2]).max() > 1e-9:
            aligned = cv2.warpPerspective(gray, guess, size, None, flags, cv2.BORDER_REPLICATE)
        else:  # This is faster.
            affine = guess[:2] / guess[2, 2]
            aligned = cv2.warpAffine(gray, affine, size, None, flags, cv2.BORDER_REPLICATE)
        moved, status, _ = cv2.calcOpticalFlowPyrLK(
            self.gray, aligned, features, features.copy(), **_FLOW_OPTIONS
        )
        is_found = status.ravel() > 0
        return _fit_transform(features[is_found], apply_homography(guess, moved[is_found]))

    def match_descriptors(self, gray: np.ndarray) -> np.ndarray | None:
        """Return a coarse (3, 3) map from this keyframe to `gray`, for a motion of any size."""
        if len(self.features) < _MIN_INLIERS or min(gray.shape) < 64:
            return None
        extractor = cv2.ORB.create(600, nlevels=3, edgeThreshold=16, fastThreshold=10)
        source, source_descriptors = extractor.detectAndCompute(self.gray, self.mask)
        target, target_descriptors = extractor.detectAndCompute(gray, None)
        if min(len(source), len(target)) < _MIN_INLIERS:
            return None
        matcher = cv2.BFMatcher(cv2.NORM_HAMMING, crossCheck=True)
        matches = matcher.match(source_descriptors, target_descriptors)
        pairs = np.array([(source[m.queryIdx].pt, target[m.trainIdx].pt) for m in matches])
        if len(pairs) < _MIN_INLIERS:
            return None
        affine, _ = cv2.estimateAffinePartial2D(pairs[:, 0].copy(), pairs[:, 1].copy())
        return None if affine is None else np.vstack([affine, (0, 0, 1)])


class CameraMotion:
    """Estimates the motion of the background. Without texture, the camera is assumed to be fixed.

    Attributes:
        to_first_frame: the (3, 3) homography from the latest frame's pixels to the first frame's.
        failure_count: the number of frames that could not be registered.
    """

    def __init__(self) -> None:
        self.to_first_frame, self.failure_count = np.eye(3), 0
        self._keyframe: _Keyframe | None = None
        # In working pixels: from the keyframe to the latest frame, and from its predecessor to it.
        self._pose, self._step = np.eye(3), np.eye(3)
        self._to_working = np.eye(3)

    def update(self, pixels: np.ndarray, corners: np.ndarray) -> np.ndarray:
        """Return the (3, 3) map from the previous frame to (H, W, 3) `pixels`.

        Args:
            corners: the (N, 4, 2) boxes in this frame.
        """
        gray, to_working = _reduce_frame(pixels)
        keyframe, result = self._keyframe, None
        if keyframe is None:
            self._to_working = to_working
        else:
            result = keyframe.register(gray, self._step @ self._pose)
            if result is None or result[1] < _MIN_INLIER_FRACTION * len(keyframe.features):
                guess = keyframe.match_descriptors(gray)
                retry = None if guess is None else keyframe.register(gray, guess)
                result = retry if retry and (not result or retry[1] > result[1]) else result
            self.failure_count += result is None
        pose, inlier_count = result or (self._pose, 0)
        self._pose, self._step = pose, pose @ np.linalg.inv(self._pose)
        if keyframe is None or inlier_count <= _MIN_KEYFRAME_FRACTION * len(keyframe.features):
            mask = _build_background_mask(gray.shape, apply_homography(to_working, corners))
            self._keyframe, self._pose = _Keyframe(gray, mask), np.eye(3)
        step = np.linalg.inv(to_working) @ self._step @ self._to_working
        self._to_working = to_working
        self.to_first_frame = self.to_first_frame @ np.linalg.inv(step)
        self.to_first_frame /= np.cbrt(np.linalg.det(self.to_first_frame))
        return step
