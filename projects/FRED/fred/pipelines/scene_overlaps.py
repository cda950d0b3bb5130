"""Selects one box for each object that several overlapping or adjacent scenes contain.

Scenes are ranked by resolution. A box duplicates a box of a higher-ranked scene in two cases:

- The two overlap and have one class, or they agree within the area that both scenes show. This
  also links the parts of an object that the edge of a raster truncates.
- The higher-ranked scene contains the entire box, and has a box of that class nearby. Rasters from
  different sources are offset by meters, which is more than the width of a vehicle.

The ranking is bisected recursively, and duplicates are removed within each half before the halves
are compared. S scenes with N boxes take O(N log N log S) time, however many of them overlap.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import shapely

from fred.geometry import compute_bounds, find_overlapping_pairs

_MAX_OFFSET = 5.0  # meters; the registration error that is tolerated between scenes
_EDGE_MARGIN = 2.0  # pixels; a box this close to the edge of the valid pixels may be truncated
_MIN_IOU = 0.5
_MIN_OVERLAP = 0.25  # for boxes of one class: their intersection divided by the smaller area
_MIN_VISIBLE_FRACTION = 0.9  # A duplicate that is less visible in the other scene is matched again.


class ProjectedScene(NamedTuple):
    """A scene's N boxes and valid pixels, in meters in a projection that all scenes share."""

    corners: np.ndarray  # (N, 4, 2)
    labels: np.ndarray  # (N,)
    scores: np.ndarray  # (N,)
    valid_pixels: shapely.Geometry
    gsd: float


def compute_rank_key(scene: ProjectedScene) -> tuple[float, ...]:
    """Sort by resolution in half octaves, then by total score. Input order has no effect."""
    return round(2 * math.log2(scene.gsd)), -scene.scores.sum(), *scene.valid_pixels.bounds


def _select_first(groups: np.ndarray, *sort_keys: np.ndarray) -> np.ndarray:
    """Return the index of the first element of each of (N,) `groups`, ordered by `sort_keys`."""
    order = np.lexsort(sort_keys[::-1])
    return order[np.unique(groups[order], return_index=True)[1]]


