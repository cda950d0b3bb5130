"""Inference of which labels are axis-aligned boxes (HBBs), where their format is ambiguous."""

import numpy as np

from fred.geometry import is_rotated
from fred.labels.formats.shapes import UNROTATED
from fred.structures.sample import LabelType, Sample

from .report import Report

_MIN_HBB_SPLIT_OBJECTS = 20  # This many objects are not all axis-aligned by chance.
_NO_ROTATION_WARNING = (
    "split(s) in which no object is rotated, so the labels are read as axis-aligned boxes with "
    "unknown orientation. If you rotated them in a tool, this export dropped the angles (as Label "
    "Studio's VOC, COCO and YOLO exports do); export the tool's native format"
)


def infer_label_types(splits: dict[str, list[Sample]], report: Report) -> None:
    """Resolve `UNROTATED` label types in place, and report the number of HBBs.

    A box with angle 0 is oriented if any box in the dataset is rotated, because its author could
    have rotated this one too. Otherwise it is an HBB. In a split with many objects and no rotated
    box, all labels are HBBs, regardless of their format.
    """
    has_rotation = {
        split: any(is_rotated(sample.corners[~sample.is_unsized]).any() for sample in samples)
        for split, samples in splits.items()
    }
    for split, samples in splits.items():
        total = sum(len(sample.label_types) for sample in samples)
        unsized_count = sum(np.count_nonzero(sample.is_unsized) for sample in samples)
        is_hbb_split = total - unsized_count >= _MIN_HBB_SPLIT_OBJECTS and not has_rotation[split]
        zero_angle_type = LabelType.ORIENTED if any(has_rotation.values()) else LabelType.HBB
        for sample in samples:
            sample.label_types[sample.label_types == UNROTATED] = zero_angle_type
            if is_hbb_split:
                sample.label_types[~sample.is_unsized] = LabelType.HBB
        if unsized_count:
            report.notes.append(
                f"{unsized_count:,} of the {total:,} labels in {split} are points or lines, which "
                "get their boxes from a model in training"
            )
        hbb_count = sum(np.count_nonzero(sample.label_types == LabelType.HBB) for sample in samples)
        if hbb_count and not has_rotation[split]:
            report.warn(_NO_ROTATION_WARNING, split)
        elif hbb_count:
            report.notes.append(
                f"{hbb_count:,} of the {total:,} labels in {split} are axis-aligned boxes, "
                "which give an object's extents but not its orientation"
            )
