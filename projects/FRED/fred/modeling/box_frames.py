"""Box-local coordinates. They rotate with the image, so features sampled in them are invariant."""

from typing import NamedTuple

import torch
from torch import Tensor

from fred.geometry import compute_side_normals

_CORRECTION_SCALE = 0.25  # of the box's half size, for each unit of a correction
_MAX_LOG_SCALE = 1.5  # of the correction to a side's length


class BoxFrames(NamedTuple):
    """The coordinate systems of R boxes."""

    centers: Tensor  # (R, 2)
    axes: Tensor  # (R, 2) unit vectors along the first coordinate
    half_sizes: Tensor  # (R, 2) half sizes along the two coordinates

    @staticmethod
    def from_boxes(corners: Tensor, points: Tensor) -> "BoxFrames":
        """Orient (R, 4, 2) boxes toward the side that the first of their (R, K, 2) points faces."""
        centers, normals = corners.mean(1), compute_side_normals(corners)
        side = (normals * (points[:, :1] - centers[:, None])).sum(-1).argmax(1)
        side_mask = side[:, None] == torch.arange(4, device=side.device)
        axes = (normals * side_mask[..., None]).sum(1)
        half_sizes = _rotate_points(corners - centers[:, None], axes, -1).abs().amax(1)
        return BoxFrames(centers, axes, half_sizes.clamp(min=0.5))

    def apply_corrections(
        self, corners: Tensor, points: Tensor, corrections: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Shift, scale and rotate (R, 4, 2) boxes and (R, K, 2) points by (R, 5) corrections."""
        steps, half_sizes = _CORRECTION_SCALE * corrections, self.half_sizes
        centers = self.centers[:, None]
        local = _rotate_points(torch.cat([corners, points], 1) - centers, self.axes, -1)
        local = local * steps[:, None, 2:4].clamp(-_MAX_LOG_SCALE, _MAX_LOG_SCALE).exp()
        # An elongated box rotates less, because the same angle reduces its IoU more.
        angles = steps[:, 4:] * (half_sizes.amin(1) / half_sizes.amax(1)).sqrt()[:, None]
        local = _rotate_points(local, torch.cat([angles.cos(), angles.sin()], 1))
        local = local + (steps[:, :2] * half_sizes)[:, None]
        corrected = centers + _rotate_points(local, self.axes)
        return corrected[:, :4], corrected[:, 4:]

    def build_sampling_grid(
        self, side: int, extents: Tensor, strides: Tensor | int
    ) -> tuple[Tensor, Tensor]:
        """Return the (side², R) columns and rows of sample points, on maps with (R,) `strides`.

        The points span (R, 2) `extents` pixels from the centers. The first axis changes slowest.
        """
        unit = torch.arange(side, device=extents.device)[:, None] * (2 / (side - 1)) - 1
        along, across = (unit * extent for extent in extents.T / strides)
        (x, y), (cos, sin) = (self.centers.T - 0.5) / strides, self.axes.T
        columns = (x + along * cos)[:, None] - across * sin
        rows = (y + along * sin)[:, None] + across * cos
        return columns.flatten(0, 1), rows.flatten(0, 1)


def _rotate_points(points: Tensor, axes: Tensor, sign: int = 1) -> Tensor:
    """Rotate (R, K, 2) points by the angles of (R, 2) unit vectors, times `sign`."""
    (x, y), cos, sin = points.unbind(-1), axes[:, :1], sign * axes[:, 1:]
    return torch.stack([x * cos - y * sin, x * sin + y * cos], -1)
