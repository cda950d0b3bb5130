"""The training criterion: named losses from the head's output and the ground truth."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from detectron2.utils import comm
from torch import Tensor

from fred.geometry import compute_convex_giou, compute_min_area_rectangle, compute_polygon_iou
from fred.layers import Grid
from fred.layers.norm import sum_over_ranks
from fred.structures.sample import LabelType

from .assignment import POSITIVES_PER_OBJECT
from .compilation import make_compilable
from .dense import DenseOutput
from .head import PointSetHead
from .losses import (
    compute_hbb_overlap,
    edge_constraint_loss,
    heading_loss,
    is_outside_box,
    spatial_constraint_loss,
)
from .targets import Assignment, GroundTruth, Matches

_CELLS_PER_UNIT = 2  # distances in the losses are in units of two strides
_SPATIAL_SCALE = 0.2
_EASY_STRIDE = 20  # one in this many easy locations is supervised
_MAX_CHUNK_PAIRS = 1 << 22  # pairs of a location and an ignored object


def compute_normalizer(counts: Tensor) -> Tensor:
    """Return the positive divisor that makes DDP's mean gradient equal that of one large batch."""
    return sum_over_ranks(counts.float()).clamp(min=1) / comm.get_world_size()


def _compute_group_normalizers(values: Tensor, groups: Tensor, grid: Grid) -> Tensor:
    """Return the (P,) normalizer of each value's group, for the `groups` of `Matches`."""
    totals = torch.zeros_like(grid.level_strides).index_add_(0, groups, values)
    return compute_normalizer(totals)[groups]


