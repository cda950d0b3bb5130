"""Steerable convolution, and its folded form for inference."""

import copy
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .basis import get_steerable_basis
from .norm import FieldBatchNorm, apply_residual_and_relu, expand_to_channels


class SteerableConv(nn.Module):
    """A convolution to regular fields, with an optional norm, residual and ReLU.

    The filter is expanded from its coefficients at every call, so it is never stale. Strided
    layers are equivariant on odd sizes only.

    Args:
        scalar_input: the input fields are single channels with no orientation, such as colors.
        norms: 0 for a bias, 1 for a batch norm, or one norm for each pyramid level.
        gain: scales the initial coefficients; 1 is He's initialization.
    """

    basis: Tensor

    def __init__(
        self,
        in_fields: int,
        out_fields: int,
        kernel_size: int,
        *,
        stride: int = 1,
        scalar_input: bool = False,
        norms: int = 0,
        relu: bool = False,
        gain: float = 1.0,
    ) -> None:
        super().__init__()
        self.stride, self.padding, self.relu = stride, kernel_size // 2, relu
        basis = get_steerable_basis(kernel_size, scalar_input)
        self.register_buffer("basis", basis.clone(), persistent=False)
        std = gain * math.sqrt(2 / (in_fields * len(basis)))
        self.coefficients = nn.Parameter(torch.randn(out_fields, in_fields, len(basis)) * std)
        self.bias = None if norms else nn.Parameter(torch.zeros(out_fields))
        self.norms = nn.ModuleList(FieldBatchNorm(out_fields) for _ in range(norms))

    def _expand_filters(self, coefficients: Tensor) -> Tensor:
        weight = torch.einsum("oib,bghyx->ogyxih", coefficients, self.basis)
        return weight.flatten(4).flatten(0, 1).permute(0, 3, 1, 2)  # channels last

    def compute_filters(self, level: int = 0) -> tuple[Tensor, Tensor]:
        """Return this layer's ordinary weight and bias, with its norm's statistics folded in."""
        if self.bias is not None:
            return self._expand_filters(self.coefficients), expand_to_channels(self.bias)
        norm = self.norms[level]
        assert isinstance(norm, FieldBatchNorm)
        scale, shift = norm.compute_affine()
        weight = self._expand_filters(self.coefficients * scale[:, None, None])
        return weight, expand_to_channels(shift)

    def _convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if self.padding or not weight.requires_grad:
            return F.conv2d(x, weight, bias, self.stride, self.padding)
        # A 1 x 1 filter is a matrix product. oneDNN's strided weight gradient kernel overruns its
        # workspace if there are fewer input channels than its block size (oneDNN issue 6035).
        cells = x[..., :: self.stride, :: self.stride].permute(0, 2, 3, 1)
        return F.linear(cells, weight.flatten(1), bias).permute(0, 3, 1, 2)

    def forward(self, x: Tensor, level: int = 0, residual: Tensor | None = None) -> Tensor:
        """Map (N, C, H, W) features to (N, 8 out_fields, H', W')."""
        if self.training and self.norms:
            x = self._convolve(x, self._expand_filters(self.coefficients))
            return self.norms[level](x, residual, self.relu)
        x = self._convolve(x, *self.compute_filters(level))
        return apply_residual_and_relu(x, residual, self.relu)


class FoldedConv(nn.Module):
    """A `SteerableConv` in evaluation, as ordinary filters that were expanded once."""

    def __init__(self, conv: SteerableConv, dtype: torch.dtype) -> None:
        super().__init__()
        self.stride, self.padding, self.relu = conv.stride, conv.padding, conv.relu
        levels = range(max(len(conv.norms), 1))
        weights, biases = zip(*map(conv.compute_filters, levels), strict=True)
        self.weights = nn.ParameterList(weight.detach().to(dtype) for weight in weights)
        self.biases = nn.ParameterList(bias.detach().to(dtype) for bias in biases)

    def compute_filters(self, level: int = 0) -> tuple[Tensor, Tensor]:
        level = min(level, len(self.weights) - 1)  # without norms, all levels share one filter
        return self.weights[level], self.biases[level]

    def forward(self, x: Tensor, level: int = 0, residual: Tensor | None = None) -> Tensor:
        weight, bias = self.compute_filters(level)
        x = F.conv2d(x.to(weight.dtype), weight, bias, self.stride, self.padding)
        return apply_residual_and_relu(x, residual, self.relu)


def replace_modules(model: nn.Module, module_type: type, build: Callable[[Any], nn.Module]) -> None:
    """Replace each submodule whose type is exactly `module_type` by `build(submodule)`."""
    for parent in list(model.modules()):
        for name, child in parent.named_children():
            if type(child) is module_type:
                setattr(parent, name, build(child))


def fold_filters[Model: nn.Module](model: Model, dtype: torch.dtype = torch.float32) -> Model:
    """Return a copy of `model` for inference, with ordinary convolutions of `dtype` filters."""
    model = copy.deepcopy(model)
    replace_modules(model, SteerableConv, lambda conv: FoldedConv(conv, dtype))
    return model.eval().requires_grad_(False)
