"""Selection of the scale for images of unknown resolution, by the model's confidence.

A model gives its highest scores to objects of the sizes that it was trained on. So part of an image
is detected at several scales, and the scale with the most evidence is selected. This needs no
metadata, so it works with any model.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import shapely

from fred.geometry import compute_long_axes
from fred.structures.detections import DEFAULT_SCORE, Detections

from .tiled_inference import TileCache
from .tiles import Tile, build_core_shapes

MIN_PROBED_SIDE = 360  # pixels; a smaller image has too few pixels at the probe's scales
MAX_SAMPLE_COUNT = 8  # images that are probed for one directory
_IMAGES_PER_SAMPLE = 64  # Probing a large image costs as much as detecting in six downscaled ones.
_SCREENING_SCALES = 0.35, 0.18  # These cost a sixth of scale 1.
_OTHER_SCALES = 0.25, 0.5, 0.125  # tried only if the screening finds enough evidence
_MIN_SCALED_SIDE = 125  # pixels
_MAX_SCREENED_SIDE = 4096  # pixels; a larger image is screened around its center
_MIN_EVIDENCE = 0.03  # as from one box with a score of 0.47
_MIN_SCREENING_RATIO = 0.6  # of the evidence at scale 1
_MIN_GAIN = 1.5  # A scale replaces 1 only with this many times its evidence.
_CERTAIN_GAIN = 3.0
_SMALL_LENGTH = 48  # pixels; shorter objects do not gain from downscaling
_MIN_LARGE_OBJECT_COUNT = 3  # Fewer large objects, such as one stadium, do not set the scale.


@dataclass
class ScaleChoice:
    """The scales for one image. `Detector.__call__` accepts it as `scales`."""

    scales: Sequence[float] = (1.0,)
    is_probed: bool = False
    cache: TileCache = field(default_factory=dict)  # the tiles that the probe has already run


def replace_scales(
    options: dict[str, Any], scales: ScaleChoice | Sequence[float] | None
) -> dict[str, Any]:
    """Return a copy of `options`, which are those of `Detector.__call__`, with these `scales`."""
    return options | {"scales": scales}


class Probe(NamedTuple):
    """The result for one image."""

    evidence: dict[float, float]  # by scale, in one region; scales that were not tried are absent
    scale: float  # the best scale for this image alone

    @property
    def has_objects(self) -> bool:
        return max(self.evidence.values()) >= _MIN_EVIDENCE

    @property
    def is_certain(self) -> bool:
        """Whether the image needs downscaling beyond doubt."""
        return self.evidence[self.scale] > _CERTAIN_GAIN * self.evidence[1.0]

    def rejects(self, scale: float) -> bool:
        """Return whether `scale` loses much of what scale 1 detects."""
        baseline = self.evidence[1.0]
        is_lower = self.evidence.get(scale, 0) < _MIN_SCREENING_RATIO * baseline
        return self.scale == 1 and baseline >= _MIN_EVIDENCE and is_lower


def _compute_evidence(detections: Detections) -> np.ndarray:
    """Return (N,) squared score margins, in which many weak false positives count for little."""
    return (detections.scores - DEFAULT_SCORE).clip(min=0) ** 2


def _get_lengths(detections: Detections) -> np.ndarray:
    return compute_long_axes(detections.corners)[1]


def _select_inside(detections: Detections, region: shapely.Geometry) -> Detections:
    return detections[shapely.contains_xy(region, *detections.corners.mean(1).T)]


def probe_scene(
    area: shapely.Geometry,
    plan_tiles: Callable[[float], list[Tile]],
    detect_in_tiles: Callable[[list[Tile]], Detections],
) -> Probe:
    """Compare scales on at most three tiles of a scene.

    Args:
        area: the part of the scene that is to be searched, in its pixels. It must not be empty.
        plan_tiles: returns the scene's tiles at a scale.
        detect_in_tiles: returns the merged boxes of tiles, in scene pixels. It should be cached.
    """

    def detect_in_region(scale: float, region: shapely.Geometry) -> Detections:
        tiles = plan_tiles(scale)
        overlaps = shapely.intersects(build_core_shapes(tiles), region)
        return _select_inside(detect_in_tiles(list(itertools.compress(tiles, overlaps))), region)

    tiles = plan_tiles(1.0)
    working_side, center = max(tiles[0].size), area.representative_point()
    cores = build_core_shapes(tiles)
    central = int(shapely.distance(cores, center).argmin())
    detections = _select_inside(detect_in_tiles([tiles[central]]), cores[central])
    weights = _compute_evidence(detections)
    is_small = _get_lengths(detections) < _SMALL_LENGTH * tiles[0].factor.max()
    if weights[is_small].sum() > max(weights[~is_small].sum(), 10 * _MIN_EVIDENCE):
        return Probe({1.0: float(weights.sum())}, 1.0)

    def select_usable(scales: Iterable[float]) -> list[float]:
        return [scale for scale in scales if scale * working_side >= _MIN_SCALED_SIDE]

    screened = area & center.buffer(_MAX_SCREENED_SIDE / 2, cap_style="square")
    scales, core_evidence = select_usable(_SCREENING_SCALES), np.zeros(len(tiles))
    for scale in scales:
        coarse = detect_in_region(scale, screened)
        centers = shapely.points(coarse.corners.mean(1))
        box_indices, core_indices = shapely.STRtree(cores).query(centers, "within")
        np.add.at(core_evidence, core_indices, _compute_evidence(coarse)[box_indices])
    best_tiles = [index for index in np.argsort(-core_evidence)[:2] if core_evidence[index]]
    selected = sorted({central, *best_tiles})
    region = shapely.union_all(cores[selected]) & screened
    detections = detect_in_tiles([tiles[index] for index in selected])
    results = {1.0: _select_inside(detections, region)}
    results |= {scale: detect_in_region(scale, region) for scale in scales}
    evidence = {scale: float(_compute_evidence(boxes).sum()) for scale, boxes in results.items()}
    min_evidence = max(_MIN_SCREENING_RATIO * evidence[1.0], _MIN_EVIDENCE / 3)
    if not any(evidence[scale] >= min_evidence for scale in scales):
        return Probe(evidence, 1.0)

    for scale in select_usable(_OTHER_SCALES):
        # The evidence has one peak, so only the neighbors of the best scale can exceed it.
        best = max((s for s in evidence if s != 1), key=evidence.__getitem__)
        if not 0.6 < scale / best < 1.6:
            continue
        results[scale] = detect_in_region(scale, region)
        evidence[scale] = float(_compute_evidence(results[scale]).sum())
    scale = _select_best_scale(evidence)
    lengths = _get_lengths(results[scale]) * scale / tiles[0].factor.max()
    is_representative = len(lengths) >= _MIN_LARGE_OBJECT_COUNT or (lengths < _SMALL_LENGTH).any()
    return Probe(evidence, scale if is_representative else 1.0)


def _select_best_scale(evidence: dict[float, float]) -> float:
    scale = max(evidence, key=evidence.__getitem__)
    return scale if evidence[scale] >= max(_MIN_GAIN * evidence[1.0], _MIN_EVIDENCE) else 1.0


def combine_probes(probes: Sequence[Probe]) -> float:
    """Return the scale with the most evidence in total, or 1 if no image gains from another."""
    if all(probe.scale == 1 for probe in probes):
        return 1.0
    scales = sorted({scale for probe in probes for scale in probe.evidence})
    return _select_best_scale({s: sum(p.evidence.get(s, 0) for p in probes) for s in scales})


def choose_group_scale(
    image_count: int, probe_image: Callable[[int], Probe | None]
) -> float | None:
    """Return one scale for a group of images, or None if they certainly need different scales.

    Evenly spaced images are probed. A clear result ends the sample early.

    Args:
        probe_image: probes the image at an index, or returns None if it cannot be read.
    """
    sample_count = min(image_count, MAX_SAMPLE_COUNT)
    min_count = min(max(math.ceil(image_count / 8), 2), sample_count)
    probes: list[Probe] = []
    for position in sorted(range(sample_count), key=lambda n: f"{n:03b}"[::-1]):  # 0, 4, 2, 6...
        if probe := probe_image((2 * position + 1) * image_count // (2 * sample_count)):
            probes.append(probe)
        if len(probes) >= min_count and any(p.rejects(_SCREENING_SCALES[0]) for p in probes):
            break
        is_clear = sum(p.is_certain for p in probes) >= max(image_count / _IMAGES_PER_SAMPLE, 3)
        if is_clear and image_count > MAX_SAMPLE_COUNT:
            break
    downscaled = [probe for probe in probes if probe.scale != 1]
    if downscaled and any(probe.rejects(combine_probes(downscaled)) for probe in probes):
        return None if any(probe.is_certain for probe in downscaled) else 1.0
    return combine_probes(probes)
