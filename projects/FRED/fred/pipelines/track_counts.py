"""Summaries of tracks: a row for each object, and counts by zone and by line.

Positions are box centers in the pixels of the first frame. Only unfinished tracks keep any state.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import shapely

from fred.geometry import compute_long_axes
from fred.inference.tracking.tracker import find_truncated_boxes
from fred.structures.detections import Detections
from fred.structures.features import Columns
from fred.structures.homography import apply_homography

_MAX_SIZE_SAMPLES = 128
_PATH_INTERVAL = 0.5  # seconds between the vertices of a path; shorter steps would add up jitter
_MIN_PATH_STEP = 0.1  # in lengths of the object
_LINE_MARGIN = 0.25  # in lengths; a crossing counts once the center is this far from the line
_CENTER_OFFSET = (1e-6, 1.7e-6)  # pixels, so that no center lies exactly on a border


def find_crossings(starts: np.ndarray, ends: np.ndarray, vertices: np.ndarray) -> np.ndarray:
    """Return the (N,) net crossings of the steps from (N, 2) `starts` to `ends` over a line.

    A crossing counts 1 from the left to the right of the (K, 2) `vertices` on screen, and else -1.
    """

    def is_right(origins: np.ndarray, tips: np.ndarray, points: np.ndarray) -> np.ndarray:
        u, v = tips - origins, points - origins
        return u[..., 0] * v[..., 1] > u[..., 1] * v[..., 0]

    a, b, starts, ends = vertices[:-1], vertices[1:], starts[:, None], ends[:, None]
    is_between = is_right(starts, ends, a) != is_right(starts, ends, b)  # (N, K - 1)
    return (is_between * (is_right(a, b, ends).astype(int) - is_right(a, b, starts))).sum(1)


@dataclass
class _Track:
    """The running summary of one track."""

    first_frame: int
    first_time: float
    start: list[float]  # x and y
    position: list[float]
    path_end: tuple[float, list[float]]  # the time and position of the path's last vertex
    last_frame: int = 0
    last_time: float = 0
    box_count: int = 0
    score_sum: float = 0
    path_length: float = 0
    has_moved: bool = False  # by half of its length
    votes: Counter[int] = field(default_factory=Counter)  # by label
    sizes: list[tuple[float, float, bool]] = field(default_factory=list)  # and if truncated
    size_stride: int = 1
    zones: set[int] = field(default_factory=set)
    pending_crossings: Counter[int] = field(default_factory=Counter)  # net, by line
    crossings: Counter[tuple[int, int]] = field(default_factory=Counter)  # by line and direction

    def add_size(self, length: float, width: float, is_truncated: bool) -> None:
        """Keep an evenly spaced sample of bounded size."""
        if self.box_count % self.size_stride == 0:
            self.sizes.append((length, width, is_truncated))
        if len(self.sizes) > _MAX_SIZE_SAMPLES:
            self.sizes, self.size_stride = self.sizes[::2], 2 * self.size_stride

    def extend_path(self, min_step: float) -> None:
        if (step := math.dist(self.position, self.path_end[1])) > min_step:
            self.path_length += step
            self.path_end = self.last_time, self.position

    def commit_crossings(self, line: int) -> None:
        if net_count := self.pending_crossings.pop(line):
            self.crossings[line, int(net_count < 0)] += abs(net_count)


class TrackCounter:
    """Summarizes the tracked boxes of successive frames.

    Args:
        gsd: meters per pixel of the first frame, if known.
        zones, lines: (Z,) Shapely polygons and (L,) line strings.

    Attributes:
        zone_counts: (Z, K) tracks by class that had their center in each zone.
        line_counts: (L, 2, K) crossings by class: from left to right of each line, then back.
    """

    def __init__(
        self, class_names: Sequence[str], gsd: float | None, zones: np.ndarray, lines: np.ndarray
    ) -> None:
        self._class_names, self._gsd = class_names, gsd
        self._zones, self._lines = shapely.STRtree(zones), lines
        self._line_vertices = [shapely.get_coordinates(line) for line in lines]
        self._tracks: dict[int, _Track] = {}
        self._rows: list[tuple[Any, ...]] = []
        self.zone_counts = np.zeros((len(zones), len(class_names)), int)
        self.line_counts = np.zeros((len(lines), 2, len(class_names)), int)

    def add_frame(self, detections: Detections, ended_ids: Iterable[int] = ()) -> None:
        """Add the boxes of a `TrackedFrame`, and finish the tracks of its `ended_ids`."""
        frame, ids, size = detections.frame, detections.track_ids, detections.source_info.size
        assert frame is not None and ids is not None and size is not None
        corners = apply_homography(frame.to_first_frame, detections.corners.astype(float))
        centers, (_, lengths, widths) = corners.mean(1) + _CENTER_OFFSET, compute_long_axes(corners)
        is_truncated = find_truncated_boxes(detections.corners, size)
        tracks, previous_centers = [], []
        columns = ids, detections.labels, detections.scores, lengths, widths, is_truncated, centers
        for row in zip(*(values.tolist() for values in columns), strict=True):
            track_id, label, score, length, width, truncated, center = row
            if (track := self._tracks.get(track_id)) is None:
                track = _Track(frame.number, frame.time, center, center, (frame.time, center))
                self._tracks[track_id] = track
            previous_centers.append(track.position)
            track.position = center
            track.last_frame, track.last_time = frame.number, frame.time
            # Part of a truck can look like a car.
            track.votes[label] += score * (0.2 if truncated else 1)
            track.add_size(length, width, truncated)
            track.box_count += 1
            track.score_sum += score
            track.has_moved = track.has_moved or math.dist(center, track.start) > length / 2
            if frame.time - track.path_end[0] >= _PATH_INTERVAL:
                track.extend_path(_MIN_PATH_STEP * length)
            tracks.append(track)
        for index, zone in self._zones.query(shapely.points(centers), "within").T.tolist():
            tracks[index].zones.add(zone)
        self._count_crossings(tracks, np.reshape(previous_centers, (-1, 2)), centers, lengths)
        for track_id in ended_ids:
            self._finish_track(track_id)

    def _count_crossings(
        self, tracks: list[_Track], starts: np.ndarray, ends: np.ndarray, lengths: np.ndarray
    ) -> None:
        """Count with hysteresis, so that a vehicle that waits on a line crosses it only once."""
        for line, vertices in enumerate(self._line_vertices):
            crossings = find_crossings(starts, ends, vertices)
            for index in np.flatnonzero(crossings):
                tracks[index].pending_crossings[line] += int(crossings[index])
        for track, center, length in zip(tracks, ends, lengths, strict=True):
            for line in list(track.pending_crossings):
                if self._lines[line].distance(shapely.Point(center)) > _LINE_MARGIN * length:
                    track.commit_crossings(line)

    def _finish_track(self, track_id: int) -> None:
        if (track := self._tracks.pop(track_id, None)) is None:
            return
        label = track.votes.most_common(1)[0][0]
        self.zone_counts[list(track.zones), label] += 1
        for line in list(track.pending_crossings):
            track.commit_crossings(line)
        for (line, direction), count in track.crossings.items():
            self.line_counts[line, direction, label] += count * track.has_moved
        sizes = np.array(track.sizes)
        complete = sizes[sizes[:, 2] == 0]
        length, width, _ = np.median(complete if len(complete) else sizes, axis=0)
        track.extend_path(0)
        duration = track.last_time - track.first_time
        speed = track.path_length * track.has_moved / duration if duration else np.nan
        frames = track.first_frame, track.last_frame, track.first_time, track.last_time
        score = track.score_sum / track.box_count
        positions = *track.start, *track.position
        self._rows.append((track_id, label, score, *frames, length, width, *positions, speed))

    def finish(self) -> Columns:
        """Finish all tracks, and return a row for each, sorted by ID."""
        for track_id in list(self._tracks):
            self._finish_track(track_id)
        values = np.reshape(sorted(self._rows), (-1, 14)).T
        unit, factor = ("m", self._gsd) if self._gsd else ("px", 1)
        columns = {
            "track_id": values[0].astype(int),
            "class": np.array(self._class_names, object)[values[1].astype(int)],
            "score": values[2].round(5),
            "first_frame": values[3].astype(int),
            "last_frame": values[4].astype(int),
            "first_time": values[5].round(4),
            "last_time": values[6].round(4),
            f"length_{unit}": (values[7] * factor).round(3),
            f"width_{unit}": (values[8] * factor).round(3),
        }
        columns |= zip(
            ("first_x", "first_y", "last_x", "last_y"), values[9:13].round(1), strict=True
        )
        return columns | ({"speed_m_s": (values[13] * factor).round(2)} if self._gsd else {})
