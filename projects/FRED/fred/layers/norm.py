"""Batch normalization with statistics shared by a field's eight orientations."""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from . import kernels
from .basis import ORIENTATIONS

_EPS = 1e-5
_MOMENTUM = 0.1


def expand_to_channels(per_field: Tensor) -> Tensor:
    """Repeat (..., F) values to (..., 8 F)."""
    return per_field.repeat_interleave(ORIENTATIONS, -1)


def apply_residual_and_relu(x: Tensor, residual: Tensor | None, relu: bool) -> Tensor:
    """Add `residual` to `x` and apply a ReLU, each optionally and in place."""
    if residual is not None:
        x = x.add_(residual)
    return x.relu_() if relu else x


def sum_over_ranks(sums: Tensor) -> Tensor:
    """Return the element-wise sum over all ranks, or `sums` itself without a process group."""
    if dist.is_available() and dist.is_initialized():
        sums = sums.clone()
        dist.all_reduce(sums)
    return sums


def _compute_field_means(sums: Tensor, count: int) -> Tensor:
    """Reduce (S, 8 F) sums of `count` values to (S, F) means over orientations and ranks."""
    sums = sums.unflatten(1, (-1, ORIENTATIONS)).mean(2)
    packed = sum_over_ranks(F.pad(sums, (0, 1), value=count))
    return packed[:, :-1] / packed[:, -1:]


def _scale_and_shift(x: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """Return x * scale + shift per field, in one pass that keeps the dtype and layout of x."""
    scale, shift = expand_to_channels(scale), expand_to_channels(shift)
    zero = torch.zeros_like(scale)
    return F.batch_norm(x, zero, zero + (1 - _EPS), scale, shift, eps=_EPS)


class _NormalizeFields(torch.autograd.Function):
    """PyTorch's per-channel kernels do the reductions, which are then pooled per field.

    A 5-D view would force layout copies, and autograd would make twice the passes.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        count = x.numel() // x.shape[1]
        # Compiled, the statistics take the input's dtype, and the cast is free.
        source = x.to(weight.dtype) if torch.compiler.is_compiling() else x
        _, mean, inverse = torch.native_batch_norm(
            source, expand_to_channels(weight), None, None, None, True, 0.0, _EPS
        )
        moments = torch.stack([mean, inverse**-2 - _EPS + mean**2])
        mean, square = _compute_field_means(moments * count, count)
        variance = (square - mean**2).clamp(min=0)
        inverse = (variance + _EPS).rsqrt()
        ctx.save_for_backward(x, weight, mean, inverse)
        ctx.mark_non_differentiable(mean, variance)
        return _scale_and_shift(x, weight * inverse, bias - mean * weight * inverse), mean, variance

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, weight, mean, inverse = ctx.saved_tensors
        grad = grad.contiguous(memory_format=torch.channels_last)
        weights, means, inverses = expand_to_channels(torch.stack([weight, mean, inverse]))
        sums = torch.ops.aten.native_batch_norm_backward(
            grad, x, weights, None, None, means, inverses, True, _EPS, [False, True, True]
        )
        sums = torch.stack(sums[1:])  # of grad * normalized x, and of grad
        slope, offset = _compute_field_means(sums, x.numel() // x.shape[1])
        scale = weight * inverse
        slope = -scale * slope * inverse
        grad_x = _scale_and_shift(x, slope, -scale * offset - slope * mean)
        grad_x.addcmul_(grad, expand_to_channels(scale).to(grad.dtype)[:, None, None])
        grad_weight, grad_bias = sums.unflatten(1, (-1, ORIENTATIONS)).sum(2)
        return grad_x, grad_weight, grad_bias


class _NormalizeFieldsFused(torch.autograd.Function):
    """`_NormalizeFields` and `apply_residual_and_relu`, as the operators of `kernels.norm`."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, residual: Tensor | None, relu: bool
    ) -> tuple[Tensor, Tensor]:
        ops, x = torch.ops.fred, x.contiguous(memory_format=torch.channels_last)
        if residual is not None:
            residual = residual.contiguous(memory_format=torch.channels_last)
        sums = sum_over_ranks(ops.sum_field_moments(x))
        y, moments = ops.normalize_fields(x, residual, sums, weight, bias, _EPS, relu)
        ctx.relu, ctx.has_residual = relu, residual is not None
        ctx.save_for_backward(x, y if relu else x, moments, weight)  # Only a ReLU's output is read.
        ctx.mark_non_differentiable(moments)
        return y, moments

    @staticmethod
    def backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        ops, (x, y, moments, weight) = torch.ops.fred, ctx.saved_tensors
        grad = grad.contiguous(memory_format=torch.channels_last)
        sums = ops.sum_field_gradients(x, y, grad, moments, ctx.relu)
        gradients = ops.normalize_fields_backward(
            x, y, grad, moments, sum_over_ranks(sums), weight, ctx.relu, ctx.has_residual
        )
        grad_weight, grad_bias = sums[:-1].chunk(2)
        return (
            gradients[0],
            grad_weight,
            grad_bias,
            gradients[1] if ctx.has_residual else None,
            None,
        )


class FieldBatchNorm(nn.Module):
    """Batch norm with one mean, variance, scale and shift per field, shared by all ranks."""

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, fields: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(fields))
        self.bias = nn.Parameter(torch.zeros(fields))
        self.register_buffer("running_mean", torch.zeros(fields))
        self.register_buffer("running_var", torch.ones(fields))

    def compute_affine(self) -> tuple[Tensor, Tensor]:
        """Return the (F,) scale and shift that this layer applies in evaluation mode."""
        scale = self.weight * (self.running_var + _EPS).rsqrt()
        return scale, self.bias - self.running_mean * scale

    def forward(self, x: Tensor, residual: Tensor | None = None, relu: bool = False) -> Tensor:
        """Normalize (N, 8 F, H, W) features, and then apply the optional residual and ReLU."""
        if not self.training:
            scale, shift = expand_to_channels(torch.stack(self.compute_affine()))[..., None, None]
            return apply_residual_and_relu((x * scale + shift).to(x.dtype), residual, relu)
        if kernels.is_enabled:
            x, moments = _NormalizeFieldsFused.apply(x, self.weight, self.bias, residual, relu)
        else:
            x, *moments = _NormalizeFields.apply(x, self.weight, self.bias)
            x = apply_residual_and_relu(x, residual, relu)
        # Compiled code ignores `mark_non_differentiable`, and would tie the buffers to the graph.
        self.running_mean.lerp_(moments[0].detach(), _MOMENTUM)
        self.running_var.lerp_(moments[1].detach(), _MOMENTUM)
        return x
