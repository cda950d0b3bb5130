"""A speed baseline: FRED-R50 in escnn's modules and torchvision's deformable convolution."""

import math

import torch
import torch.nn.functional as F

import fred.layers  # noqa: F401  # It makes escnn importable without lie_learn.

# isort: split
from escnn import gspaces
from escnn import nn as enn
from torch import Tensor, nn
from torchvision.ops import deform_conv2d

SPACE = gspaces.rot2dOnR2(8)
FIELDS, POINTS = 32, 9


def make_regular_type(fields: int) -> enn.FieldType:
    return enn.FieldType(SPACE, [SPACE.regular_repr] * fields)


class Conv(nn.Module):
    def __init__(
        self, source: enn.FieldType, fields: int, kernel: int, stride: int = 1, norm: bool = False
    ) -> None:
        super().__init__()
        conv = enn.R2Conv(
            source, make_regular_type(fields), kernel, kernel // 2, stride, bias=not norm,
            frequencies_cutoff=lambda radius: 3 * radius, initialize=False,
        )  # fmt: skip
        # escnn's initialization takes minutes, and gives about this variance.
        nn.init.normal_(conv.weights, std=math.sqrt(8 * fields / conv.weights.numel()))
        self.layers = enn.SequentialModule(
            conv, *[enn.InnerBatchNorm(make_regular_type(fields))] * norm
        )

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(self.layers.in_type(x)).tensor


class Bottleneck(nn.Module):
    def __init__(self, source: int, fields: int, stride: int) -> None:
        super().__init__()
        inner = fields // 4
        self.body = nn.Sequential(
            Conv(make_regular_type(source), inner, 1, norm=True),
            nn.ReLU(True),
            Conv(make_regular_type(inner), inner, 3, stride, norm=True),
            nn.ReLU(True),
            Conv(make_regular_type(inner), fields, 1, norm=True),
        )
        self.shortcut = (
            nn.Identity()
            if source == fields
            else Conv(make_regular_type(source), fields, 1, stride, True)
        )

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.body(x) + self.shortcut(x), True)


def build_tower() -> nn.Sequential:
    units = [
        (Conv(make_regular_type(FIELDS), FIELDS, 3, norm=True), nn.ReLU(True)) for _ in range(3)
    ]
    return nn.Sequential(*(layer for unit in units for layer in unit))


class DirectPort(nn.Module):
    """Maps (N, 3, 128 k + 1, 128 k + 1) images to each level's logits and refined points."""

    def __init__(self, classes: int = 15) -> None:
        super().__init__()
        self.stem = Conv(enn.FieldType(SPACE, [SPACE.trivial_repr] * 3), 8, 7, 2, norm=True)
        self.stages = nn.ModuleList(
            nn.Sequential(
                Bottleneck(source, fields, stride),
                *(Bottleneck(fields, fields, 1) for _ in range(extra_blocks)),
            )
            for source, fields, stride, extra_blocks in [
                (8, 32, 1, 2),
                (32, 64, 2, 3),
                (64, 128, 2, 5),
                (128, 256, 2, 2),
            ]
        )
        self.laterals = nn.ModuleList(Conv(make_regular_type(n), FIELDS, 1) for n in (256, 128, 64))
        self.outputs = nn.ModuleList(Conv(make_regular_type(FIELDS), FIELDS, 3) for _ in range(3))
        self.extras = nn.ModuleList(Conv(make_regular_type(FIELDS), FIELDS, 3, 2) for _ in range(2))
        self.box_tower, self.class_tower = build_tower(), build_tower()
        self.initial = nn.Sequential(
            Conv(make_regular_type(FIELDS), FIELDS, 3),
            nn.ReLU(True),
            Conv(make_regular_type(FIELDS), POINTS, 1),
        )
        self.refined = Conv(make_regular_type(FIELDS), POINTS, 1)
        self.box_weight = nn.Parameter(0.05 * torch.randn(FIELDS, FIELDS, 3, 3))
        self.class_weight = nn.Parameter(0.02 * torch.randn(8 * FIELDS, 8 * FIELDS, 3, 3))
        self.mask, self.classifier = (
            nn.Conv2d(8 * FIELDS, POINTS, 1),
            nn.Conv2d(8 * FIELDS, classes, 1),
        )
        angles = torch.arange(8) * math.pi / 4
        self.register_buffer("directions", torch.stack([-angles.sin(), angles.cos()], 1))  # y, x
        self.register_buffer(
            "base", torch.cartesian_prod(*[torch.arange(-1.0, 2)] * 2).view(18, 1, 1)
        )

    def to_vectors(self, fields: Tensor) -> Tensor:
        return torch.einsum("nkghw,gd->nkdhw", fields.unflatten(1, (POINTS, 8)), self.directions)

    def run_head(self, x: Tensor) -> tuple[Tensor, Tensor]:
        boxes, classes = self.box_tower(x), self.class_tower(x).unflatten(1, (FIELDS, 8))
        points = self.to_vectors(self.initial(boxes))
        offsets = points.flatten(1, 2) - self.base

        by_orientation = boxes.unflatten(1, (FIELDS, 8)).transpose(1, 2).flatten(1, 2)
        boxes = deform_conv2d(
            by_orientation, offsets, self.box_weight.repeat(8, 1, 1, 1), padding=1
        )
        boxes = boxes.unflatten(1, (8, FIELDS)).transpose(1, 2).flatten(1, 2).relu()

        dy, dx = (points[:, 0] - points.mean(1)).detach().unbind(1)
        steps = (torch.atan2(-dy, dx) * 4 / math.pi)[:, None, None]
        index = steps.floor().long() + torch.arange(8, device=x.device)[:, None, None]
        below, above = (classes.gather(2, (i % 8).expand_as(classes)) for i in (index, index + 1))
        aligned = torch.lerp(below, above, steps - steps.floor()).flatten(1, 2)
        mask = self.mask(aligned).sigmoid()
        classes = deform_conv2d(aligned, offsets, self.class_weight, padding=1, mask=mask).relu()
        return self.classifier(classes), points.detach() + self.to_vectors(self.refined(boxes))

    def forward(self, images: Tensor) -> list[Tensor]:
        x, features = F.max_pool2d(self.stem(images).relu(), 3, 2, 1), []
        for stage in self.stages:
            features.append(x := stage(x))
        levels, above = [], None
        for feature, lateral, output in zip(
            features[:0:-1], self.laterals, self.outputs, strict=True
        ):
            x = lateral(feature)
            if above is not None:
                x = x + F.interpolate(above, x.shape[-2:], mode="bilinear", align_corners=True)
            levels.insert(0, output(above := x))
        for extra in self.extras:
            levels.append(extra(levels[-1]))
        return [output for level in levels for output in self.run_head(level)]
