"""Merging of per-tile detections, so that each object gets one complete box.

Where tiles overlap, each box is taken from the tile whose center is nearest. That tile contains at
least half of the overlap around the box's center.

An object longer than the overlap may be truncated in every tile. Two truncated boxes are fragments
of one object if they match where their tiles overlap, and are then stitched together.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import shapely

from fred.geometry import (
    apply_polygon_nms,
    canonicalize_corners,
    compute_bounds,
    compute_enclosing_corners,
    compute_side_normals,
    find_overlapping_pairs,
)
from fred.structures.detections import Detections
from fred.structures.headings import to_directions, to_headings

from .tiles import CORE_MARGIN, EDGE_MARGIN, Tile

_MIN_FRAGMENT_IOU = 0.5  # between fragments of one object, within the overlap of their tiles
# Boxes of two classes with this IoU are one object. A soccer field and the running track around it
# overlap less, so both are kept.
_DUPLICATE_IOU = 0.7


def _transform_boxes(boxes: Detections, shift: Sequence[float], factor: Any = 1) -> Detections:
    points = None if boxes.points is None else (boxes.points + shift) * factor
    return replace(boxes, corners=(boxes.corners + shift) * factor, points=points)


def _replace_corners(boxes: Detections, corners: np.ndarray, factor: np.ndarray) -> Detections:
    """Replace the corners, and scale them by (2,) `factor`. Each box keeps its front side."""
    columns = dict(boxes.columns)
    if "heading" in columns:
        directions = to_directions(np.nan_to_num(boxes.headings))
        sides = (compute_side_normals(corners) * directions[:, None]).sum(-1).argmax(1)
        headings = to_headings(compute_side_normals(corners * factor)[np.arange(len(boxes)), sides])
        columns["heading"] = np.where(np.isnan(boxes.headings), np.nan, headings)
    return _transform_boxes(replace(boxes, corners=corners, columns=columns), (0, 0), factor)


def _label_components(count: int, i: np.ndarray, j: np.ndarray) -> np.ndarray:
    """Return the (count,) connected component of each node of the graph with edges (i, j).

    SciPy implements this, but importing it takes longer than a first detection.
    """
    components = np.arange(count)
    while (components[i] != components[j]).any():
        np.minimum.at(components, i, components[j])
        np.minimum.at(components, j, components[i])
    return components


def _link_fragments(boxes: Detections, windows: np.ndarray, truncated: np.ndarray) -> np.ndarray:
    """Return (N,) object IDs. A truncated box has the ID of its matches in other tiles."""
    bounds, labels = compute_bounds(boxes.corners), boxes.labels
    fragments = np.flatnonzero(truncated)
    i, j = find_overlapping_pairs(bounds[fragments], labels[fragments], bounds, labels)
    i = fragments[i]
    other_tile = (windows[i] != windows[j]).any(1)
    i, j = i[other_tile], j[other_tile]
    common = shapely.intersection(shapely.box(*windows[i].T), shapely.box(*windows[j].T))
    a, b = (shapely.intersection(shapely.polygons(boxes.corners[k]), common) for k in (i, j))
    area = shapely.area(shapely.intersection(a, b))
    is_match = area > _MIN_FRAGMENT_IOU * (shapely.area(a) + shapely.area(b) - area)
    return _label_components(len(boxes), i[is_match], j[is_match])


def _stitch_fragments(fragments: np.ndarray, windows: np.ndarray) -> np.ndarray:
    """Return the (4, 2) box around (P, 4, 2) fragments, using the larger where tiles overlap."""
    regions = shapely.box(*windows.T)
    visible = shapely.intersection(shapely.polygons(fragments), regions)
    covered, vertices = shapely.Polygon(), []
    for index in np.argsort(-shapely.area(visible)):
        vertices.append(shapely.get_coordinates(visible[index] - covered))
        covered |= regions[index]
    return compute_enclosing_corners(np.array([shapely.multipoints(np.concatenate(vertices))]))[0]


def _average_headings(fragments: Detections) -> float:
    """Return the mean heading of `fragments`, weighted by area and confidence."""
    confidence = fragments.columns["heading_confidence"] - 1 / 4  # 1/4 is chance level.
    weights = shapely.area(shapely.polygons(fragments.corners)) * confidence
    return float(to_headings(weights @ to_directions(fragments.headings)))


def _merge_scale(parts: Sequence[tuple[Tile, Detections]], class_names: list[str]) -> Detections:
    shifted = [_transform_boxes(part, tile.window[:2]) for tile, part in parts]
    boxes = Detections.join(shifted, class_names)
    if len(parts) == 1 or not len(boxes):
        return boxes
    counts = [len(part) for _, part in parts]
    cores = np.repeat([tile.core for tile, _ in parts], counts, 0)
    # The window of each box's tile. The scene's edge truncates nothing, so it is moved outward.
    windows = np.repeat([tile.window for tile, _ in parts], counts, 0)
    windows = np.where(np.isfinite(cores), windows, windows + np.sign(cores) * 1e4)
    low, high, centers = boxes.corners.min(1), boxes.corners.max(1), boxes.corners.mean(1)

    def overlaps_core(low: np.ndarray, high: np.ndarray) -> np.ndarray:
        return ((high >= cores[:, :2] - CORE_MARGIN) & (low <= cores[:, 2:] + CORE_MARGIN)).all(1)

    near_edge = (low < windows[:, :2] + EDGE_MARGIN) | (high > windows[:, 2:] - EDGE_MARGIN)
    truncated, in_core = near_edge.any(1), overlaps_core(centers, centers)
    relevant = in_core | (truncated & overlaps_core(low, high))
    boxes, windows = boxes[relevant], windows[relevant]
    truncated, in_core = truncated[relevant], in_core[relevant]

    object_ids = _link_fragments(boxes, windows, truncated)
    keep = in_core & ~truncated
    # These objects are truncated in every tile.
    fragments = np.flatnonzero(truncated & ~np.isin(object_ids, object_ids[keep]))
    fragments = fragments[np.lexsort((-boxes.scores[fragments], object_ids[fragments]))]
    for group in np.split(fragments, np.flatnonzero(np.diff(object_ids[fragments])) + 1):
        if len(group) > 1:
            if "heading" in boxes.columns:
                boxes.columns["heading"][group[0]] = _average_headings(boxes[group])
            boxes.corners[group[0]] = _stitch_fragments(boxes.corners[group], windows[group])
        keep[group[:1]] = in_core[group].any()
    return boxes[keep]


def merge_tiles(
    parts: Sequence[tuple[Tile, Detections]],
    class_names: list[str],
    iou_threshold: float,
    agnostic: bool = False,
    aspect: float = 1.0,
) -> Detections:
    """Merge the detections of a scene's tiles at any scales, and sort them by score.

    Args:
        parts: each tile, and its detections in tile pixels, after NMS and sorted by score.
        agnostic: also let boxes of different classes suppress each other.
        aspect: the width of the scene's pixels on the ground, divided by their height. Boxes are
            rectangles on the ground, so unless this is 1 they are parallelograms in pixels.
    """
    by_scale = defaultdict(list)
    for tile, part in parts:
        by_scale[tile.size].append((tile, part))
    to_square = np.array([aspect, 1.0])  # makes the pixels square on the ground
    merged = [
        _transform_boxes(_merge_scale(scale, class_names), (0, 0), scale[0][0].factor * to_square)
        for scale in by_scale.values()
    ]
    boxes = Detections.join(merged, class_names)
    boxes = _replace_corners(boxes, canonicalize_corners(boxes.corners), 1 / to_square)
    if len(parts) == 1 and not agnostic:  # The backend's NMS has already compared all of these.
        return boxes
    groups = np.zeros_like(boxes.labels) if agnostic else boxes.labels
    return boxes[apply_polygon_nms(boxes.corners, boxes.scores, groups, iou_threshold)]


def suppress_cross_class_duplicates(detections: Detections) -> Detections:
    """Keep only the highest-scoring class of each object. An object inside another one is kept."""
    groups = np.zeros_like(detections.labels)
    kept = apply_polygon_nms(detections.corners, detections.scores, groups, _DUPLICATE_IOU)
    return detections[kept]
