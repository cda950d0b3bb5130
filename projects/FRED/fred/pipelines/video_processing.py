"""The work for one video of a command: resuming it, or running it and saving its record."""

from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from fred.imagery.sources import RemoteSource
from fred.imagery.vector_layers import PolygonLayer
from fred.imagery.video import Video
from fred.inference.auto_scale import replace_scales
from fred.inference.detector import Detector
from fred.inference.model_paths import compute_file_digest
from fred.inference.scale_selection import choose_video_scale, describe_scale
from fred.outputs.records import SceneRecord, save_record
from fred.outputs.settings import Settings
from fred.outputs.store import Store
from fred.structures.detections import Detections

from .scene_processing import OpenOutput, Progress, SceneTask
from .summary import Summary
from .video import VideoJob, VideoOptions
from .video_tables import TRACK_TABLE


def _compute_video_key(source: Path | RemoteSource, video: Video) -> str:
    """Return a string that changes with the content of `video`, which was opened from `source`."""
    if not isinstance(source, Path):
        return compute_file_digest(video.path)
    status = source.stat()
    return f"{status.st_size} {status.st_mtime_ns}"


@dataclass
class VideoProcessor:
    """The settings that all videos of a command share."""

    settings: Settings
    store: Store
    video_options: VideoOptions
    zones: PolygonLayer | None

    def process_video(
        self, detector: Detector, task: SceneTask, open_output: OpenOutput, progress: Progress
    ) -> Summary:
        """Track in a video or resume it, and write its files and its record."""
        source, record, formats = task.item.files[0], task.record, list(task.entries)
        summary, options = Summary(edited=task.list_edited_files(formats)), self.settings.options
        track, frame_stride, lines = self.video_options
        with Video(source, frame_stride) as video, ExitStack() as stack:
            cache_key = self.settings.compute_video_cache_key(
                _compute_video_key(source, video), *self.video_options, self.zones
            )
            is_resumed = record is not None and record.cache_key == cache_key
            pending = task.find_pending_formats(formats, cache_key if is_resumed else None)
            if record is not None and is_resumed and not pending:
                summary.skipped += 1
                summary.boxes.update(record.video_tables.get(TRACK_TABLE, {}).get("class", ()))
                return summary
            paths = {key: stack.enter_context(open_output(key, cache_key)) for key in pending}
            choice = choose_video_scale(detector, video, options)
            summary.scales[describe_scale(detector, choice, options, None)] += 1
            job = VideoJob(
                detector, video, replace_scales(options, choice), track, self.zones, lines
            )
            result = job.run(paths.get("csv"), paths.get("png"), progress)
        summary.boxes = result.class_counts
        if result.error:
            message = f"{result.error}; the results contain only the decoded frames"
            summary.failures.append(task.item.make_failure(message))
        else:
            summary.done = summary.videos = 1
        # The boxes are in the video's table, not in its record. A failed video is not resumed.
        record = SceneRecord("" if result.error else cache_key, Detections.join([], []), {})
        record.video_tables = result.tables
        save_record(self.store, task.name, record)
        return summary
