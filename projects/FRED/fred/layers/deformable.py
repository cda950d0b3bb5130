"""The paper's two deformable convolutions.

Tap k samples at the location plus point k. There is no base grid, which would not rotate with the
image. Both layers run at selected rows only.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .alignment import align_orientation
from .basis import ORIENTATIONS
from .sampling import Grid, sample_rows


class EquivariantDeformConv(nn.Module):
    """RE-DCN: one weight is applied to each orientation, so regular fields stay regular."""

    def __init__(self, fields: int, points: int) -> None:
        super().__init__()
        std = math.sqrt(2 / (fields * points))
        self.weight = nn.Parameter(torch.randn(fields, fields, points) * std)  # out, in, tap

    def forward(self, table: Tensor, grid: Grid, rows: Tensor, offsets: Tensor) -> Tensor:
        """Map a (N M, 8 F) table and (R, K, 2) offsets at (R,) rows to (R, 8 F)."""
        samples = sample_rows(table, grid, rows, offsets)
        weight = self.weight.transpose(1, 2).flatten(1)  # (F, K F)
        fields = samples.reshape(rows.shape[0], weight.shape[1], ORIENTATIONS)
        return F.linear(fields.transpose(1, 2), weight).transpose(1, 2).flatten(1)


class InvariantDeformConv(nn.Module):
    """RI-DCN: features are made invariant, then pass an ordinary modulated deformable convolution.

    Args:
        invariance: "align" is orientation alignment. The paper's ablation also has "pool", the
            maximum over each field's orientations, and "none", which is not invariant.
    """

    def __init__(self, fields: int, points: int, invariance: str = "align") -> None:
        super().__init__()
        if invariance not in ("align", "pool", "none"):
            raise ValueError(f"invariance must be 'align', 'pool' or 'none', not {invariance!r}")
        self.invariance = invariance
        self.in_channels = fields if invariance == "pool" else fields * ORIENTATIONS
        std = math.sqrt(2 / (self.in_channels * points))
        shape = fields * ORIENTATIONS, points, self.in_channels  # out, tap, in
        self.weight = nn.Parameter(torch.randn(shape) * std)
        self.modulation = nn.Linear(self.in_channels, points)
        nn.init.zeros_(self.modulation.weight)
        nn.init.zeros_(self.modulation.bias)

    def make_invariant(self, table: Tensor, offsets: Tensor) -> Tensor:
        """Map (N M, 8 F) rows, with their (N M, K, 2) point sets, to (N M, in_channels)."""
        if self.invariance == "align":  # by the direction from the center to the first point
            points = offsets.flatten(1).T.contiguous().unflatten(0, (-1, 2))  # for vectorization
            return align_orientation(table, (points[0] - points.mean(0)).T)
        if self.invariance == "pool":
            return table.unflatten(1, (-1, ORIENTATIONS)).amax(2)
        return table

    def forward(self, table: Tensor, grid: Grid, rows: Tensor, offsets: Tensor) -> Tensor:
        """Map a table from `make_invariant` and (R, K, 2) offsets at (R,) rows to (R, 8 F)."""
        gains = self.modulation(table.index_select(0, rows)).sigmoid()
        samples = sample_rows(table, grid, rows, offsets, gains)
        return F.linear(samples.flatten(1), self.weight.flatten(1))
