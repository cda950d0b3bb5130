"""Applies the scale probe of `auto_scale` to one scene, to directories of files, and to a video.

`options` are always those of `Detector.__call__`.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import shapely

from fred.imagery.resolution import snap_aspect
from fred.imagery.scene import Scene
from fred.imagery.video import Video
from fred.structures.detections import DEFAULT_SCORE, Detections
from fred.structures.model_info import ModelInfo
from fred.utils.errors import InputError

from .auto_scale import (
    MIN_PROBED_SIDE,
    Probe,
    ScaleChoice,
    choose_group_scale,
    combine_probes,
    probe_scene,
)
from .filters import get_aoi_shapes
from .merge import merge_tiles, suppress_cross_class_duplicates
from .tiled_inference import TileCache, detect_in_tiles
from .tiles import Tile

if TYPE_CHECKING:
    from .detector import Detector

Options = Mapping[str, Any]
# Yields `function(detector, item, options)` for each item in order, or None if the call is lost.
type MapCalls = Callable[[Callable[["Detector", Any, Options], Any], Sequence[Any]], Iterable[Any]]

_MAX_VIDEO_SAMPLES = 5
_FRAMES_PER_VIDEO_SAMPLE = 60  # A sample can cost as much as six frames.


def _needs_probe(detector: "Detector", scene: Scene, options: Options) -> bool:
    """Return False if the resolution and the model's range determine the scale."""
    has_gsd = detector.info.gsd and (options.get("gsd") or scene.gsd)
    is_readable = scene.channels == detector.info.scaling.channels
    return not has_gsd and is_readable and max(scene.size) >= MIN_PROBED_SIDE


def _run_probe(detector: "Detector", scene: Scene, options: Options, cache: TileCache) -> Probe:
    """Probe `scene`, and add the tiles that were run to `cache`."""
    # The cached tiles must have every box that detection needs.
    score = min(float(detector.get_thresholds(options.get("score")).min()), DEFAULT_SCORE)
    backend, layout = detector.backend, [options.get(k) for k in ("gsd", "tile_size", "overlap")]

    def detect_and_merge(tiles: list[Tile]) -> Detections:
        parts = detect_in_tiles(backend, scene, tiles, score, cache=cache)
        results = dict(parts)
        cache.update({tile: (score, results.get(tile)) for tile in tiles})
        parts = [(tile, part[part.scores > DEFAULT_SCORE]) for tile, part in parts]
        aspect = snap_aspect(scene.aspect)
        merged = merge_tiles(parts, detector.class_names, backend.nms_threshold, False, aspect)
        return suppress_cross_class_duplicates(merged)

    area = shapely.box(0, 0, *scene.size)
    if (aoi := options.get("aoi")) is not None:
        area &= shapely.union_all(shapely.make_valid(get_aoi_shapes(aoi, scene)))
    if area.is_empty:
        return Probe({1.0: 0.0}, 1.0)
    return probe_scene(
        area, lambda scale: detector.plan_tiles(scene, [scale], *layout), detect_and_merge
    )


def choose_scene_scale(detector: "Detector", scene: Scene, options: Options) -> ScaleChoice:
    """Return the scales of `options`, or else those that suit `scene` alone."""
    if options.get("scales") is not None:
        return ScaleChoice(options["scales"])
    if not _needs_probe(detector, scene, options):
        return ScaleChoice()
    cache: TileCache = {}
    return ScaleChoice([_run_probe(detector, scene, options, cache).scale], True, cache)


def _choose_shared_scale(
    detector: "Detector", paths: list[Path], options: Options
) -> dict[Path, ScaleChoice]:
    caches: dict[Path, TileCache] = {path: {} for path in paths}

    def probe_file(index: int) -> Probe | None:
        with suppress(InputError), detector.open(paths[index], options.get("bands")) as scene:
            return _run_probe(detector, scene, options, caches[paths[index]])
        return None  # Detection reports the error.

    scale = choose_group_scale(len(paths), probe_file)
    return {} if scale is None else {p: ScaleChoice([scale], True, caches[p]) for p in paths}


def _find_scale_group(detector: "Detector", path: Path, options: Options) -> tuple[str, int] | None:
    """Return a key that the files with one scale share, or None if `path` needs no probe."""
    with suppress(InputError), detector.open(path, options.get("bands")) as scene:
        if _needs_probe(detector, scene, options):
            return str(path.absolute().parent), round(math.log2(max(scene.size)))
    return None


def map_file_scales(
    map_calls: MapCalls, info: ModelInfo, paths: Iterable[Path], options: Options
) -> dict[Path, ScaleChoice]:
    """Return the result of `choose_file_scales`, with a detector that may be on other machines."""
    if options.get("scales") is not None or (info.gsd and options.get("gsd")):
        return {}
    paths, groups = list(dict.fromkeys(paths)), defaultdict(list)
    for path, key in zip(paths, map_calls(_find_scale_group, paths), strict=True):
        if key is not None:
            groups[key].append(path)
    results = map_calls(_choose_shared_scale, [sorted(g) for g in groups.values() if len(g) > 1])
    return {path: choice for choices in results for path, choice in (choices or {}).items()}


def choose_file_scales(
    detector: "Detector", paths: Iterable[Path], options: Options
) -> dict[Path, ScaleChoice]:
    """Probe each directory once for its images of similar size and unknown resolution.

    Files that are absent from the result are left to `choose_scene_scale`.
    """
    return map_file_scales(
        lambda function, items: (function(detector, item, options) for item in items),
        detector.info,
        paths,
        options,
    )


def describe_scale(
    detector: "Detector", choice: ScaleChoice, options: Options, gsd_source: str | None
) -> str:
    """Return a phrase for the scale of an input, whose resolution comes from `gsd_source`."""
    if choice.is_probed:
        return f"{choice.scales[0]:g}, from the sizes of the objects"
    if options.get("scales") is not None:
        return "from --scales"
    if detector.info.gsd and (source := "--gsd" if options.get("gsd") else gsd_source):
        return f"from {source}"
    return "1, for a small image"


def choose_video_scale(detector: "Detector", video: Video, options: Options) -> ScaleChoice:
    """Return the scales of `options`, or else those that suit a few frames of `video`."""
    if options.get("scales") is not None:
        return ScaleChoice(options["scales"])
    frame_count, probes = video.frame_count // video.frame_stride, []
    for pixels in video.sample_frames(_MAX_VIDEO_SAMPLES):
        with detector.open(pixels, options.get("bands")) as scene:
            if not _needs_probe(detector, scene, options):
                break
            probes.append(_run_probe(detector, scene, options, {}))
        has_objects = any(probe.has_objects for probe in probes)
        if has_objects and len(probes) * _FRAMES_PER_VIDEO_SAMPLE >= frame_count:
            break
    return ScaleChoice([combine_probes(probes)], bool(probes))
