"""The steerable filter basis, taken from escnn."""

import functools
import importlib.util
import math
import sys
import warnings
from types import SimpleNamespace

import torch
from torch import Tensor

ORIENTATIONS = 8


def _stub_lie_learn() -> None:
    """Satisfy escnn's one import of lie_learn, which needs NumPy 1 and serves only 3-D groups."""
    if importlib.util.find_spec("lie_learn") is None:
        stub = SimpleNamespace(wigner_D_matrix=None)
        sys.modules["lie_learn.representations.SO3.wigner_d"] = stub  # type: ignore[assignment]


_stub_lie_learn()


@functools.cache
@torch.inference_mode(False)
def get_steerable_basis(kernel_size: int, scalar_input: bool = False) -> Tensor:
    """Return the basis of equivariant filters from one field to a regular field.

    The frequency cutoff is ReDet's. Saved coefficients depend on the basis, so a test pins it.

    Returns:
        (B, 8, I, k, k), with I = 1 for a scalar input and 8 for a regular one. Each of the B
        filters has unit norm per output orientation, on average. It is cached: do not modify it.
    """
    with warnings.catch_warnings(), torch.device("cpu"), torch.no_grad():
        warnings.simplefilter("ignore")  # escnn's use of deprecated NumPy and PyTorch calls
        from escnn import gspaces, nn

        space = gspaces.rot2dOnR2(ORIENTATIONS)
        source = space.trivial_repr if scalar_input else space.regular_repr
        conv = nn.R2Conv(
            nn.FieldType(space, [source]),
            nn.FieldType(space, [space.regular_repr]),
            kernel_size,
            frequencies_cutoff=lambda radius: 3 * radius,
            bias=False,
            initialize=False,
            recompute=True,  # escnn's cache may hold a basis that was moved to another device
        )
        basis = torch.stack([conv.basisexpansion(unit) for unit in torch.eye(len(conv.weights))])
    basis = basis * (math.sqrt(ORIENTATIONS) / basis.flatten(1).norm(dim=1))[:, None, None, None]
    return basis.unflatten(-1, (kernel_size, kernel_size))
