"""Soft-label assignment, the default: after RTMDet (Lyu et al., 2022), made equivariant."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from fred.geometry import compute_min_area_rectangle, compute_polygon_iou
from fred.layers import Grid
from fred.structures.sample import LabelType

from .compilation import make_compilable
from .dense import DenseOutput
from .head import PointSetHead
from .losses import compute_hbb_overlap, quality_focal_loss
from .targets import Assignment, GroundTruth, Matches

POSITIVES_PER_OBJECT = 10  # the maximum mean over a batch
# An object is still unmatched after this many rounds only if it has lost a conflict in each.
_MATCHING_ROUNDS = 8


def find_nearest_locations(
    grid: Grid, objects: GroundTruth, levels: Tensor, count: int
) -> tuple[Tensor, Tensor]:
    """Find the `count` locations that are nearest to each object's center.

    Args:
        levels: (G, L) which levels each object may use.

    Returns:
        (G, count) rows, and their distances in cells: infinite where there are fewer locations.
    """
    radius = math.ceil(math.sqrt(count / math.pi))
    steps = torch.arange(1 - radius, radius + 1, device=levels.device)
    centers = (objects.corners.mean(1) - 0.5)[:, None, None] / grid.level_strides[:, None, None]
    cells = centers.floor().long() + torch.cartesian_prod(steps, steps)  # (G, L, W, 2)
    sizes = grid.level_sizes[:, None]
    is_valid = ((cells >= 0) & (cells < sizes)).all(-1) & levels[..., None]
    distances = torch.where(is_valid, (cells - centers).norm(dim=-1), math.inf).flatten(1)
    rows = grid.level_starts[:, None] + cells[..., 1] * sizes[..., 0] + cells[..., 0]
    rows = (rows * is_valid).flatten(1) + objects.images[:, None] * grid.length
    distances, nearest = distances.topk(count, largest=False)
    return rows.gather(1, nearest), distances


fit_boxes = make_compilable(compute_min_area_rectangle)


@make_compilable
def compute_gt_ious(points: Tensor, rectangles: Tensor, labels: Tensor, is_hbb: Tensor) -> Tensor:
    """Return the (P,) IoU of (P, K, 2) points and their rectangles with (P, 4, 2) labels."""
    hbb_ious, _ = compute_hbb_overlap(points, rectangles, labels)
    return torch.where(is_hbb, hbb_ious, compute_polygon_iou(rectangles, labels))


def resolve_conflicts(rows: Tensor, costs: Tensor, requested: Tensor, row_count: int) -> Tensor:
    """Match each location to at most one object, and each object to at least one location.

    In each round, every unmatched object proposes its cheapest free candidate, and each location
    accepts its cheapest proposal. The locations that remain go to the cheapest `requested` ones.

    Args:
        rows, costs, requested: (G, n) candidates. A cost that is not finite excludes a candidate.

    Returns:
        (G, n) whether each candidate is matched.
    """
    # Ranks are unique, unlike costs, so a location stores its match as a rank.
    no_match = costs.numel()
    ranks = costs.flatten().argsort(stable=True).argsort().view_as(rows)
    ranks = torch.where(costs.isfinite(), ranks, no_match + 1)
    matches = rows.new_full((row_count,), no_match)
    for _ in range(_MATCHING_ROUNDS):
        current = matches[rows]
        is_open = (current == no_match) & ~(current == ranks).any(1, keepdim=True)
        proposals, columns = torch.where(is_open, ranks, no_match).min(1, keepdim=True)
        matches.scatter_reduce_(0, rows.gather(1, columns)[:, 0], proposals[:, 0], "amin")
    proposals = torch.where(requested & (matches[rows] == no_match), ranks, no_match)
    matches.scatter_reduce_(0, rows.flatten(), proposals.flatten(), "amin")
    return matches[rows] == ranks


def _select_matches(
    is_matched: Tensor, costs: Tensor, object_count: Tensor
) -> tuple[Tensor, Tensor]:
    """Return (P,) indices into the flattened (G, n) candidates, and weights of 0 for padding.

    If there are too many matches, the objects that have the most lose their most expensive ones.
    """
    costs, columns = torch.where(is_matched, costs, math.inf).sort(1)
    slot_count = min(POSITIVES_PER_OBJECT * len(costs), costs.numel())
    # This orders all first matches by cost, then all second matches, and so on.
    costs, objects = costs.T.sort(1)
    indices = (objects * len(costs) + columns.T.gather(1, objects)).flatten()
    order = costs.flatten().isinf().byte().argsort(stable=True)[:slot_count]
    in_budget = torch.arange(slot_count, device=order.device) < POSITIVES_PER_OBJECT * object_count
    return indices[order], (is_matched.flatten()[indices[order]] & in_budget).float()


@dataclass
class SoftLabelAssigner:
    """Matches each object to the nearby locations of lowest cost: more, the higher their IoUs.

    Every shape depends only on the number of slots, and nothing synchronizes with the device.

    Args:
        candidates: the number of candidate locations for each object.
        octaves: the maximum distance between a candidate's level and the object's.
        best_ious: an object gets as many locations as the sum of this many of its best IoUs.
        iou_weight: of -log IoU in the cost.
        radius: distance in cells at which the center distance cost reaches 1.
    """

    candidates: int
    octaves: float
    best_ious: int
    iou_weight: float
    radius: float

    def __call__(self, head: PointSetHead, dense: DenseOutput, objects: GroundTruth) -> Assignment:
        grid, logits = dense.grid, dense.logits
        levels = torch.arange(len(grid.level_strides), device=logits.device)
        level_mask = (objects.compute_levels(grid)[:, None] - levels).abs() <= self.octaves
        level_mask = level_mask & objects.is_valid[:, None]
        rows, distances = find_nearest_locations(grid, objects, level_mask, self.candidates)

        points = head.refine(dense, rows.flatten())
        gt_indices = torch.arange(rows.numel(), device=rows.device) // self.candidates
        labels = objects.corners[gt_indices], objects.label_types[gt_indices] == LabelType.HBB
        ious = compute_gt_ious(points, fit_boxes(points), *labels)
        ious = ious.view_as(rows) * distances.isfinite()  # (G, n)
        costs = (
            quality_focal_loss(logits[rows, objects.classes[:, None]], ious)
            - self.iou_weight * (ious + 1e-7).log()
            + 10 ** (distances - self.radius)
        )
        quota = ious.topk(self.best_ious).values.sum(1, keepdim=True).floor()
        requested = costs.argsort(1).argsort(1) < quota
        is_matched = resolve_conflicts(rows, costs, requested, len(logits))
        indices, weights = _select_matches(is_matched, costs, objects.is_valid.sum())
        groups = torch.zeros_like(indices)
        matches = Matches(rows.flatten()[indices], gt_indices[indices], groups, weights)
        return Assignment(matches, matches, ious.flatten()[indices] * weights)
