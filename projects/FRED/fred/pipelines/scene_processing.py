"""The work for one scene: detection, its record and the contents of its files.

It does not access the output directory, so it runs in the command's process or on another machine.
"""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from fred.imagery.file_states import compute_state_key, list_scene_files
from fred.imagery.images import open_mosaic, open_scene_with_camera
from fred.imagery.scene import CAMERA_METADATA, Scene
from fred.imagery.sources import RemoteSource, list_source_files
from fred.imagery.vector_layers import PolygonLayer
from fred.inference.auto_scale import ScaleChoice, replace_scales
from fred.inference.detector import Detector, select_scaling
from fred.inference.filters import get_aoi_shapes
from fred.inference.scale_selection import choose_scene_scale, describe_scale
from fred.inference.source_info import build_source_info
from fred.inference.tiled_inference import select_tiles
from fred.inference.tiles import Tile
from fred.outputs.formats import SCENE_FORMATS, SceneResult
from fred.outputs.migration import migrate_record
from fred.outputs.records import ResumeState, SceneRecord, compute_input_key, get_scene_key
from fred.outputs.settings import Settings, compute_zones_key
from fred.outputs.store import Entry
from fred.outputs.tables import build_box_table
from fred.structures.model_info import ModelInfo

from .inputs import Input, SceneSource

type Progress = Callable[[int, int], None]
# Takes a format name and the scene's cache key, and gives the path to write that file to.
type OpenOutput = Callable[[str, str], AbstractContextManager[Path]]


@dataclass
class SceneTask:
    """One scene, and what the output directory holds of it."""

    item: Input
    name: str  # the stem of its output files
    image: str  # the value of the column "image"
    entries: dict[str, Entry]  # its output files, by format
    record: SceneRecord | None = None  # with `--resume`, the result of an earlier run
    choice: ScaleChoice | None = None  # the scale, if it is already chosen
    split_key: str | None = None  # the cache key for which other workers ran `choice.cache`

    def find_pending_formats(self, formats: Sequence[str], cache_key: str | None) -> list[str]:
        """Return the formats to write: all except edited files and files with this `cache_key`."""
        entries = {name: entry for name, entry in self.entries.items() if name in formats}
        return [
            name
            for name, entry in entries.items()
            if entry.is_writable and (cache_key is None or entry.cache_key != cache_key)
        ]

    def list_edited_files(self, formats: Sequence[str]) -> list[Path]:
        return [e.path for name, e in self.entries.items() if name in formats and not e.is_writable]


@dataclass
class SceneOutcome:
    """The result of a `SceneTask`."""

    record: SceneRecord
    formats: Sequence[str]
    scale_description: str
    is_resumed: bool = True
    is_record_changed: bool = False
    warnings: list[str] = field(default_factory=list)  # logged by the process that ran the task


@dataclass
class SplitRequest:
    """The tiles of a large scene, which several workers are to run before it is processed again."""

    choice: ScaleChoice
    cache_key: str
    tiles: list[Tile]


def open_sources(
    sources: Sequence[SceneSource], info: ModelInfo, options: Mapping[str, Any]
) -> Scene:
    """Open one image or a mosaic, as a detector with this `info` and these `options` does."""
    scaling = select_scaling(info, options.get("bands"))
    if len(sources) > 1:
        scene = open_mosaic(sources, scaling)
    else:
        scene = open_scene_with_camera(sources[0], scaling)
    scene.correct_altitude(options.get("gsd"))
    return scene


def _get_default_formats(scene: Scene) -> list[str]:
    if scene.georeference is None:
        return ["csv", "png"]
    # A GIS cannot display a drone photo under its layer, so it also gets a visualization.
    return ["geojson", "csv", "png"] if scene.gsd_source == CAMERA_METADATA else ["geojson"]


