"""`Detector`, which maps an image of any size to oriented boxes."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from fred.imagery.images import Source, open_mosaic, open_scene_with_camera
from fred.imagery.listing import expand_directories
from fred.imagery.memory_scenes import InputScene
from fred.imagery.resolution import (
    compute_resampling_factor,
    compute_working_size,
    is_too_coarse,
    snap_aspect,
)
from fred.imagery.scene import Scene
from fred.imagery.video import Video
from fred.inference.backends.factory import Backend, open_backend
from fred.structures.detections import DEFAULT_SCORE, Detections
from fred.structures.headings import compute_heading_columns
from fred.structures.model_info import ModelInfo
from fred.structures.pixel_scaling import Bands, PixelScaling
from fred.structures.sample import normalize_class_name
from fred.utils.errors import InputError

from .auto_scale import ScaleChoice, replace_scales
from .filters import Area, check_lengths, filter_by_center, filter_by_length, get_aoi_shapes
from .merge import merge_tiles, suppress_cross_class_duplicates
from .model_paths import resolve_model_path
from .scale_selection import choose_file_scales, choose_scene_scale, choose_video_scale
from .source_info import build_source_info, retain_source
from .tiled_inference import detect_in_tiles
from .tiles import Tile, plan_tiles
from .video_detection import track_video

MAX_TILE_SIZE = 8192
_MAX_GROUPED_FILES = 100_000


def _is_path(source: object) -> bool:
    return isinstance(source, Path)


def check_score(score: float | None) -> None:
    if score is not None and not 0 <= score <= 1:
        raise InputError(f"score must be from 0 to 1, got {score}")


def get_score_thresholds(info: ModelInfo, score: float | None = None) -> np.ndarray:
    """Return the (K,) per-class score thresholds: `score`, or the model's if it is None."""
    check_score(score)
    defaults = [info.thresholds.get(name, DEFAULT_SCORE) for name in info.class_names]
    return np.array(defaults if score is None else [score] * len(defaults), np.float32)


def select_scaling(info: ModelInfo, bands: Bands) -> PixelScaling:
    """Return the model's pixel scaling, with the user's `bands` if there are any."""
    # A model trained on "all" stores the indices of those bands.
    is_overridden = bands and not (bands == "all" and info.scaling.bands)
    return replace(info.scaling, bands=bands) if is_overridden else info.scaling


def _check_gsd(gsd: float | None) -> None:
    if gsd is not None and not 0 < gsd < math.inf:
        raise InputError(f"gsd must be above 0 meters per pixel, got {gsd}")