class _BoxMatcher:
    """Links the boxes of ranked scenes. Box indices refer to the concatenation of all scenes."""

    def __init__(self, scenes: Sequence[ProjectedScene]) -> None:
        box_counts = [len(scene.labels) for scene in scenes]
        self.offsets = np.cumsum([0, *box_counts])
        self.ranks = np.repeat(np.arange(len(scenes)), box_counts)
        self.labels = np.concatenate([scene.labels for scene in scenes])
        corners = np.concatenate([scene.corners for scene in scenes])
        self.polygons, self.bounds = shapely.polygons(corners), compute_bounds(corners)

        margins = _EDGE_MARGIN * np.array([scene.gsd for scene in scenes])
        valid_pixels = [scene.valid_pixels for scene in scenes]
        self.margins = margins[self.ranks]
        # Each box's scene, dilated and eroded by the margin.
        self.extents = shapely.buffer(valid_pixels, margins, join_style="mitre")[self.ranks]
        self.interiors = shapely.buffer(valid_pixels, -margins, join_style="mitre")[self.ranks]
        shapely.prepare(self.extents), shapely.prepare(self.interiors)
        self.truncated = ~shapely.contains(self.interiors, self.polygons)
        self.links: list[np.ndarray] = []  # (2, P) arrays of box indices

    def match_scenes(self, start: int, stop: int) -> np.ndarray:
        """Link the boxes of the ranks in `range(start, stop)`. Return the non-redundant ones."""
        if stop - start == 1:
            return np.arange(self.offsets[start], self.offsets[stop])
        middle = (start + stop) // 2
        upper, lower = self.match_scenes(start, middle), self.match_scenes(middle, stop)
        radii = (_MAX_OFFSET + self.margins[lower])[:, None] * (-1, -1, 1, 1)
        i, j = find_overlapping_pairs(
            self.bounds[upper],
            np.zeros_like(upper),
            self.bounds[lower] + radii,
            np.zeros_like(lower),
        )
        redundant = self._link_pairs(upper[i], lower[j])
        return np.concatenate([upper, lower[~np.isin(lower, redundant)]])

    def _clip_boxes(self, boxes: np.ndarray, others: np.ndarray, margins: np.ndarray) -> np.ndarray:
        """Return (P,) polygons of `boxes`, padded and clipped to both their and `others`' scene."""
        polygons = shapely.buffer(self.polygons[boxes], margins, join_style="mitre")
        for extents in (self.extents[boxes], self.extents[others]):
            outside = ~shapely.contains(extents, polygons)
            polygons[outside] &= extents[outside]
        return polygons

    def _compute_ious(self, upper: np.ndarray, lower: np.ndarray) -> np.ndarray:
        """Return the (P,) IoU of pairs of boxes, within the area that both scenes show."""
        first, second = self.polygons[upper], self.polygons[lower]
        # Adjacent scenes share no pixels, so the padded boxes are compared along the seam.
        at_edge = self.truncated[upper] | self.truncated[lower]
        margins = np.maximum(self.margins[upper], self.margins[lower])[at_edge]
        first[at_edge] = self._clip_boxes(upper[at_edge], lower[at_edge], margins)
        second[at_edge] = self._clip_boxes(lower[at_edge], upper[at_edge], margins)
        overlaps = shapely.area(first & second)
        return overlaps / (shapely.area(first) + shapely.area(second) - overlaps).clip(1e-12)

    def _link_pairs(self, upper: np.ndarray, lower: np.ndarray) -> np.ndarray:
        """Link those of (P,) candidate pairs that are one object. Return the redundant boxes."""
        distances = shapely.distance(self.polygons[upper], self.polygons[lower])
        close = distances <= self.margins[upper] + self.margins[lower]
        ious = np.zeros(len(upper))
        ious[close] = self._compute_ious(upper[close], lower[close])
        first, second = self.polygons[upper[close]], self.polygons[lower[close]]
        min_areas, overlaps = np.minimum(shapely.area(first), shapely.area(second)), close.copy()
        overlaps[close] = shapely.area(first & second) > _MIN_OVERLAP * min_areas
        same_class = self.labels[upper] == self.labels[lower]

        # Within a pair of scenes, a box has one match, and one of the same class takes precedence.
        matches = np.flatnonzero((ious > _MIN_IOU) | (same_class & overlaps))
        for boxes, others in ((lower, upper), (upper, lower)):
            groups = boxes[matches] * len(self.offsets) + self.ranks[others[matches]]
            matches = matches[_select_first(groups, ~same_class[matches], -ious[matches])]
        matched = self.polygons[lower[matches]]
        visible = shapely.contains(self.extents[upper[matches]], matched)
        visible_areas = shapely.area(matched[~visible] & self.extents[upper[matches[~visible]]])
        visible[~visible] = visible_areas > _MIN_VISIBLE_FRACTION * shapely.area(matched[~visible])

        nearby = same_class & (distances <= _MAX_OFFSET) & ~np.isin(lower, lower[matches])
        nearby = np.flatnonzero(nearby)
        nearby = nearby[
            shapely.contains(self.interiors[upper[nearby]], self.polygons[lower[nearby]])
        ]
        nearby = nearby[_select_first(lower[nearby], distances[nearby])]

        self.links.append(np.stack([upper, lower])[:, np.concatenate([matches, nearby])])
        return lower[np.concatenate([matches[visible], nearby])]


def find_unique_boxes(scenes: Sequence[ProjectedScene]) -> list[np.ndarray]:
    """Return an (N,) mask for each scene, such that each object has one box in all masks together.

    That box is the highest-ranked one that is not truncated, or else the largest.
    """
    if len(scenes) < 2 or not any(len(scene.labels) for scene in scenes):
        return [np.ones(len(scene.labels), bool) for scene in scenes]
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    order = sorted(range(len(scenes)), key=lambda index: compute_rank_key(scenes[index]))
    matcher = _BoxMatcher([scenes[index] for index in order])
    matcher.match_scenes(0, len(scenes))
    box_count, (upper, lower) = len(matcher.labels), np.concatenate(matcher.links, 1)
    graph = coo_array((np.ones(len(upper)), (upper, lower)), (box_count, box_count))
    object_ids = connected_components(graph, directed=False)[1]
    part_areas = matcher.truncated * shapely.area(matcher.polygons)
    unique = np.zeros(box_count, bool)
    unique[_select_first(object_ids, matcher.truncated, -part_areas, matcher.ranks)] = True
    masks = np.split(unique, matcher.offsets[1:-1])
    return [masks[rank] for rank in np.argsort(order)]