@dataclass
class SceneProcessor:
    """The settings that all scenes of a command share. It can be pickled.

    Args:
        formats: the command's formats. By default, they depend on the scene.
        zones: the layer of `--zones`, with which each scene's CRS must be compatible.
        counted_zones: `zones`, or else the layer of the counts in the output directory.
    """

    settings: Settings
    output_directory: Path
    formats: Sequence[str]
    zones: PolygonLayer | None
    counted_zones: PolygonLayer | None

    @functools.cached_property
    def _zones_key(self) -> str | None:
        return compute_zones_key(self.counted_zones)

    def process_scene(
        self,
        detector: Detector,
        task: SceneTask,
        open_output: OpenOutput,
        progress: Progress | None = None,
        max_pixels: float = np.inf,
    ) -> SceneOutcome | SplitRequest:
        """Detect or resume a scene, and write its files.

        Args:
            max_pixels: return a `SplitRequest` if the tiles to run have more pixels than this.
        """
        options, item, record = self.settings.options, task.item, task.record
        files = list_scene_files(item.files)
        state_key = compute_state_key(files)  # If a file changes after this, the key is outdated.
        with open_sources(item.sources, detector.info, options) as scene:
            choice = task.choice or choose_scene_scale(detector, scene, options)
            scale = choice.scales[0] if choice.is_probed else 1.0
            source_keys = self._get_source_keys(item)
            input_key = compute_input_key(scene, item.datetime, source_keys)
            cache_key = self.settings.compute_cache_key(input_key, scale)
            if self.zones is not None:
                self.zones.intersect_grid(scene)  # Raises InputError if the CRSs are incompatible.
            is_changed = record is not None and migrate_record(record, scene, self.settings)
            is_resumed = record is not None and record.cache_key == cache_key
            if record is not None and is_resumed:
                record.detections.source_info = build_source_info(scene, None, options.get("gsd"))
            else:
                if max_pixels < np.inf:
                    tiles = self._list_pending_tiles(detector, scene, choice)
                    if sum(np.prod(tile.window.size) for tile in tiles) > max_pixels:
                        return SplitRequest(choice, cache_key, tiles)
                if task.split_key not in (None, cache_key):  # The raster has been replaced.
                    choice.cache.clear()
                detections = detector(scene, **replace_scales(options, choice), progress=progress)
                if item.datetime:
                    detections.columns["datetime"] = np.full(len(detections), item.datetime, object)
                table = build_box_table(detections, image=task.image)
                record = SceneRecord(cache_key, detections, table, datetime=item.datetime)

            default_formats, state = _get_default_formats(scene), None
            gsd_source = scene.gsd_source if scene.gsd else None
            description = describe_scale(detector, choice, options, gsd_source)
            if state_key and _includes_files(files, scene.files):
                is_automatic = options.get("scales") is None
                state = ResumeState(
                    state_key,
                    is_automatic,
                    choice.is_probed,
                    description,
                    default_formats,
                    self._zones_key,
                )
            is_changed |= not is_resumed or record.resume_state != state
            is_changed |= record.update_footprint(scene, self.counted_zones, self.settings.aoi)
            is_changed |= record.update_wgs84_corners(scene)
            record.settings, record.scale = self.settings.to_dict(), scale
            record.sources, record.resume_state = source_keys, state
            record.file_counts = [len(list_source_files(source)) for source in item.sources]

            formats = self.formats or default_formats
            result = SceneResult(record.detections, scene, task.name, self.output_directory)
            for name in task.find_pending_formats(formats, cache_key if is_resumed else None):
                with open_output(name, cache_key) as path:
                    SCENE_FORMATS[name].write(path, result)
        warnings = [f"{scene.name}: {warning}" for warning in sorted(scene.logged_warnings)]
        return SceneOutcome(record, formats, description, is_resumed, is_changed, warnings)

    def is_current(self, record: SceneRecord, item: Input) -> bool:
        """Return whether `record` is complete and has these settings, if its files are the same."""
        is_automatic = self.settings.options.get("scales") is None
        return (
            record.resume_state is not None
            and record.resume_state.is_scale_automatic == is_automatic
            and self._zones_key in (None, record.resume_state.zones_key)
            and not self.settings.find_differences(record.settings or {})
            and (record.datetime, record.sources) == (item.datetime, self._get_source_keys(item))
        )

    def _get_source_keys(self, item: Input) -> list[str]:
        """Return the keys of the files of `item`, or none if its key is that of its one file."""
        files = item.files if item.merged_sources or item.datetime else ()
        return [get_scene_key(file, self.output_directory) for file in files]

    def _list_pending_tiles(
        self, detector: Detector, scene: Scene, choice: ScaleChoice
    ) -> list[Tile]:
        options = self.settings.options
        layout = (options.get(key) for key in ("gsd", "tile_size", "overlap"))
        tiles = detector.plan_tiles(scene, choice.scales, *layout)
        if len(tiles) == 1:
            return []
        area = None if self.settings.aoi is None else get_aoi_shapes(self.settings.aoi, scene)
        return [tile for tile in select_tiles(scene, tiles, area) if tile not in choice.cache]


def _includes_files(files: Sequence[Path | RemoteSource], paths: Sequence[Path]) -> bool:
    """Return whether every one of `paths` is among `files`, under any name."""
    others = set(paths).difference(files)
    local_files = (file for file in files if isinstance(file, Path))
    return not others or {*map(os.path.realpath, others)} <= {*map(os.path.realpath, local_files)}
