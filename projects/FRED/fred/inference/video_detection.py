"""Runs a `Detector` on each frame of a video, with or without tracking."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from fred.imagery.video import Frame, Video
from fred.structures.detections import Detections

from .source_info import build_source_info
from .tracking.tracker import LOW_SCORE_FRACTION
from .tracking.video_tracks import TrackedFrame, track_frames

if TYPE_CHECKING:
    from .detector import Detector


def detect_in_video(
    detector: "Detector", video: Video, options: Mapping[str, Any]
) -> Iterator[tuple[Frame, Detections]]:
    """Yield each frame with its boxes. `options` are those of `Detector.__call__`."""
    logged_warnings: set[str] = set()
    for frame in video:
        with detector.open(frame.pixels, options.get("bands")) as scene:
            scene.name, scene.logged_warnings = video.name, logged_warnings
            detections = detector(scene, **options)
            scene.name = "the frame"  # The video's file cannot be opened as an image.
            detections.source_info = build_source_info(scene, frame.pixels, options.get("gsd"))
        yield frame, detections


def track_video(
    detector: "Detector", video: Video, options: Mapping[str, Any]
) -> Iterator[TrackedFrame]:
    """Yield each frame with its tracked boxes. `options` are those of `Detector.__call__`."""
    thresholds = detector.get_thresholds(options.get("score"))
    min_scores = LOW_SCORE_FRACTION * thresholds
    class_ids = detector.get_class_ids(options.get("classes") or detector.class_names)
    frames = detect_in_video(
        detector, video, {**options, "score": float(min_scores[class_ids].min())}
    )
    candidates = ((f, boxes[boxes.scores >= min_scores[boxes.labels]]) for f, boxes in frames)
    return track_frames(candidates, thresholds, video.name)