def compute_loss_mask(dense: DenseOutput, ignored: GroundTruth, classes: int) -> Tensor:
    """Return (N M, C) ones, with zeros for an ignored object's class within half a cell of it."""
    grid = dense.grid
    locations = dense.get_all_rows()[: grid.length]
    centers = grid.to_pixels(locations, torch.zeros_like(dense.offsets[: grid.length, :1]))[:, 0]
    margins = grid.get_strides(locations) / 2
    coverage = centers.new_zeros(len(dense.offsets) // grid.length * classes, grid.length)
    planes = ignored.images * classes + ignored.classes  # indices into the (N C, M) coverage
    # Unlike a search, testing every location against every object needs no device synchronization.
    count = max(_MAX_CHUNK_PAIRS // grid.length, 1)
    chunks = (part.split(count) for part in (ignored.corners, planes, ignored.is_valid))
    for corners, plane, is_valid in zip(*chunks, strict=True):
        is_inside = ~is_outside_box(centers[None], corners, margins) & is_valid[:, None]
        coverage.index_add_(0, plane, is_inside.to(coverage.dtype))
    is_uncovered = coverage.view(-1, classes, grid.length).transpose(1, 2).flatten(0, 1) == 0
    return is_uncovered.to(coverage.dtype)


def sample_class_rows(hardness: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Select the `count` rows of highest (M,) `hardness`, and a regular sample of the others.

    Returns:
        (R,) rows, and (R, 1) weights that make their sum of a loss estimate that of all rows.
    """
    order = hardness.argsort(descending=True)
    rows = torch.cat([order[:count], order[count + _EASY_STRIDE // 2 :: _EASY_STRIDE]])
    is_easy = torch.arange(len(rows), device=rows.device)[:, None] >= count
    return rows, 1 + (_EASY_STRIDE - 1) * is_easy


def _compute_gate_loss(head: PointSetHead, dense: DenseOutput) -> Tensor:
    """Return the gate's loss. The squared target emphasizes high scores over the background's."""
    targets = dense.logits.amax(1, keepdim=True).sigmoid().square()
    return F.binary_cross_entropy_with_logits(head.compute_gate_logits(dense), targets)


@make_compilable
def _compute_hull_overlap(
    points: Tensor, corners: Tensor, is_hbb: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Return (P, 4, 2) rectangles of (P, K, 2) points, and (P,) GIoU of their extents and hulls.

    For a horizontal box (HBB) label, the extents replace the hull.
    """
    rectangles = compute_min_area_rectangle(points)
    _, hbb_giou = compute_hbb_overlap(points, rectangles, corners)
    return rectangles, hbb_giou, torch.where(is_hbb, hbb_giou, compute_convex_giou(points, corners))


_compute_rectangle_iou = make_compilable(compute_polygon_iou)


@dataclass(kw_only=True)
class PointSetCriterion:
    """Assigns objects to locations and computes the training losses.

    A horizontal box (HBB) label gives only its object's extents, and rotates with the image. A
    prediction is compared with it by its extents along the label's sides. An equivariant network
    cannot infer the direction of those sides, so only the true contour fits every rotation.

    Args:
        class_loss: maps logits and targets to a loss for each.
        hard_fraction: the fraction of locations, by highest score, that get a class loss besides
            the positives. One in twenty of the others is sampled and reweighted, which saves most
            of the deformable layer's backward pass.
        giou_weights, spatial_weights: for the initial and the refined points.
        edge_weight: of the edge constraint on the first initial point.
        rectangle_weight: of 1 - IoU of the refined points' rectangle, which is the final box.
        heading_weight: of the cross-entropy over the box's sides, for labels that mark the front.
        class_balance: a class's losses are divided by its positives in the batch to this power.
            At 0, frequent classes dominate the loss.
    """

    assigner: Callable[[PointSetHead, DenseOutput, GroundTruth], Assignment]
    class_loss: Callable[[Tensor, Tensor], Tensor]
    hard_fraction: float
    giou_weights: tuple[float, float]
    spatial_weights: tuple[float, float]
    edge_weight: float
    rectangle_weight: float
    heading_weight: float = 0.5
    class_balance: float = 0.0

    def __call__(
        self, head: PointSetHead, dense: DenseOutput, objects: GroundTruth, loss_mask: Tensor
    ) -> tuple[dict[str, Tensor], Assignment]:
        """Return the losses and the assignment. `loss_mask` is (N M, C), of `compute_loss_mask`."""
        with torch.no_grad():
            assignment = self.assigner(head, dense, objects)
        initial, refined, _ = assignment
        weights = self._compute_class_weights(refined, objects, head.num_classes)
        class_loss = self._compute_class_loss(head, dense, assignment, objects, loss_mask, weights)
        losses = {"loss_cls": class_loss}
        if head.gate is not None:
            losses["loss_gate"] = _compute_gate_loss(head, dense)
        points, headings = head.predict(dense, refined.rows)
        if headings is not None:
            losses["loss_heading"] = self._compute_heading_loss(headings, refined, objects, weights)
        stages = (dense.get_initial_points(initial.rows), initial), (points, refined)
        return losses | self._compute_box_losses(dense.grid, stages, objects, weights), assignment

    def _compute_class_weights(
        self, matches: Matches, objects: GroundTruth, class_count: int
    ) -> Tensor:
        """Return (C,) class weights that average 1 over the positives."""
        classes, counts = objects.classes[matches.objects], matches.weights.new_zeros(class_count)
        counts = sum_over_ranks(counts.index_add_(0, classes, matches.weights).float())
        weights = (counts + POSITIVES_PER_OBJECT) ** -self.class_balance
        return weights * (counts + 1e-6).sum() / ((counts + 1e-6) * weights).sum()

    def _compute_class_loss(
        self,
        head: PointSetHead,
        dense: DenseOutput,
        assignment: Assignment,
        objects: GroundTruth,
        loss_mask: Tensor,
        class_weights: Tensor,
    ) -> Tensor:
        logits, matches = dense.logits, assignment.refined
        classes = objects.classes[matches.objects]

        def scatter_to_logits(values: Tensor) -> Tensor:
            indices = matches.rows * head.num_classes + classes
            return logits.new_zeros(logits.numel()).index_add_(0, indices, values).view_as(logits)

        targets, is_positive = map(scatter_to_logits, (assignment.scores, matches.weights))
        weights = torch.maximum(loss_mask, is_positive)
        hardness = torch.maximum(logits.sigmoid() * weights, 2 * is_positive).amax(1)
        count = round(self.hard_fraction * len(logits)) + len(matches.rows)
        rows, row_weights = sample_class_rows(hardness, count)
        loss = self.class_loss(head.classify(dense, rows), targets[rows]) * weights[rows]
        total = (assignment.scores * class_weights[classes]).sum()
        return (loss * row_weights * class_weights).sum() / compute_normalizer(total)

    def _compute_heading_loss(
        self, heading_vectors: Tensor, matches: Matches, objects: GroundTruth, class_weights: Tensor
    ) -> Tensor:
        has_heading = objects.label_types[matches.objects] == LabelType.HEADING
        weights = has_heading * matches.weights * class_weights[objects.classes[matches.objects]]
        loss = (heading_loss(heading_vectors, objects.corners[matches.objects]) * weights).sum()
        return self.heading_weight * loss / compute_normalizer(weights.sum())

    def _compute_box_losses(
        self,
        grid: Grid,
        stages: Sequence[tuple[Tensor, Matches]],
        objects: GroundTruth,
        class_weights: Tensor,
    ) -> dict[str, Tensor]:
        """Return the losses of the initial and of the refined (P, K, 2) points, given as `stages`.

        The geometry takes hundreds of small operators, so it runs once for both stages.
        """
        stage_points, stage_matches = zip(*stages, strict=True)
        matches = Matches(*map(torch.cat, zip(*stage_matches, strict=True)))
        initial, refined = slice(len(stage_points[0])), slice(len(stage_points[0]), None)
        corners = objects.corners[matches.objects]
        centers = corners.mean(1, keepdim=True)
        unit = _CELLS_PER_UNIT * grid.get_strides(matches.rows)[:, None, None]
        points, corners = (torch.cat(stage_points) - centers) / unit, (corners - centers) / unit
        is_hbb = objects.label_types[matches.objects] == LabelType.HBB
        rectangles, hbb_giou, giou = _compute_hull_overlap(points, corners, is_hbb)
        all_weights = matches.weights * class_weights[objects.classes[matches.objects]]

        losses: dict[str, Tensor] = {}
        for index, (name, stage) in enumerate((("initial", initial), ("refined", refined))):
            terms = {"giou": self.giou_weights[index] * (1 - giou[stage])}
            groups, weights = matches.groups[stage], all_weights[stage]
            if self.spatial_weights[index]:
                distances = spatial_constraint_loss(points[stage], corners[stage])
                counts = (distances > 0).sum(1) * matches.weights[stage]
                mean = distances.sum(1) / _compute_group_normalizers(counts, groups, grid)
                terms["spatial"] = self.spatial_weights[index] * _SPATIAL_SCALE * mean
            if self.rectangle_weight and stage is refined:
                iou = _compute_rectangle_iou(rectangles[stage], corners[stage])
                iou = torch.where(is_hbb[stage], hbb_giou[stage], iou)
                terms["rectangle"] = self.rectangle_weight * (1 - iou)
            if self.edge_weight and stage is initial:
                # An HBB's sides are not the object's, so the predicted rectangle is the target.
                boxes = torch.where(is_hbb[:, None, None], rectangles.detach(), corners)[stage]
                terms["edge"] = self.edge_weight * edge_constraint_loss(points[stage], boxes)
            weights = weights / _compute_group_normalizers(weights, groups, grid)
            losses |= {f"loss_{key}_{name}": (term * weights).sum() for key, term in terms.items()}
        return losses
