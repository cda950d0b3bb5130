"""ReResNet: a ResNet of C8 regular fields (Han et al., ReDet, CVPR 2021)."""

from collections.abc import Sequence
from typing import Self

from detectron2.modeling import Backbone
from torch import Tensor, nn

from fred.layers import ORIENTATIONS, SteerableConv

from .channels import MAX_CHANNELS
from .registry import register_component

_BOTTLENECK_EXPANSION = 4


class StemPool(nn.MaxPool2d):
    """The 3 x 3 pool with stride 2 that follows the stem's ReLU."""

    def __init__(self) -> None:
        super().__init__(3, stride=2, padding=1)


class ResidualBlock(nn.Module):
    """Two 3 x 3 layers, or a bottleneck with the stride on its 3 x 3 layer."""

    def __init__(self, in_fields: int, out_fields: int, stride: int, bottleneck: bool) -> None:
        super().__init__()
        shapes: Sequence[tuple[int, int, int, int]]  # in and out fields, kernel size, stride
        if bottleneck:
            inner = out_fields // _BOTTLENECK_EXPANSION
            shapes = (in_fields, inner, 1, 1), (inner, inner, 3, stride), (inner, out_fields, 1, 1)
        else:
            shapes = (in_fields, out_fields, 3, stride), (out_fields, out_fields, 3, 1)
        self.convs = nn.ModuleList(
            SteerableConv(source, target, kernel, stride=step, norms=1, relu=True)
            for source, target, kernel, step in shapes
        )
        self.shortcut = None
        if stride != 1 or in_fields != out_fields:
            self.shortcut = SteerableConv(in_fields, out_fields, 1, stride=stride, norms=1)
        if bottleneck:  # a deep network trains from scratch best if blocks start near the identity
            nn.init.constant_(self.convs[-1].get_parameter("norms.0.weight"), 0.1)

    def forward(self, x: Tensor) -> Tensor:
        residual = x if self.shortcut is None else self.shortcut(x)
        *first, last = self.convs
        for conv in first:
            x = conv(x)
        return last(x, residual=residual)


@register_component
class ReResNet(Backbone):
    """Maps (N, C, H, W) images to one map per stage: "res2", "res3" ... at strides 4, 8 ....

    Args:
        stem_fields, stem_kernel: the output fields and the filter size of the first layer.
        stem_stride: 2 for a stem that a max pool follows, or 4 for one without a pool.
        stage_fields, stage_blocks: output fields and number of blocks of each stage. The first
            stage may have 0 blocks, and "res2" is then the stem's output.
        in_channels: the image's bands, from 1 to 16.
    """

    def __init__(
        self,
        *,
        stem_fields: int,
        stage_fields: Sequence[int],
        stage_blocks: Sequence[int],
        bottleneck: bool,
        in_channels: int = 3,
        stem_kernel: int = 7,
        stem_stride: int = 2,
    ) -> None:
        super().__init__()
        if not 1 <= in_channels <= MAX_CHANNELS:
            raise ValueError(f"in_channels must be from 1 to {MAX_CHANNELS}, not {in_channels}")
        if stem_stride not in (2, 4):
            raise ValueError(f"stem_stride must be 2 or 4, not {stem_stride}")
        if not all(stage_blocks[1:]) or not (stage_blocks[0] or stage_fields[0] == stem_fields):
            raise ValueError(
                f"stage_blocks={list(stage_blocks)}: only the first stage may have 0 blocks, "
                "and only if stage_fields[0] equals stem_fields"
            )
        self.in_channels = in_channels
        self.stem = SteerableConv(
            in_channels,
            stem_fields,
            stem_kernel,
            stride=stem_stride,
            scalar_input=True,
            norms=1,
            relu=True,
        )
        self.pool = StemPool() if stem_stride == 2 else nn.Identity()
        self.stages = nn.ModuleList()
        self._out_feature_channels, self._out_feature_strides = {}, {}
        in_fields = stem_fields
        for index, (fields, blocks) in enumerate(zip(stage_fields, stage_blocks, strict=True)):
            stage = nn.Sequential()
            if blocks:
                stage.append(ResidualBlock(in_fields, fields, 2 if index else 1, bottleneck))
            stage.extend(ResidualBlock(fields, fields, 1, bottleneck) for _ in range(blocks - 1))
            self.stages.append(stage)
            self._out_feature_channels[f"res{index + 2}"] = fields * ORIENTATIONS
            self._out_feature_strides[f"res{index + 2}"] = 4 << index
            in_fields = fields
        self._out_features = list(self._out_feature_strides)
        self._frozen: list[nn.Module] = []

    def freeze(self, parts: int) -> None:
        """Freeze the weights and statistics of the stem and the first `parts - 1` stages."""
        self._frozen = [self.stem, *self.stages][:parts]
        for part in self._frozen:
            part.requires_grad_(False).eval()

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for part in self._frozen:
            part.eval()
        return self

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        x = self.pool(self.stem(images))
        outputs = {}
        for name, stage in zip(self._out_features, self.stages, strict=True):
            outputs[name] = x = stage(x)
        return outputs
