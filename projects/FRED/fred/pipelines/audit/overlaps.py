"""Divides the region and the detections that overlapping scenes share."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import shapely

from fred.labels.area import extract_polygons
from fred.outputs.equal_area import build_projection, densify_shapes, project_pixels, project_shapes
from fred.outputs.footprint import Footprint
from fred.pipelines.scene_overlaps import ProjectedScene, compute_rank_key, find_unique_boxes
from fred.structures.detections import Detections

from .detection_run import RunScene


def _project_scene(scene: RunScene, projection: Any) -> ProjectedScene:
    boxes, footprint = scene.detections, scene.footprint
    assert footprint.georeference is not None
    corners = project_pixels(boxes.corners, footprint.georeference, projection)
    [region] = project_shapes(np.array([footprint.region]), footprint.georeference, projection)
    return ProjectedScene(corners, boxes.labels, boxes.scores, region, footprint.gsd or 1.0)


def _convert_to_pixels(footprint: Footprint, projection: Any, points: np.ndarray) -> np.ndarray:
    assert footprint.georeference is not None
    return footprint.georeference.to_pixels(points, projection.srs)


def resolve_overlaps(scenes: Sequence[RunScene]) -> None:
    """Give each location, and each object in it, to the highest-ranked scene that shows it.

    The ranks and the objects are those of zone counts. `scenes` are modified in place.
    """
    georeferences = [g for scene in scenes if (g := scene.footprint.georeference)]
    if len(georeferences) < 2:
        return
    projection = build_projection(*georeferences[0].to_degrees(np.zeros(2)))
    pairs = [(s, _project_scene(s, projection)) for s in scenes if s.footprint.georeference]
    scenes, projected = zip(*sorted(pairs, key=lambda pair: compute_rank_key(pair[1])), strict=True)
    parts = [
        replace(scene.detections, corners=item.corners)[is_unique]
        for scene, item, is_unique in zip(
            scenes, projected, find_unique_boxes(projected), strict=True
        )
    ]
    boxes = Detections.join(parts, parts[0].class_names)
    centers = shapely.STRtree(shapely.points(boxes.corners.mean(1)))
    regions = shapely.STRtree([item.valid_pixels for item in projected])
    is_assigned = np.zeros(len(boxes), bool)
    for rank, (scene, item) in enumerate(zip(scenes, projected, strict=True)):
        to_pixels = functools.partial(_convert_to_pixels, scene.footprint, projection)
        rows = np.sort(centers.query(item.valid_pixels, "intersects"))
        rows = rows[~is_assigned[rows]]
        is_assigned[rows] = True
        scene.detections = replace(boxes[rows], corners=to_pixels(boxes.corners[rows]))

        others = regions.query(item.valid_pixels, "intersects")
        overlap = shapely.union_all(regions.geometries[others[others < rank]])
        # The margin keeps the scene's boundary, which reprojection moves, out of the difference.
        if (overlap := overlap & item.valid_pixels.buffer(item.gsd)).area:
            [overlap] = shapely.transform(densify_shapes(np.array([overlap])), to_pixels)
            region = scene.footprint.region - shapely.make_valid(overlap)
            scene.footprint.region = extract_polygons(region)
