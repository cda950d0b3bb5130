"""Runs a detector over images and videos, into a directory that can be extended or resumed."""

import functools
import itertools
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from tqdm import tqdm

from fred.imagery.file_states import compute_state_key, list_scene_files
from fred.imagery.scene import Scene
from fred.imagery.sources import RemoteSource
from fred.imagery.vector_layers import PolygonLayer
from fred.inference.auto_scale import ScaleChoice
from fred.inference.detector import Detector
from fred.inference.scale_selection import (
    choose_file_scales,
    map_file_scales,
)
from fred.inference.workers import is_worker_process, map_images
from fred.outputs.dota import get_task_file_name
from fred.outputs.formats import SCENE_FORMATS
from fred.outputs.records import load_record, reserve_names, save_record
from fred.outputs.settings import Settings
from fred.outputs.store import FileState, Store
from fred.structures.model_info import ModelInfo
from fred.utils.errors import InputError

from .combined_files import COMBINED_FORMATS, CombinedFiles, read_previous_zones, write_class_names
from .inputs import Input, SceneSource
from .scene_processing import Progress, SceneOutcome, SceneProcessor, SceneTask, open_sources
from .scene_selection import SceneSelector
from .summary import Summary
from .video import VideoOptions
from .video_processing import VideoProcessor
from .video_tables import VIDEO_TABLES, write_video_tables

if TYPE_CHECKING:
    from .cluster import Cluster

logger = logging.getLogger(__name__)

FORMATS = [*SCENE_FORMATS, *COMBINED_FORMATS]
_DEFAULT_FORMATS = "geojson", "csv", "png"  # Each scene gets some of these.
_BAR_FORMAT = "{l_bar}{bar}| {n:.1f}/{total} images [{elapsed}<{remaining}]"
_REQUEST_THREADS = 16  # for the ETags of finished remote scenes

type _NamedInput = tuple[Input, str]  # with the stem of its output files
type _OutputFiles = dict[str, tuple[str, str]]  # the file name and the store's owner, by format


class ProcessGroup(NamedTuple):
    """The processes that run one job, each on its shard of the inputs."""

    rank: int = 0
    world_size: int = 1
    # None if the ranks cannot communicate, so that each reports on its own shard.
    all_gather: Callable[[Any], list[Any]] | None = None

    @property
    def is_main(self) -> bool:
        return self.rank == 0 or self.all_gather is None


class ModelSummary(NamedTuple):
    """What a job needs of its model, which a cluster's client does not load."""

    info: ModelInfo
    precision: str
    counted_classes: list[str]


def summarize_model(detector: Detector, _: None, options: Mapping[str, Any]) -> ModelSummary:
    detector.check(**options)  # An invalid option fails once, not once per image.
    labels = detector.get_class_ids(options.get("classes") or detector.class_names)
    counted_classes = list(dict.fromkeys(detector.class_names[label] for label in labels))
    return ModelSummary(detector.info, detector.backend.precision, counted_classes)


