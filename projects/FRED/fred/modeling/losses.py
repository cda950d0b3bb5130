"""Loss terms, unreduced. Points are (P, K, 2), and their target rectangles are (P, 4, 2)."""

import torch
import torch.nn.functional as F
from fvcore.nn import sigmoid_focal_loss
from torch import Tensor

from fred.geometry import compute_extent_overlap, compute_side_normals, compute_side_vectors

_BACKGROUND_WEIGHT = 0.003


def focal_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the focal loss (Lin et al., ICCV 2017), for targets of 0 or 1."""
    return sigmoid_focal_loss(logits, targets, alpha=0.25, gamma=2)


def quality_focal_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the quality focal loss (Li et al., NeurIPS 2020), for targets in [0, 1].

    Background keeps a small weight at any score. Without it, half of all locations converge to
    scores above 0.05, and the orientation of the points converges more slowly.
    """
    entropy = F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    return entropy * ((logits.sigmoid() - targets).square() + _BACKGROUND_WEIGHT * (targets == 0))


def is_outside_box(points: Tensor, corners: Tensor, margin: Tensor | float = 0.0) -> Tensor:
    """Return (P, K) whether points are outside their rectangle by over a scalar or (K,) margin."""
    x, y = (points - corners.mean(1, keepdim=True)).unbind(-1)

    def is_outside_along(side: Tensor) -> Tensor:
        length = side.norm(dim=1, keepdim=True)
        return (x * side[:, :1] + y * side[:, 1:]).abs() > (length / 2 + margin) * length

    first, second = compute_side_vectors(corners).unbind(1)
    return is_outside_along(first) | is_outside_along(second)


def spatial_constraint_loss(points: Tensor, corners: Tensor) -> Tensor:
    """Return the (P, K) distance to the box's center of points outside the box, else 0."""
    distance = (points - corners.mean(1, keepdim=True)).norm(dim=-1)
    return distance * is_outside_box(points, corners)


def edge_constraint_loss(points: Tensor, corners: Tensor) -> Tensor:
    """Return the (P,) distance from the first point to the nearest edge midpoint (Equation 7)."""
    midpoints = (corners + corners.roll(1, 1)) / 2
    # Unlike amin, min picks one of equal distances, whose gradients would cancel.
    return torch.linalg.vector_norm(points[:, :1] - midpoints, dim=-1).min(1).values


def heading_loss(heading_vectors: Tensor, corners: Tensor) -> Tensor:
    """Return the (P,) cross-entropy of (P, 2) vectors over the four sides, with target side 0."""
    logits = (compute_side_normals(corners) * heading_vectors[:, None]).sum(-1)
    return -logits.log_softmax(1)[:, 0]


def compute_hbb_overlap(
    points: Tensor, rectangles: Tensor, labels: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the (...) IoU and GIoU of predictions' extents along the sides of HBB `labels`.

    Labels that are drawn on the image are tight on the object, which seldom fills its box's
    corners. So a compact object, such as a tank or a plane, is measured by its (..., K, 2) points.
    An elongated one is measured by their (..., 4, 2) rectangle, or its box would be too wide.
    """
    sides = compute_side_vectors(rectangles.detach()).norm(dim=-1)
    compactness = (sides.amin(-1) / sides.amax(-1).clamp(min=1e-9)).square()
    box_iou, box_giou = compute_extent_overlap(rectangles, labels)
    point_iou, point_giou = compute_extent_overlap(points, labels)
    return box_iou.lerp(point_iou, compactness), box_giou.lerp(point_giou, compactness)
