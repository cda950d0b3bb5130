"""An optional second stage, which refines each box from features sampled in the box's frame.

The frame rotates with the image, so the samples are invariant. Ordinary layers can therefore
correct the box and its scores, and the result is still equivariant. This is not in the paper.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fred.layers import ORIENTATIONS, align_orientation, sample_maps

from .box_frames import BoxFrames
from .dense import DenseOutput

DETAIL_STRIDE = 4
_CONTEXT_SCALE, _MARGIN = 1.3, 4.0  # sampled extent = scale * half size + margin in pixels
_UNITS = 256
_SECOND_STAGE_WEIGHT = 1 / 3  # in the geometric mean of the two scores
_SCORE_SCALE = 0.85  # below 1, so that the second stage can raise a score under its cap


class RoIHead(nn.Module):
    """Samples a map of stride 4 for a box's edges, and the pyramid for its context.

    Untrained, it changes no box.

    Args:
        detail_fields, fields: of that map, and of the pyramid.
        sides: the samples along each side of a box, on that map and on the pyramid.
    """

    def __init__(
        self, detail_fields: int, fields: int, num_classes: int, sides: Sequence[int]
    ) -> None:
        super().__init__()
        if len(sides) != 2 or min(sides) < 2:
            raise ValueError(f"roi_sides must be two numbers of at least 2, not {list(sides)}")
        self.sides = tuple(sides)
        self.read_detail = nn.Linear(sides[0] ** 2 * detail_fields * ORIENTATIONS, _UNITS, False)
        self.read_pyramid = nn.Linear(sides[1] ** 2 * fields * ORIENTATIONS, _UNITS, False)
        self.read_size = nn.Linear(2, _UNITS)
        self.hidden = nn.Linear(_UNITS, _UNITS)
        self.classifier, self.regressor = nn.Linear(_UNITS, num_classes), nn.Linear(_UNITS, 5)
        for parameter in (*self.classifier.parameters(), *self.regressor.parameters()):
            nn.init.zeros_(parameter)

    def forward(self, samples: Sequence[Tensor], frames: BoxFrames) -> tuple[Tensor, Tensor]:
        """Map the output of `sample_boxes` to (R, C) logit deltas and (R, 5) box corrections."""
        detail, pyramid = samples
        x = self.read_detail(detail) + self.read_pyramid(pyramid)
        x = x + self.read_size((frames.half_sizes / 16).log())
        x = x + self.hidden(_apply_activation(x))
        with torch.autocast(x.device.type, enabled=False):
            x = _apply_activation(x.to(self.classifier.weight.dtype))
            return self.classifier(x), self.regressor(x)

    def sample_boxes(self, dense: DenseOutput, rows: Tensor, frames: BoxFrames) -> list[Tensor]:
        """Return invariant (R, D) samples of the detail map and the pyramid, for R boxes."""
        grid, extents = dense.grid, _CONTEXT_SCALE * frames.half_sizes + _MARGIN
        image_indices, levels = rows // grid.length, grid.get_levels(rows)
        fine = frames.build_sampling_grid(self.sides[0], extents, DETAIL_STRIDE)
        coarse = frames.build_sampling_grid(self.sides[1], extents, grid.get_strides(rows))
        detail = sample_maps(dense.details, image_indices, torch.zeros_like(levels), *fine)
        pyramid = sample_maps(dense.pyramid, image_indices, levels, *coarse)
        return [align_orientation(x.flatten(1), frames.axes) for x in (detail, pyramid)]

    def drop_samples(self, samples: Sequence[Tensor], probability: float) -> list[Tensor]:
        """Apply dropout to the output of `sample_boxes`, to all channels of a point together."""
        pairs = zip(samples, self.sides, strict=True)
        return [F.dropout1d(x.unflatten(1, (n**2, -1)), probability).flatten(1) for x, n in pairs]


def combine_scores(scores: Tensor, logit_deltas: Tensor) -> Tensor:
    """Return a geometric mean of (R, C) `scores` before and after adding `logit_deltas`.

    It never exceeds the first score, so that no box depends on the threshold.
    """
    gains = 1 / (scores + (1 - scores) * (-logit_deltas).exp())  # second score / first score
    return scores * (_SCORE_SCALE * gains.pow(_SECOND_STAGE_WEIGHT)).clamp(max=1)


def _apply_activation(x: Tensor) -> Tensor:
    return F.silu(F.layer_norm(x, [_UNITS]))
