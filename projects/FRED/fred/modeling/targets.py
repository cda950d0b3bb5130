"""The records that pass between ground truth, assignment and the losses."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from detectron2.structures import Instances
from torch import Tensor

from fred.geometry import boxes_to_corners, compute_polygon_area
from fred.layers import Grid
from fred.structures.sample import LabelType
from fred.utils.errors import InputError

_CELLS_PER_OBJECT = 4  # an object belongs on the level where it is about this many cells wide
_MIN_GPU_SLOTS = 128
# A padding slot has a box with finite losses and gradients, which its weight of 0 then removes.
_PADDING_CORNERS = torch.tensor([[8.0, 8], [24, 8], [24, 16], [8, 16]])


class GroundTruth(NamedTuple):
    """The labeled objects of a batch, followed by padding, in G slots."""

    corners: Tensor  # (G, 4, 2) on the canvas
    classes: Tensor  # (G,)
    images: Tensor  # (G,) index in the batch
    label_types: Tensor  # (G,) of `LabelType`
    is_valid: Tensor  # (G,) False for padding

    def drop_padding(self) -> "GroundTruth":
        """Return the objects alone, at the same indices. This synchronizes with the device."""
        return GroundTruth(*(field[self.is_valid] for field in self))

    def compute_levels(self, grid: Grid) -> Tensor:
        """Return each object's (G,) fractional level, from its rotation-invariant area."""
        size = compute_polygon_area(self.corners).sqrt()
        level = (size / (_CELLS_PER_OBJECT * grid.level_strides[0])).log2()
        return level.clamp(0, len(grid.level_strides) - 1)


class Matches(NamedTuple):
    """P slots, each of which matches one location to one object, or is padding."""

    rows: Tensor  # (P,)
    objects: Tensor  # (P,) indices into `GroundTruth`
    groups: Tensor  # (P,) below L. Box losses are averaged within each group, then summed.
    weights: Tensor  # (P,) 1, or 0 for padding


class Assignment(NamedTuple):
    initial: Matches
    refined: Matches  # also the positives of classification
    scores: Tensor  # (P,) class target of each refined match

    def compute_positive_mask(self, row_count: int) -> Tensor:
        """Return (`row_count`,) whether each row is a refined match."""
        rows, _, _, weights = self.refined
        return weights.new_zeros(row_count).index_add_(0, rows, weights) > 0


class TrainingBatch(NamedTuple):
    """The inputs of a training step, on the model's device."""

    images: Tensor  # (N, C, H, W) from `FRED.preprocess`
    objects: GroundTruth
    ignored: GroundTruth  # neither objects nor background


def _get_gt_fields(gt: Instances) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return one image's corners, classes, label types and ignore flags."""
    fields, classes = gt.get_fields(), gt.gt_classes
    corners = gt.gt_corners if "gt_corners" in fields else boxes_to_corners(gt.gt_boxes.tensor)
    label_types = fields.get("gt_kinds", torch.full_like(classes, LabelType.ORIENTED))
    return corners, classes, label_types, fields.get("gt_ignored", classes < 0)


def count_slots(object_count: int, device: torch.device) -> int:
    """Return the padded number of objects, which determines every shape in the losses.

    A GPU gets a power of two, so that a few CUDA graphs serve all batches. On a CPU, padding would
    only cost time.
    """
    if device.type == "cpu":
        return max(object_count, 1)
    return 1 << (max(object_count, _MIN_GPU_SLOTS) - 1).bit_length()


def gather_ground_truth(
    instances: Sequence[Instances], origins: Tensor, class_count: int
) -> tuple[GroundTruth, GroundTruth]:
    """Return a batch's supervised and ignored objects, translated by (N, 2) `origins`."""
    fields = zip(*map(_get_gt_fields, instances), strict=True)
    corners, classes, label_types, ignored = (torch.cat(parts).cpu() for parts in fields)
    if len(classes) and (max_id := int(classes.max())) >= class_count:
        raise InputError(
            f"gt_classes has the ID {max_id}, but model.head.num_classes={class_count}"
        )
    images = torch.repeat_interleave(torch.tensor([len(image) for image in instances]))
    device, ignored_count = origins.device, int(ignored.sum())

    def select_objects(mask: Tensor, slot_count: int) -> GroundTruth:
        # Indexing and padding before the copy to the device avoids a synchronization.
        padding = slot_count - int(mask.sum())
        boxes = torch.cat([corners[mask], _PADDING_CORNERS.expand(padding, 4, 2)])
        columns = (F.pad(part[mask], (0, padding)) for part in (classes, images, label_types, mask))
        objects = GroundTruth(*(part.to(device, non_blocking=True) for part in (boxes, *columns)))
        return objects._replace(corners=objects.corners + origins[objects.images][:, None])

    object_slots = count_slots(len(classes) - ignored_count, device)
    # On a GPU, one size for both keeps the number of distinct batch shapes small.
    ignored_slots = count_slots(ignored_count, device)
    if device.type != "cpu":
        ignored_slots = max(ignored_slots, object_slots)
    return select_objects(~ignored, object_slots), select_objects(ignored, ignored_slots)


def rank_in_group(values: Tensor, groups: Tensor) -> Tensor:
    """Return the (P,) rank of each value within its group, from 0 for the smallest."""
    order = values.argsort(stable=True)
    ordered_groups, regroup = groups[order].sort(stable=True)
    position = torch.arange(len(values), device=values.device)
    ranks = position - torch.searchsorted(ordered_groups, ordered_groups)
    return torch.empty_like(ranks).scatter_(0, order[regroup], ranks)