@dataclass
class BatchJob:
    """Runs a detector, or the detectors of a cluster, over inputs.

    Args:
        formats: from `FORMATS`. The default is GeoJSON with a georeference, else CSV and PNG.
            A georeferenced drone photo gets all three.
        resume: skip scenes that were finished with this model, these options and these pixels.
        zones: also count the objects in each polygon of this layer.
    """

    runner: "Detector | Cluster"
    model: ModelSummary
    settings: Settings
    store: Store
    formats: Sequence[str]
    resume: bool = False
    zones: PolygonLayer | None = None
    video_options: VideoOptions = field(default_factory=VideoOptions)
    _scale_choices: dict[Path, ScaleChoice] = field(default_factory=dict, init=False)

    def run(self, inputs: Sequence[Input], group: ProcessGroup) -> Summary:
        """Process this rank's shard of `inputs`, and return the summary of all connected ranks."""
        self._check_inputs_and_outputs(inputs)

        def is_available(index: int, name: str) -> bool:
            if inputs[index].is_video and f"{name}.csv".casefold() in VIDEO_TABLES:
                return False
            files = _get_output_files(inputs[index], name, self.formats or _DEFAULT_FORMATS)
            return all(self.store.get_entry(*f).state != FileState.FOREIGN for f in files.values())

        keys, stems = [item.key for item in inputs], [item.stem for item in inputs]
        named = list(zip(inputs, reserve_names(self.store, keys, stems, is_available), strict=True))
        shard = named[group.rank :: group.world_size]
        if group.world_size > 1 and group.all_gather is None:
            ranks = f"RANK={group.rank} of WORLD_SIZE={group.world_size}"
            logger.info(f"{ranks}: this process takes {len(shard)} of the {len(named)} input(s)")
        total = self._process_shard(shard, inputs, group.is_main)
        if group.all_gather is not None:
            summaries, total, shard = group.all_gather(total), Summary(), named
            for summary in summaries:
                total.add(summary)
        scene_names = [name for item, name in shard if not item.is_video]
        if group.is_main and scene_names:
            self._update_combined_files(scene_names, total)
        if group.is_main and len(scene_names) < len(shard):
            write_video_tables(self.store)
        return total

    def _check_inputs_and_outputs(self, inputs: Sequence[Input]) -> None:
        """Raise `InputError` before detection if the job cannot finish."""
        videos, lines = [item.source for item in inputs if item.is_video], self.video_options.lines
        if not videos and (lines or self.video_options.frame_stride != 1):
            raise InputError("--lines and --frame-stride require a video, but no input is one")
        for video in videos:
            if not isinstance(self.runner, Detector):
                raise InputError(f"{video}: --scheduler does not apply to a video")
            if self.settings.aoi is not None:
                raise InputError(f"{video}: --aoi does not apply to a video; use --zones")
            if (self.zones or lines) and not self.video_options.track:
                raise InputError(f"{video}: --zones and --lines count tracks; omit --no-track")
            if self.formats and not {"csv", "table", "png"} & set(self.formats):
                raise InputError(f"{video}: the formats of a video are csv and png (its frames)")
        if "yolo" in self.formats:
            write_class_names(self.store, self.model.info.class_names)
        if "dota" in self.formats:
            for name in self.model.info.class_names:
                self.store.require_writable(get_task_file_name(name))

    def _update_combined_files(self, scene_names: Sequence[str], total: Summary) -> None:
        selector = SceneSelector(self.store, self.settings, self._open_sources, self.zones)
        succeeded = dict.fromkeys(scene_names, True) | dict.fromkeys(total.failed_names, False)
        class_names = self.model.info.class_names
        files = CombinedFiles(selector, self.formats, class_names, self.model.counted_classes)
        files.update(succeeded, has_new_results=total.done > 0)

    def _process_shard(
        self, shard: Sequence[_NamedInput], inputs: Sequence[Input], show_bar: bool
    ) -> Summary:
        summary = Summary()
        disable = None if show_bar else True  # With None, the bar is shown only on a terminal.
        with tqdm(total=len(shard), disable=disable, bar_format=_BAR_FORMAT) as bar:

            def update_progress(completed: int, total: int) -> None:
                if completed < total and not is_worker_process():
                    bar.update(int(bar.n) + completed / total - bar.n)

            results = self._iterate_results(shard, inputs, update_progress)
            for completed, result in enumerate(results, 1):
                summary.add(result)
                bar.n = completed
                bar.update(0)
        return summary

    def _iterate_results(
        self, shard: Sequence[_NamedInput], inputs: Sequence[Input], progress: Progress
    ) -> Iterator[Summary]:
        """Yield a summary for each input of `shard`, in any order."""
        pending, probed, unprobed_keys = [], [], set()
        for (item, name), finished in zip(shard, self._check_finished(shard), strict=True):
            if finished is None:
                pending.append((item, name))
            elif finished.is_probed:
                probed.append(((item, name), finished.summary))
            else:
                unprobed_keys.add(item.key)
                yield finished.summary
        # The files of a directory share a scale, which may change when files are added.
        directories = {path.parent for item, _ in pending if (path := _get_local_image(item))}
        for named_input, summary in probed:
            if (path := _get_local_image(named_input[0])) and path.parent in directories:
                pending.append(named_input)
            else:
                yield summary
        # Every rank probes the same files, so the scales do not depend on the number of ranks.
        images = (_get_local_image(item) for item in inputs if item.key not in unprobed_keys)
        paths = (path for path in images if path and path.parent in directories)
        runner, options = self.runner, self.settings.options
        if isinstance(runner, Detector):
            self._scale_choices = choose_file_scales(runner, paths, options)
            process_input = functools.partial(self._process_input, runner, progress)
            yield from map_images(process_input, pending, self._read_image_size, runner)
        elif pending:
            self._scale_choices = map_file_scales(runner.map_calls, self.model.info, paths, options)
            tasks = itertools.starmap(self._build_task, pending)
            for result in runner.run_scenes(self._processor, tasks, progress):
                yield self._save_cluster_result(*result)

    def _check_finished(self, shard: Sequence[_NamedInput]) -> Iterator["_Finished | None"]:
        """Yield the result of `_find_finished` for each input, making requests concurrently."""
        with ThreadPoolExecutor(_REQUEST_THREADS) as pool:
            for batch in itertools.batched(shard, 16 * _REQUEST_THREADS):
                is_remote = self.resume and isinstance(batch[0][0].files[0], RemoteSource)
                yield from (pool.map if is_remote else map)(self._find_finished, batch)

    def _find_finished(self, named_input: _NamedInput) -> "_Finished | None":
        """Return the summary of a scene that `--resume` can skip without opening it."""
        item, name = named_input
        if not self.resume or item.is_video:
            return None
        task = self._build_task(item, name)
        if (record := task.record) is None or (state := record.resume_state) is None:
            return None
        formats = self.formats or state.default_formats
        is_finished = (
            self._processor.is_current(record, item)
            and not task.find_pending_formats(formats, record.cache_key)
            and state.state_key == compute_state_key(list_scene_files(item.files))
        )
        outcome = SceneOutcome(record, formats, state.scale_description)
        return (
            _Finished(self._save_outcome(task, outcome), state.is_probed) if is_finished else None
        )

    def _open_sources(self, sources: Sequence[SceneSource]) -> Scene:
        return open_sources(sources, self.model.info, self.settings.options)

    def _read_image_size(self, named_input: _NamedInput) -> tuple[int, int]:
        """Return the size of a local image, or (0, 0), which keeps other inputs out of workers."""
        item, _ = named_input
        if isinstance(item.files[0], Path) and not item.is_video:
            # `_process_input` reports a failure later.
            with suppress(InputError), self._open_sources(item.sources) as scene:
                return scene.size
        return 0, 0

    @functools.cached_property
    def _processor(self) -> SceneProcessor:
        directory, zones = self.store.directory.resolve(), self.zones
        counted_zones = zones or read_previous_zones(self.store)
        return SceneProcessor(self.settings, directory, self.formats, zones, counted_zones)

    def _build_task(self, item: Input, name: str) -> SceneTask:
        files = _get_output_files(item, name, self.formats or _DEFAULT_FORMATS)
        entries = {format_name: self.store.find_entry(*file) for format_name, file in files.items()}
        record = load_record(self.store.directory, name) if self.resume else None
        path = _get_local_image(item) if self._scale_choices else None
        choice = self._scale_choices.pop(path, None) if path else None
        return SceneTask(item, name, _get_image_name(item, name), entries, record, choice)

    def _open_output(self, task: SceneTask, format_name: str, cache_key: str) -> Any:
        file = _get_output_files(task.item, task.name, [format_name])[format_name]
        return self.store.open_output(*file, cache_key)

    def _process_input(
        self, detector: Detector, progress: Progress, named_input: _NamedInput
    ) -> Summary:
        task = self._build_task(*named_input)
        open_output = functools.partial(self._open_output, task)
        try:
            if task.item.is_video:
                videos = VideoProcessor(self.settings, self.store, self.video_options, self.zones)
                return videos.process_video(detector, task, open_output, progress)
            outcome = self._processor.process_scene(detector, task, open_output, progress)
        except InputError as error:
            return _summarize_failure(task, str(error))
        assert isinstance(outcome, SceneOutcome)
        return self._save_outcome(task, outcome)

    def _save_cluster_result(
        self, task: SceneTask, outcome: SceneOutcome | str, files: Mapping[str, bytes]
    ) -> Summary:
        if isinstance(outcome, str):
            if outcome.endswith("no such file"):
                outcome += " on the worker, which must see a local input at the same path"
            return _summarize_failure(task, outcome)
        for warning in outcome.warnings:
            logger.warning(warning)
        for format_name, data in files.items():
            with self._open_output(task, format_name, outcome.record.cache_key) as path:
                path.write_bytes(data)
        return self._save_outcome(task, outcome)

    def _save_outcome(self, task: SceneTask, outcome: SceneOutcome) -> Summary:
        if outcome.is_record_changed:
            save_record(self.store, task.name, outcome.record)
        summary = Summary(skipped=1) if outcome.is_resumed else Summary(done=1)
        summary.scales[outcome.scale_description] += 1
        summary.boxes.update(outcome.record.detections.names)
        summary.dates.update(filter(None, [outcome.record.date]))
        summary.edited = task.list_edited_files(outcome.formats)
        has_layers = not {"geojson", "gpkg", "geoparquet"}.isdisjoint(outcome.formats)
        summary.in_pixels = int(has_layers and "longitude" not in outcome.record.table)
        return summary


