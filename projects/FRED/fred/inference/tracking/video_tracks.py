"""Detection, camera registration and tracking over the frames of a video."""

import logging
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fred.imagery.video import Frame
from fred.structures.detections import Detections
from fred.structures.homography import compute_local_scales
from fred.structures.source_info import FrameInfo
from fred.utils.errors import InputError

from .camera_motion import CameraMotion
from .tracker import Tracker, TrackerUpdate

logger = logging.getLogger(__name__)

_DELAY = 6  # frames that are buffered, so that a track's first boxes get the ID that it earns later
_MAX_UNTRACKED_FRACTION = 0.3


class TrackedFrame(NamedTuple):
    frame: Frame
    detections: Detections  # with `frame` and `track_ids`, which are 0 for a box without a track
    ended_ids: list[int]  # tracks that have no box in this or any later frame

    @property
    def tracked(self) -> Detections:
        return self.detections[self.detections.columns["track_id"] > 0]


class _PendingFrame(NamedTuple):
    frame: Frame
    detections: Detections
    update: TrackerUpdate


def _add_frame_info(detections: Detections, frame: Frame, to_first_frame: np.ndarray) -> Detections:
    """Set the frame, and adjust the resolution for the change of altitude since the first frame."""
    info = detections.source_info
    center = np.array(frame.pixels.shape[1::-1]) / 2
    gsd = info.gsd and info.gsd * float(compute_local_scales(to_first_frame, center))
    info = replace(info, gsd=gsd, frame=FrameInfo(frame.number, frame.time, to_first_frame))
    return replace(detections, source_info=info)


def track_frames(
    frames: Iterable[tuple[Frame, Detections]], thresholds: np.ndarray, name: str
) -> Iterator[TrackedFrame]:
    """Yield each frame with the boxes that belong to a track or pass their threshold.

    If `frames` raises `InputError`, the frames before it are yielded first.

    Args:
        frames: with their boxes down to `LOW_SCORE_FRACTION` of the (K,) `thresholds`.
        name: the video's, for warnings.
    """
    camera, tracker, pending = CameraMotion(), Tracker(thresholds), deque[_PendingFrame]()
    frame_count = confident_count = untracked_count = 0

    def pop_frame() -> TrackedFrame:
        nonlocal confident_count, untracked_count
        ids_by_key = {k: id_ for item in pending for k, id_ in item.update.ids_by_key.items()}
        frame, detections, update = pending.popleft()
        ids = np.array([ids_by_key.get(key, 0) for key in update.keys.tolist()], int)
        is_confident = detections.scores >= thresholds[detections.labels]
        confident_count += is_confident.sum()
        untracked_count += (is_confident & (ids == 0)).sum()
        detections = replace(detections, columns=detections.columns | {"track_id": ids})
        return TrackedFrame(frame, detections[is_confident | (ids > 0)], update.ended_ids)

    error = None
    try:
        for frame, detections in frames:
            step = camera.update(frame.pixels, detections.corners.astype(float))
            height, width = frame.pixels.shape[:2]
            update = tracker.update(detections, frame.time, step, (width, height))
            detections = _add_frame_info(detections, frame, camera.to_first_frame)
            pending.append(_PendingFrame(frame, detections, update))
            frame_count += 1
            if len(pending) > _DELAY:
                yield pop_frame()
    except InputError as caught:
        error = caught
    while pending:
        yield pop_frame()
    if camera.failure_count:
        logger.warning(
            f"{name}: the camera motion is unknown in {camera.failure_count} of {frame_count} "
            "frames, because of a cut or a background without texture; it is taken as 0 there"
        )
    if untracked_count > _MAX_UNTRACKED_FRACTION * confident_count:
        logger.warning(
            f"{name}: {untracked_count} of {confident_count} boxes have no track and no count; "
            "if the frames are too few or too far apart, lower --frame-stride or use --no-track"
        )
    if error:
        raise error
