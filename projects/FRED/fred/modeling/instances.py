"""Conversion between Detectron2's images and `Instances`, and FRED's NumPy arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from detectron2.structures import Instances, RotatedBoxes
from torch import Tensor

from fred.geometry import (
    boxes_to_corners,
    canonicalize_corners,
    compute_min_area_rectangle,
    corners_to_boxes,
)
from fred.imagery.images import open_scene
from fred.imagery.resolution import compute_working_size
from fred.inference.postprocessing import Boxes
from fred.structures.detections import Detections
from fred.structures.headings import compute_heading_columns
from fred.structures.pixel_scaling import PixelScaling
from fred.utils.errors import InputError

from .class_names import NAMES_FIELD


def resample_image(image: Tensor, scale: float) -> Tensor:
    """Resize a (C, H, W) image with values from 0 to 255, exactly as `Detector` would."""
    if scale == 1:
        return image
    pixels = image.permute(1, 2, 0).round().byte().cpu().numpy()
    scene = open_scene(pixels, PixelScaling(tuple(range(1, len(image) + 1))))
    resampled = scene.read(size=compute_working_size(scene.size, scale=scale)).values
    return torch.from_numpy(resampled).permute(2, 0, 1)


def to_instances(
    boxes: Boxes, input_size: Sequence[int], item: dict[str, Any], device: torch.device
) -> Instances:
    """Convert one image's boxes to `Instances`, scaled to the "height" and "width" of `item`.

    Args:
        input_size: the height and width of the network's input image.
    """
    corners, points = boxes.corners, boxes.points
    height, width = item["image"].shape[1:]
    size = item.get("height", height), item.get("width", width)
    if size != tuple(input_size):
        factor = np.array([size[1] / input_size[1], size[0] / input_size[0]], np.float32)
        corners, points = compute_min_area_rectangle(corners * factor), points * factor

    def to_device(values: np.ndarray) -> Tensor:
        return torch.from_numpy(values).to(device, non_blocking=True)

    return Instances(
        size,
        pred_boxes=RotatedBoxes(to_device(corners_to_boxes(corners))),
        pred_corners=to_device(canonicalize_corners(corners)),
        scores=to_device(boxes.scores),
        pred_classes=to_device(boxes.classes),
        pred_points=to_device(points),
        pred_fronts=to_device(boxes.heading_vectors),
    )


def to_detections(instances: Instances, class_names: Sequence[str] = ()) -> Detections:
    """Convert one image's `Instances` to NumPy, with the model's class names and headings.

    Args:
        instances: `pred_boxes` is used only if there is no `pred_corners`.
        class_names: the names that `pred_classes` index, if there is no `pred_class_names`.
    """
    fields = instances.to("cpu").get_fields()
    if "pred_corners" in fields:
        corners = fields["pred_corners"].double().numpy()
    else:
        corners = boxes_to_corners(fields["pred_boxes"].tensor.double()).numpy()
    points = fields["pred_points"].double().numpy() if "pred_points" in fields else None
    scores, names = fields["scores"].numpy(), fields.get(NAMES_FIELD)
    if names is None:
        labels = fields["pred_classes"].numpy()
        if len(invalid := labels[(labels < 0) | (labels >= len(class_names))]):
            raise InputError(
                f"pred_classes holds the ID {invalid[0]}, but there are {len(class_names)} class "
                f"names and no {NAMES_FIELD}; pass the model's classes as class_names"
            )
        return Detections(corners, scores, labels, list(class_names), points)
    detections = Detections(corners, scores, names.labels, names.info.class_names, points)
    if (heading_classes := names.info.heading_classes) and "pred_fronts" in fields:
        vectors = fields["pred_fronts"].double().numpy()
        detections.columns = compute_heading_columns(detections, vectors, heading_classes)
        for values in detections.columns.values():  # A head without headings predicts zeros.
            values[~vectors.any(1)] = np.nan
    return detections
