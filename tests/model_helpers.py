"""Helpers that need PyTorch."""

import torch
from detectron2.config import instantiate
from detectron2.structures import Instances, RotatedBoxes

from fred.config import load_config
from fred.modeling.instances import to_detections
from fred.modeling.model_file import build_model_node, describe_model


def build_test_model(config="nano", *overrides):
    return instantiate(load_config(config, ["model.head.num_classes=3", *overrides]).model)


def add_second_stage(model, std=0.03, sides=(7, 5)):
    """Return a copy of a nano model, with a second stage whose last layers are random."""
    node = build_model_node(describe_model(model), load_config("nano").model)
    node.backbone.detail, node.head.roi_fields, node.head.roi_sides = True, 4, sides
    torch.manual_seed(0)
    extended = instantiate(node).eval()
    extended.load_state_dict(model.state_dict(), strict=False)
    for layer in (extended.head.roi.classifier, extended.head.roi.regressor):
        layer.weight.data = std * torch.randn_like(layer.weight)
    return extended


def make_training_input(size, boxes, ignored=None):
    """Return a training input of noise, with (cx, cy, w, h, degrees) boxes of class 0."""
    boxes = torch.as_tensor(boxes, dtype=torch.float32).reshape(-1, 5)
    instances = Instances(
        size, gt_boxes=RotatedBoxes(boxes), gt_classes=torch.zeros(len(boxes), dtype=torch.int64)
    )
    if ignored is not None:
        instances.gt_ignored = torch.tensor(ignored)
    return {"image": torch.randint(0, 256, (3, *size), dtype=torch.uint8), "instances": instances}


@torch.no_grad()
def detect_images(model, *images):
    outputs = model([{"image": torch.tensor(image.copy()).permute(2, 0, 1)} for image in images])
    return [to_detections(output["instances"], list("abcd")) for output in outputs]
