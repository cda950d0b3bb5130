"""Equivariant vectors, computed from regular fields."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .basis import ORIENTATIONS
from .conv import SteerableConv


class VectorField(nn.Module):
    """A 1 x 1 steerable layer to K fields, each read as one vector.

    Args:
        form: "argmax" is the paper's Equation 5: the largest response, along its orientation.
            "linear" sums all eight responses, each along its orientation, which is smooth.
    """

    directions: Tensor

    def __init__(self, fields: int, vectors: int, form: str, gain: float = 1.0) -> None:
        super().__init__()
        if form not in ("linear", "argmax"):
            raise ValueError(f"vector_field must be 'linear' or 'argmax', not {form!r}")
        self.form = form
        self.project = SteerableConv(fields, vectors, 1, gain=gain)
        if form == "linear":  # the directions sum to zero, so a bias has no effect
            self.project.get_parameter("bias").requires_grad_(False)
        angles = torch.arange(ORIENTATIONS, dtype=torch.float64) * (2 * math.pi / ORIENTATIONS)
        directions = torch.stack([angles.cos(), -angles.sin()], 1).float()  # y points down
        self.register_buffer("directions", directions, persistent=False)

    def forward(self, rows: Tensor) -> Tensor:
        """Map (R, 8 F) rows to (R, K, 2) vectors, in full precision even under autocast."""
        with torch.autocast(rows.device.type, enabled=False):
            dtype = self.directions.dtype
            rows, weight, bias = (t.to(dtype) for t in (rows, *self.project.compute_filters()))
            weight = weight.flatten(1)  # (8 K, 8 F)
            if self.form == "argmax":
                fields = F.linear(rows, weight, bias).unflatten(1, (-1, ORIENTATIONS))
                length, orientation = fields.max(-1)
                return length[..., None] * self.directions[orientation]
            # The directions fold into the weight.
            weight = self.directions.T @ weight.unflatten(0, (-1, ORIENTATIONS))  # (K, 2, 8 F)
            return F.linear(rows, weight.flatten(0, 1)).unflatten(1, (-1, 2))


class OrdinaryVectors(nn.Linear):
    """The ablation's replacement for `VectorField`. Its vectors are not equivariant."""

    def __init__(self, fields: int, vectors: int, gain: float = 1.0) -> None:
        super().__init__(fields * ORIENTATIONS, 2 * vectors)
        nn.init.normal_(self.weight, std=gain * math.sqrt(2 / self.in_features))
        nn.init.zeros_(self.bias)

    def forward(self, rows: Tensor) -> Tensor:
        with torch.autocast(rows.device.type, enabled=False):
            return super().forward(rows.to(self.weight.dtype)).unflatten(1, (-1, 2))