class _Finished(NamedTuple):
    summary: Summary
    is_probed: bool


def _summarize_failure(task: SceneTask, message: str) -> Summary:
    return Summary(failures=[task.item.make_failure(message)], failed_names=[task.name])


def _get_local_image(item: Input) -> Path | None:
    """Return the absolute path of an input that may share the scale of its directory."""
    is_image = not (item.is_video or item.merged_sources or item.datetime)
    return item.source.absolute() if is_image and isinstance(item.source, Path) else None


def _get_image_name(item: Input, name: str) -> str:
    """Return the value of the column "image" in the combined files."""
    if item.datetime:
        return name
    if len(item.sources) > 1:
        return f"{item.source} and {len(item.sources) - 1} more"
    # The name of a remote scene omits its query, so it may not be unique.
    return str(item.source) if item.merged_sources or isinstance(item.source, Path) else item.key


def _get_output_files(item: Input, name: str, formats: Sequence[str]) -> _OutputFiles:
    suffixes = {key: SCENE_FORMATS[key].suffix for key in formats if key in SCENE_FORMATS}
    if item.is_video:
        suffixes = {"csv": ".csv"} if "csv" in formats or "table" in formats else {}
        if "png" in formats:
            suffixes["png"] = ".boxes.mp4"
    elif "png" in suffixes and Path(item.key).name == item.key:
        suffixes["png"] = ".boxes.png"  # The image itself is in the output directory.
    return {key: (name + suffix, f"{key} {item.key}") for key, suffix in suffixes.items()}
