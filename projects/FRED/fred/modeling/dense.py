"""The head's dense output, which the sparse stages read at selected locations."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fred.layers import Grid

_SAMPLING_GRADIENT = 0.3  # scales the gradient from the deformable layers to the points


class DenseOutput(NamedTuple):
    """The head's output at all M locations of N images."""

    grid: Grid
    pyramid: Sequence[Tensor]  # the levels that the towers read
    details: Sequence[Tensor]  # the map of stride 4, if the head has a second stage
    offsets: Tensor  # (N M, K, 2) initial points, in cells from their location
    box_features: Tensor  # (N M, 8 F) regular fields
    class_features: Tensor  # (N M, D) invariant
    logits: Tensor  # (N M, C), without gradient. Empty in evaluation, if there is a gate.

    def get_all_rows(self) -> Tensor:
        return torch.arange(self.offsets.shape[0], device=self.offsets.device)

    def get_initial_points(self, rows: Tensor) -> Tensor:
        """Return the (R, K, 2) initial points of (R,) rows, in pixels."""
        return self.grid.to_pixels(rows, self.offsets.index_select(0, rows))

    def get_sampling_offsets(self, rows: Tensor) -> Tensor:
        offsets = self.offsets.index_select(0, rows)
        if torch.is_grad_enabled():
            return torch.lerp(offsets.detach(), offsets, _SAMPLING_GRADIENT)
        return offsets
