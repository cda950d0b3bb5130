"""Drawing of tracks on video frames: IDs and trails, and the lines and zones that count them."""

from collections import deque

import cv2
import numpy as np
import shapely
from PIL import ImageColor

from fred.structures.detections import Detections
from fred.structures.homography import apply_homography

from .boxes import draw_boxes, draw_lines, get_class_colors

_TRAIL_SECONDS = 2.0
_WHITE, _BLACK = (255, 255, 255), (0, 0, 0)


class TrackPainter:
    """Draws the successive frames of a video. Trails stay on the ground when the camera moves.

    Args:
        shapes: (N,) Shapely lines and polygons in the pixels of the first frame.
    """

    def __init__(self, shapes: np.ndarray) -> None:
        borders = [shape.boundary if shape.area else shape for shape in shapes]
        self._paths = [shapely.get_coordinates(part) for part in shapely.get_parts(borders)]
        self._trails: dict[int, deque[tuple[float, float, float]]] = {}  # time, x and y

    def _update_trails(self, ids: list[int], centers: np.ndarray, time: float) -> None:
        for track_id, (x, y) in zip(ids, centers.tolist(), strict=True):
            self._trails.setdefault(track_id, deque()).append((time, x, y))
        for track_id, trail in list(self._trails.items()):
            while trail and trail[0][0] < time - _TRAIL_SECONDS:
                trail.popleft()
            if not trail:
                del self._trails[track_id]

    def draw_frame(self, pixels: np.ndarray, detections: Detections) -> np.ndarray:
        """Return a copy of (H, W, 3) RGB `pixels` with `detections`, and their tracks."""
        frame, track_ids = detections.frame, detections.track_ids
        assert frame is not None and track_ids is not None
        image = draw_boxes(pixels, detections, captions=False)
        detections, ids = detections[track_ids > 0], track_ids[track_ids > 0].tolist()
        centers = detections.corners.mean(1)
        self._update_trails(ids, apply_homography(frame.to_first_frame, centers), frame.time)
        from_first_frame = np.linalg.inv(frame.to_first_frame)
        draw_lines(image, [apply_homography(from_first_frame, p) for p in self._paths], _WHITE)
        colors = list(map(ImageColor.getrgb, get_class_colors(len(detections.class_names))))
        for track_id, label in zip(ids, detections.labels, strict=True):
            trail = np.array(self._trails[track_id])[:, 1:]
            draw_lines(image, [apply_homography(from_first_frame, trail)], colors[label])
        font, font_scale = cv2.FONT_HERSHEY_SIMPLEX, max(max(image.shape[:2]) / 3200, 0.35)
        for track_id, label, (x, y) in zip(ids, detections.labels, centers.tolist(), strict=True):
            (width, height), _ = cv2.getTextSize(str(track_id), font, font_scale, 1)
            left, bottom = round(x - width / 2), round(y + height / 2)
            corners = (left - 1, bottom - height), (left + width, bottom + 1)
            cv2.rectangle(image, *corners, _BLACK, cv2.FILLED)
            origin = left, bottom
            cv2.putText(
                image, str(track_id), origin, font, font_scale, colors[label], 1, cv2.LINE_AA
            )
        return image
