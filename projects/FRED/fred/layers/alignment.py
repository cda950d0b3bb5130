"""Orientation alignment: the paper's Equation 6."""

import math

import torch
from torch import Tensor

from . import kernels
from .basis import ORIENTATIONS


def align_orientation(rows: Tensor, reference: Tensor) -> Tensor:
    """Roll each row's fields back by the angle of its reference vector, interpolating.

    If `reference` rotates with the image, the result is invariant.

    Args:
        rows: (R, 8 F) regular fields.
        reference: (R, 2) vectors. They get no gradient, which would be unbounded near zero.

    Returns:
        (R, 8 F) invariant features.
    """
    x, y = reference.detach().unbind(-1)
    steps = torch.atan2(-y, x + 1e-30) * (ORIENTATIONS / (2 * math.pi))
    if kernels.is_enabled:
        return torch.ops.fred.roll_fields(rows, steps.float())
    indices = torch.arange(ORIENTATIONS, device=rows.device)
    half = ORIENTATIONS // 2
    distances = (((steps[:, None] - indices).abs() - half).abs() - half).abs()  # circular
    weights = (1 - distances).clamp(min=0).to(rows.dtype)  # (R, 8) of each integer roll
    rolls = (indices[:, None] - indices) % ORIENTATIONS == indices[:, None, None]
    matrices = (weights @ rolls.flatten(1).to(rows.dtype)).unflatten(1, (ORIENTATIONS, -1))
    return (rows.unflatten(1, (-1, ORIENTATIONS)) @ matrices).flatten(1)
