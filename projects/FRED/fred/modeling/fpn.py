"""ReFPN: a feature pyramid of C8 regular fields."""

import math
from functools import partial

import torch.nn.functional as F
from detectron2.modeling import Backbone
from torch import Tensor, nn

from fred.layers import ORIENTATIONS, SteerableConv

from .registry import register_component

_LINEAR_GAIN = math.sqrt(0.5)  # no ReLU follows these layers


@register_component
class ReFPN(Backbone):
    """Maps (N, C, H, W) images to maps "p3" ... of stride 8 .... H and W are canvas sizes.

    Args:
        fields: the number of fields of every level.
        min_level, max_level: level n has stride 2^n. A level that the backbone lacks is strided
            from the one below.
        normed: follow each layer with a batch norm, unlike ReDet.
        output_kernel: the filter size of each level's last layer.
        output_relu: end that layer with a ReLU, so that it can replace a head's towers.
        detail: also output the backbone's first map, before the levels, for a head's `roi_fields`.
    """

    def __init__(
        self,
        *,
        bottom_up: Backbone,
        fields: int,
        min_level: int,
        max_level: int,
        normed: bool,
        output_kernel: int = 3,
        output_relu: bool = False,
        detail: bool = False,
    ) -> None:
        super().__init__()
        self.bottom_up = bottom_up
        self.in_channels = getattr(bottom_up, "in_channels", 3)
        shapes = bottom_up.output_shape()
        self.sources = [name for name, shape in shapes.items() if shape.stride >= 2**min_level]
        build_conv = partial(SteerableConv, norms=int(normed), gain=_LINEAR_GAIN)
        self.laterals = nn.ModuleList(
            build_conv(shapes[name].channels // ORIENTATIONS, fields, 1) for name in self.sources
        )
        self.outputs = nn.ModuleList(
            build_conv(fields, fields, output_kernel, relu=output_relu) for _ in self.sources
        )
        self.extras = nn.ModuleList(
            build_conv(fields, fields, 3, stride=2)
            for _ in range(min_level + len(self.sources), max_level + 1)
        )
        self._out_feature_strides = {f"p{n}": 2**n for n in range(min_level, max_level + 1)}
        self._out_features = list(self._out_feature_strides)
        self._out_feature_channels = dict.fromkeys(self._out_features, fields * ORIENTATIONS)
        self._details = list(shapes)[:1] if detail else []
        for name in self._details:
            self._out_features.insert(0, name)
            self._out_feature_strides[name] = shapes[name].stride
            self._out_feature_channels[name] = shapes[name].channels

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        features = self.bottom_up(images)
        levels: list[Tensor] = []
        top_down = None
        for index in reversed(range(len(self.sources))):
            source = features[self.sources[index]]
            if top_down is not None:
                # Nearest upsampling would favor one corner, and so break equivariance.
                size = source.shape[-2:]
                top_down = F.interpolate(top_down, size, mode="bilinear", align_corners=True)
            top_down = self.laterals[index](source, residual=top_down)
            levels.insert(0, self.outputs[index](top_down))
        for extra in self.extras:
            levels.append(extra(levels[-1]))
        details = [features[name] for name in self._details]
        return dict(zip(self._out_features, details + levels, strict=True))