class Detector:
    """Runs a trained model on scenes of any size.

    Example:
        >>> detections = Detector.load("model.safetensors")("scene.tif")
        >>> detections.corners, detections.scores, detections.names
    """

    def __init__(self, backend: Backend) -> None:
        self.backend, self.info = backend, backend.info

    @classmethod
    def load(
        cls,
        path: str | Path | None = None,
        device: str = "auto",
        precision: str = "auto",
        runtime: str = "auto",
        threads: int | None = None,
    ) -> "Detector":
        """Load a model file, an exported graph or a run directory; by default the bundled model."""
        return cls(open_backend(resolve_model_path(path), device, precision, runtime, threads))

    @property
    def class_names(self) -> list[str]:
        return self.info.class_names

    def get_thresholds(self, score: float | None = None) -> np.ndarray:
        return get_score_thresholds(self.info, score)

    def compute_min_score(self, score: float | None, classes: Sequence[str] | None) -> float:
        """Return the lowest threshold of `classes`, with which the backend runs."""
        thresholds = self.get_thresholds(score)
        return float((thresholds[self.get_class_ids(classes)] if classes else thresholds).min())

    def get_class_ids(self, names: Iterable[str]) -> list[int]:
        names = [names] if isinstance(names, str) else list(names)
        ids = {normalize_class_name(name): index for index, name in enumerate(self.class_names)}
        if unknown := [name for name in names if normalize_class_name(name) not in ids]:
            known = ", ".join(self.class_names)
            raise InputError(f"the model has no class {unknown[0]!r}; it has {known}")
        return [ids[normalize_class_name(name)] for name in names]

    def open(self, source: Source | list[Source], bands: Bands = None) -> Scene:
        """Open an image with the model's pixel scaling. A list of rasters becomes one mosaic."""
        scaling = select_scaling(self.info, bands)
        if isinstance(source, list):
            return open_mosaic(source, scaling)
        return open_scene_with_camera(source, scaling)

    def check(self, **options: Any) -> None:
        """Raise `InputError` if these options of `__call__` are invalid for every image."""
        bands = options.get("bands")
        if bands and bands != "all":
            self._check_channels(f"bands={bands}", PixelScaling(bands).channels)
        _check_gsd(options.get("gsd"))
        blank = InputScene(np.zeros((1, 1, self.info.scaling.channels), np.uint8))
        # With an empty area of interest, the options are checked but the network does not run.
        dry_run = {"aoi": shapely.Polygon(), "gsd": self.info.gsd[0] if self.info.gsd else 1.0}
        self(blank, **options | dry_run)

    def __call__(
        self,
        source: Source | list[Source] | Scene,
        *,
        score: float | None = None,
        classes: Sequence[str] | None = None,
        agnostic_nms: bool = False,
        every_class: bool = False,
        scales: Sequence[float] | ScaleChoice | None = None,
        gsd: float | None = None,
        bands: Bands = None,
        aoi: Area | None = None,
        min_length: float | None = None,
        max_length: float | None = None,
        tile_size: int | None = None,
        overlap: int | None = None,
        progress: Callable[[int, int], None] | None = None,
    ) -> Detections:
        """Detect objects.

        Args:
            source: a path, a URL, an (H, W, C) array in RGB order, a Pillow image, the bytes of an
                image file, or a list of rasters.
            score: the minimum score. By default, the model's threshold for each class.
            classes: keep only the classes of these names.
            agnostic_nms: apply NMS across classes too, which also drops partly overlapping boxes.
            every_class: keep a box for each class that an object scores in, as DOTA benchmarks
                do. By default only the highest-scoring class is kept.
            scales: detect with the image resized by each of these factors, and merge the boxes.
                By default, an image of unknown resolution is probed for the best factor.
            gsd: meters per pixel, overriding the image's. Outside the model's range, the
                image is resampled. Boxes are always in the pixels of the original.
            bands: the 1-based indices of the bands to use, or "all".
            aoi: a GIS layer, or a Shapely shape in the image's pixels. Only the tiles that it
                touches are read, and only boxes centered in it are kept.
            min_length, max_length: the range of a box's long side, in meters.
            tile_size, overlap: in pixels; by default the model's.
            progress: called with the completed and the total number of tiles.
        """
        thresholds = get_score_thresholds(self.info, score)
        length_range = check_lengths(min_length, max_length)
        class_ids = self.get_class_ids(classes) if classes else list(range(len(self.class_names)))
        scene = source if isinstance(source, Scene) else self.open(source, bands)
        try:
            _check_gsd(gsd)
            scene.correct_altitude(gsd)
            scene.check_default_bands()
            self._check_channels(scene.name, scene.channels)
            if length_range and not (gsd or scene.gsd):
                raise InputError(f"{scene.name}: has no georeference; length filters require --gsd")
            area = None if aoi is None else get_aoi_shapes(aoi, scene)
            min_score = self.compute_min_score(score, classes)
            if isinstance(scales, ScaleChoice):
                choice = scales
            elif scales is not None:
                choice = ScaleChoice(scales)
            else:
                options = dict(score=score, gsd=gsd, aoi=aoi, tile_size=tile_size, overlap=overlap)
                choice = choose_scene_scale(self, scene, options)
                if choice.scales[0] != 1:
                    scene.warnings.append(
                        f"resampled by a factor of {choice.scales[0]:g}, for its objects' sizes"
                    )
            tiles = self.plan_tiles(scene, choice.scales, gsd, tile_size, overlap)
            scene.warnings += self._describe_resampling(scene, gsd)
            parts = detect_in_tiles(
                self.backend, scene, tiles, min_score, area, progress, choice.cache
            )
        finally:
            if scene is not source:
                scene.close()
        scene.log_warnings()

        if agnostic_nms:  # An unselected class must not suppress the objects inside it.
            parts = [(tile, part[np.isin(part.labels, class_ids)]) for tile, part in parts]
        aspect, nms_threshold = snap_aspect(scene.aspect), self.backend.nms_threshold
        detections = merge_tiles(parts, self.class_names, nms_threshold, agnostic_nms, aspect)
        if not every_class:
            detections = suppress_cross_class_duplicates(detections)
        # The columns must exist even if no tile was run.
        if self.info.heading_classes and not len(detections):
            detections.columns = compute_heading_columns(detections, np.zeros((0, 2)), ())
        detections.source_info = build_source_info(scene, source, gsd)
        retain_source(detections.source_info)
        is_selected = np.isin(detections.labels, class_ids)
        detections = detections[is_selected & (detections.scores >= thresholds[detections.labels])]
        if area is not None:
            detections = filter_by_center(detections, area)
        return filter_by_length(detections, *length_range) if length_range else detections

    def predict_batch(
        self, sources: Source | Iterable[Source], **options: Any
    ) -> Iterator[Detections]:
        """Yield the detections of each image in order, reading one image at a time.

        Args:
            sources: images as for `__call__`, and directories of images. The files of a directory
                share one scale, as in `fred detect`.
            options: as for `__call__`.
        """
        self.check(**options)
        for is_file, group in itertools.groupby(expand_directories(sources), _is_path):
            for items in itertools.batched(group, _MAX_GROUPED_FILES if is_file else 1):
                choices = choose_file_scales(self, filter(_is_path, items), options)
                for item in items:
                    scales = choices.pop(item, None) if is_file else None
                    yield self(item, **(replace_scales(options, scales) if scales else options))

    def track(
        self, video: str | Path, *, frame_stride: int = 1, **options: Any
    ) -> Iterator[Detections]:
        """Yield the tracked boxes of each frame of a video, with `track_ids` and `frame`.

        Args:
            video: a path or a URL.
            frame_stride: process every frame whose number is a multiple of this.
            options: as for `__call__`. `gsd` is that of the first frame.
        """
        self.check(**options)
        with Video(video, frame_stride) as frames:
            scales = choose_video_scale(self, frames, options)
            for frame in track_video(self, frames, replace_scales(options, scales)):
                retain_source(frame.detections.source_info)
                yield frame.tracked

    def _describe_resampling(self, scene: Scene, gsd: float | None) -> list[str]:
        """Return a warning if the resolution of `scene` is outside the model's range."""
        source = None if gsd else scene.gsd_source
        gsd, gsd_range = gsd or scene.gsd, self.info.gsd
        if not (gsd and gsd_range):
            return []
        low, high = gsd_range
        detail = f"gsd is {gsd:.3g} m per pixel, training range is {low:.3g} to {high:.3g}"
        detail += f" (gsd from {source})" if source else ""
        if is_too_coarse(gsd, gsd_range):
            return [f"is too coarse for most objects to be detected: {detail}"]
        factor = compute_resampling_factor(gsd, gsd_range)
        return [] if factor == 1 else [f"resampled by a factor of {factor:.3g}: {detail}"]

    def _check_channels(self, name: str, channels: int) -> None:
        if channels != (expected := self.info.scaling.channels):
            count = "1 or 3" if expected == 3 else expected
            raise InputError(f"{name}: the model takes {count} bands, got {channels}; use --bands")

    def plan_tiles(
        self,
        scene: Scene,
        scales: Sequence[float],
        gsd: float | None,
        size: int | None,
        overlap: int | None,
    ) -> list[Tile]:
        """Return the tiles of `scene` for these options of `__call__`."""
        if not scales or not all(0 < scale <= 8 for scale in scales):
            raise InputError(f"scales must be above 0 and at most 8, got {list(scales)}")
        size = self.info.tile_size if size is None else size
        if not 64 <= size <= MAX_TILE_SIZE:
            raise InputError(f"tile_size must be from 64 to {MAX_TILE_SIZE}, got {size}")
        overlap = min(self.info.tile_overlap, size // 3) if overlap is None else overlap
        gsd_range, gsd = self.info.gsd, gsd or scene.gsd
        resized = compute_working_size(scene.size, gsd, scene.aspect, gsd_range, self.info.scale)
        return plan_tiles(scene.size, scales, size, overlap, self.backend.stride, resized)
