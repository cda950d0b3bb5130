"""The paper's assignment: APAA from Oriented RepPoints (Li et al., CVPR 2022), made equivariant."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fred.geometry import (
    compute_bounds,
    compute_convex_giou,
    compute_convex_hull,
    compute_min_area_rectangle,
    compute_paired_iou,
    find_overlapping_pairs,
)
from fred.layers import Grid, sample_rows, to_rows
from fred.structures.sample import LabelType

from .assignment import find_nearest_locations
from .dense import DenseOutput
from .head import PointSetHead
from .losses import compute_hbb_overlap, focal_loss
from .targets import Assignment, GroundTruth, Matches, rank_in_group

_SAMPLES_PER_EDGE = 10
_IOU_TOLERANCE = 1e-6  # IoUs below this are rounding errors


def assign_initial(grid: Grid, objects: GroundTruth) -> Matches:
    """Match each object to the nearest location on its level. The nearer object wins a conflict."""
    levels = objects.compute_levels(grid).long()
    level_mask = F.one_hot(levels, len(grid.level_strides)).bool()
    rows, distances = (part[:, 0] for part in find_nearest_locations(grid, objects, level_mask, 1))
    matched = ((rank_in_group(distances, rows) == 0) & distances.isfinite()).nonzero()[:, 0]
    return Matches(rows[matched], matched, levels[matched], torch.ones_like(distances[matched]))


def compute_chamfer_distance(first: Tensor, second: Tensor) -> Tensor:
    """Return the (P,) Chamfer distance between the contours of (P, 4, 2) rectangles."""
    steps = torch.linspace(0, 1, _SAMPLES_PER_EDGE, device=first.device)[:, None]
    a, b = (
        torch.lerp(box[:, :, None], box.roll(-1, 1)[:, :, None], steps).flatten(1, 2)
        for box in (first, second)
    )
    distances = torch.cdist(a, b, compute_mode="donot_use_mm_for_euclid_dist")
    return (distances.amin(1).mean(1) + distances.amin(2).mean(1)) / 2


def compute_feature_spread(dense: DenseOutput, rows: Tensor, points: Tensor) -> Tensor:
    """Return the (P,) largest cosine distance of the features at `points` from their mean."""
    grid = dense.grid
    location = grid.to_pixels(rows, torch.zeros_like(points))
    offsets = (points - location) / grid.get_strides(rows)[:, None, None]
    features = sample_rows(to_rows(dense.pyramid), grid, rows, offsets).float()
    return 1 - F.cosine_similarity(features, features.mean(1, keepdim=True), dim=-1).amin(1)


@dataclass
class APAAAssigner:
    """Ranks the locations whose initial hull overlaps an object by the quality of their points.

    Args:
        min_iou: the minimum IoU of a candidate's initial hull.
        per_level, keep_fraction: an object pools its best candidates on each level, and keeps
            this fraction of the pool.
        initial_weight: of the initial points in the cost; the refined points get the rest.
        outline_weight, spread_weight: of the Chamfer distance in pixels, and of the feature spread.
    """

    min_iou: float = 0.1
    per_level: int = 6
    keep_fraction: float = 0.4
    initial_weight: float = 0.2
    outline_weight: float = 0.3 * 0.05
    spread_weight: float = 0.1

    def __call__(self, head: PointSetHead, dense: DenseOutput, objects: GroundTruth) -> Assignment:
        grid, logits, objects = dense.grid, dense.logits, objects.drop_padding()
        rows, gt_indices = self._find_candidates(dense, objects)
        corners, refined = objects.corners[gt_indices], head.refine(dense, rows)
        classes = F.one_hot(objects.classes[gt_indices], head.num_classes).float()
        is_hbb = objects.label_types[gt_indices] == LabelType.HBB
        initial = dense.get_initial_points(rows)
        costs = (
            focal_loss(logits[rows], classes).sum(1)
            + self.initial_weight * self._compute_cost(initial, corners, is_hbb)
            + (1 - self.initial_weight) * self._compute_cost(refined, corners, is_hbb)
            + self.spread_weight * compute_feature_spread(dense, rows, refined)
        )
        groups = gt_indices * len(grid.level_strides) + grid.get_levels(rows)
        pooled = rank_in_group(costs, groups) < self.per_level
        rows, gt_indices, costs = rows[pooled], gt_indices[pooled], costs[pooled]
        quota = (gt_indices.bincount()[gt_indices].double() * self.keep_fraction - 1e-9).ceil()
        kept = rank_in_group(costs, gt_indices) < quota
        ones = torch.ones_like(costs[kept])
        matches = Matches(rows[kept], gt_indices[kept], torch.zeros_like(rows[kept]), ones)
        return Assignment(assign_initial(grid, objects), matches, ones)

    def _compute_cost(self, points: Tensor, corners: Tensor, is_hbb: Tensor) -> Tensor:
        rectangles = compute_min_area_rectangle(points)
        distance = compute_chamfer_distance(rectangles, corners)
        quality = compute_convex_giou(points, corners) - self.outline_weight * distance
        return 1 - torch.where(is_hbb, compute_hbb_overlap(points, rectangles, corners)[1], quality)

    def _find_candidates(self, dense: DenseOutput, objects: GroundTruth) -> tuple[Tensor, Tensor]:
        """Return the (P,) candidate rows, and the index of the one object that each may match."""
        all_rows = dense.get_all_rows()
        points = dense.get_initial_points(all_rows).nan_to_num(0, 0, 0)
        hull_bounds = compute_bounds(points), all_rows // dense.grid.length
        gt_bounds = compute_bounds(objects.corners), objects.images
        pairs = find_overlapping_pairs(*(part.cpu().numpy() for part in (*hull_bounds, *gt_bounds)))
        rows, gt_indices = (torch.from_numpy(part).to(points.device) for part in pairs)
        unique_rows, inverse = rows.unique(return_inverse=True)
        hulls = compute_convex_hull(points[unique_rows])
        ious = compute_paired_iou(hulls, objects.corners, inverse, gt_indices)
        best = ious.new_zeros(len(objects.corners)).scatter_reduce(0, gt_indices, ious, "amax")
        is_best_for_gt = (ious == best[gt_indices]) & (ious > _IOU_TOLERANCE)
        # An object has priority at the location where its IoU is highest.
        is_best_for_row = rank_in_group(-ious - is_best_for_gt.float(), rows) == 0
        selected = is_best_for_row & (is_best_for_gt | (ious >= self.min_iou))
        return rows[selected], gt_indices[selected]
