"""Training of the second stage: box sampling, matching to the ground truth, and losses."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fred.structures.sample import LabelType

from .assignment import compute_gt_ious, fit_boxes
from .box_frames import BoxFrames
from .dense import DenseOutput
from .head import PointSetHead
from .roi_head import RoIHead
from .targets import GroundTruth

SATURATION_SCORE = 0.3  # Locations that score more than this have equal sampling weights.
_JITTER_STD = 0.3  # of the random corrections that are applied to the input boxes
_CANDIDATE_COUNT = 3  # the nearest objects that each box is compared with
_MIN_MATCH_IOU = 0.25  # for a box to get a regression target
_NEGATIVE_IOU, _POSITIVE_IOU = 0.3, 0.55  # Between these, the target rises from 0 to the IoU.
_BOX_WEIGHT = 2.0
_CLASS_WEIGHT = 0.5


class RoISamples(NamedTuple):
    """R boxes of the first stage, with the inputs and targets of the second stage."""

    detail: Tensor  # (R, D) from `RoIHead.sample_boxes`
    pyramid: Tensor  # (R, E) likewise
    corners: Tensor  # (R, 4, 2)
    points: Tensor  # (R, K, 2)
    logits: Tensor  # (R, C)
    loss_mask: Tensor  # (R, C) zeros for the class of an ignored object
    match_ious: Tensor  # (R,) the IoU with the matched object, or 0
    labels: Tensor  # (R, 4, 2) that object's corners,
    classes: Tensor  # (R,) its class,
    is_hbb: Tensor  # (R,) and whether it is a horizontal box


def sample_roi_rows(scores: Tensor, count: int, is_positive: Tensor | None = None) -> Tensor:
    """Sample `count` rows of (M, C) `scores`, favoring high scores and rare classes.

    Args:
        is_positive: (M,) the rows that get the maximum weight, regardless of their score.
    """
    best, classes = scores.max(1)
    best = best if is_positive is None else best.masked_fill(is_positive, SATURATION_SCORE)
    weights = best.clamp(1e-3, SATURATION_SCORE).square()
    totals = scores.new_ones(scores.shape[1]).index_add_(0, classes, weights)
    weights = weights * totals[classes].rsqrt()
    keys = weights / torch.empty_like(weights).exponential_()
    return keys.topk(min(count, len(scores))).indices


def _match_boxes(
    points: Tensor, corners: Tensor, images: Tensor, objects: GroundTruth, is_hbb: Tensor
) -> tuple[Tensor, Tensor]:
    """Return each box's (R,) best IoU with an object of its image, and that object's index."""
    is_excluded = (images[:, None] != objects.images) | ~objects.is_valid
    distances = (corners.mean(1)[:, None] - objects.corners.mean(1)).norm(dim=-1)
    count = min(_CANDIDATE_COUNT, len(is_hbb))
    nearest = distances.masked_fill(is_excluded, torch.inf).topk(count, largest=False).indices
    boxes = (part.repeat_interleave(count, 0) for part in (points, corners))
    ious = compute_gt_ious(*boxes, objects.corners[nearest.flatten()], is_hbb[nearest.flatten()])
    ious, best = (ious.view_as(nearest) * ~is_excluded.gather(1, nearest)).max(1)
    return ious, nearest.gather(1, best[:, None])[:, 0]


def make_roi_samples(
    head: PointSetHead,
    dense: DenseOutput,
    rows: Tensor,
    logits: Tensor,
    loss_mask: Tensor,
    objects: GroundTruth,
    round_classes: Sequence[int],
) -> RoISamples:
    """Build samples from the jittered boxes of (R,) rows. Only the features have a gradient.

    Args:
        logits, loss_mask: (R, C) of these rows.
    """
    with torch.no_grad():
        points = head.refine(dense, rows)
        corners, jitter = fit_boxes(points), points.new_empty(len(rows), 5).normal_(0, _JITTER_STD)
        frames = BoxFrames.from_boxes(corners, points)
        corners, points = frames.apply_corrections(corners, points, jitter)
    assert head.roi is not None
    detail, pyramid = head.roi.sample_boxes(dense, rows, BoxFrames.from_boxes(corners, points))
    boxes = detail, pyramid, corners, points, logits, loss_mask
    # A round object's box becomes a square of the same area, so it should match the label's.
    is_hbb = objects.label_types == LabelType.HBB
    for index in round_classes:
        is_hbb = is_hbb & (objects.classes != index)
    ious, gt_indices = _match_boxes(points, corners, rows // dense.grid.length, objects, is_hbb)
    labels = objects.corners[gt_indices], objects.classes[gt_indices], is_hbb[gt_indices]
    return RoISamples(*boxes, ious * (ious > _MIN_MATCH_IOU), *labels)


def compute_roi_losses(roi: RoIHead, samples: RoISamples) -> dict[str, Tensor]:
    frames, match_ious = BoxFrames.from_boxes(samples.corners, samples.points), samples.match_ious
    logit_deltas, corrections = roi((samples.detail, samples.pyramid), frames)
    corners, points = frames.apply_corrections(samples.corners, samples.points, corrections)
    ious = compute_gt_ious(points, corners, samples.labels, samples.is_hbb)
    box_loss = ((1 - ious) * match_ious).sum() / match_ious.sum().clamp(min=1)

    ious = ious.detach() * (match_ious > 0)
    quality = ious * ((ious - _NEGATIVE_IOU) / (_POSITIVE_IOU - _NEGATIVE_IOU)).clamp(0, 1)
    targets = torch.zeros_like(logit_deltas).scatter_(1, samples.classes[:, None], quality[:, None])
    logits = samples.logits + logit_deltas
    entropy = F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    class_loss = (entropy * torch.where(targets > 0, 1, samples.loss_mask)).sum() / len(ious)
    return {"loss_roi_cls": _CLASS_WEIGHT * class_loss, "loss_roi_box": _BOX_WEIGHT * box_loss}
