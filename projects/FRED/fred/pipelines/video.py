"""Detection and tracking in a video, written frame by frame as a table and an annotated video."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fred.imagery.line_layers import LineLayer
from fred.imagery.vector_layers import PolygonLayer
from fred.imagery.video import Frame, Video
from fred.inference.detector import Detector
from fred.inference.tracking.video_tracks import TrackedFrame
from fred.inference.video_detection import detect_in_video, track_video
from fred.outputs.tables import build_box_table, open_table
from fred.outputs.video_writer import open_video_writer
from fred.structures.detections import Detections
from fred.structures.features import Columns
from fred.utils.errors import InputError
from fred.visualization.boxes import draw_boxes
from fred.visualization.tracks import TrackPainter

from .track_counts import TrackCounter
from .video_tables import LINE_TABLE, TRACK_TABLE, build_line_table, build_zone_table
from .zonal_counts import ZONE_TABLE


class VideoOptions(NamedTuple):
    """The options of `fred detect` that apply only to videos."""

    track: bool = True
    frame_stride: int = 1
    lines: LineLayer | None = None


@dataclass
class VideoResult:
    class_counts: Counter[str] = field(default_factory=Counter)  # of tracks, or else of boxes
    tables: dict[str, Columns] = field(default_factory=dict)  # by file name
    error: InputError | None = None  # if truncated or damaged; the decoded frames have results


def _build_frame_table(frame: Frame, detections: Detections) -> Columns:
    """Return a row for each box. `track_id` is the last column, and is empty without a track."""
    table = build_box_table(detections, frame=frame.number, time=round(frame.time, 4))
    if (ids := table.pop("track_id", None)) is not None:
        table["track_id"] = np.where(ids > 0, ids.astype(object), np.array(None))
    return table


@dataclass
class VideoJob:
    """Runs a detector over one video.

    Args:
        options: for `Detector.__call__`.
        zones, lines: layers in the pixels of the first frame.
    """

    detector: Detector
    video: Video
    options: dict[str, Any]
    track: bool = True
    zones: PolygonLayer | None = None
    lines: LineLayer | None = None

    def run(
        self,
        table_path: Path | None,
        video_path: Path | None,
        report_progress: Callable[[int, int], None],
    ) -> VideoResult:
        """Process all frames, and write the table and the annotated video if they have a path."""
        frames, result = self._iter_frames(), VideoResult()
        item = next(frames)
        size = item.frame.pixels.shape[1], item.frame.pixels.shape[0]
        zones, lines = (
            layer.get_pixel_shapes(size) if layer else np.zeros(0, object)
            for layer in (self.zones, self.lines)
        )
        counter = TrackCounter(self.detector.class_names, self.options.get("gsd"), zones, lines)
        painter = TrackPainter(np.concatenate([zones, lines]))
        draw_frame = painter.draw_frame if self.track else draw_boxes
        frames = itertools.chain(iter([item]), frames)
        with (
            open_table(table_path) if table_path else nullcontext() as write_rows,
            open_video_writer(video_path, self.video)
            if video_path
            else nullcontext() as write_frame,
        ):
            try:
                for item in frames:
                    frame, detections = item.frame, item.detections
                    if self.track:
                        counter.add_frame(item.tracked, item.ended_ids)
                    else:
                        result.class_counts.update(detections.names)
                    if write_rows:
                        write_rows(_build_frame_table(frame, detections))
                    if write_frame:
                        write_frame(draw_frame(frame.pixels, detections), frame.time)
                    report_progress(frame.number + 1, self.video.frame_count)
            except InputError as error:
                result.error = error
        if self.track:
            result.tables = self._build_tables(counter, lines)
            result.class_counts.update(result.tables[TRACK_TABLE]["class"])
        return result

    def _iter_frames(self) -> Iterator[TrackedFrame]:
        if self.track:
            return track_video(self.detector, self.video, self.options)
        frames = detect_in_video(self.detector, self.video, self.options)
        return (TrackedFrame(frame, detections, []) for frame, detections in frames)

    def _build_tables(self, counter: TrackCounter, lines: np.ndarray) -> dict[str, Columns]:
        tables, all_names = {TRACK_TABLE: counter.finish()}, self.detector.class_names
        class_ids = self.detector.get_class_ids(self.options.get("classes") or all_names)
        class_ids = list(dict.fromkeys(class_ids))
        names = [all_names[index] for index in class_ids]
        if self.zones:
            counts = counter.zone_counts[:, class_ids]
            tables[ZONE_TABLE] = build_zone_table(self.zones, counts, names)
        if self.lines:
            counts = counter.line_counts[..., class_ids]
            tables[LINE_TABLE] = build_line_table(self.lines, lines, counts, names)
        return tables
