"""The field norm in training, fused with a residual and a ReLU.

Each pass is two operators, a reduction and an elementwise one, so that ranks can add their sums in
between. Maps are channels-last (N, 8 F, H, W), and are read as R = N H W rows. Sums are (2 F + 1,):
two sums for each field, and the number of values in each of them.
"""

# mypy: disable-error-code="no-untyped-def"

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK_VALUES = 2048
_MAX_REDUCTION_PROGRAMS = 1024  # More would contend for the atomic additions.


@triton.jit
def _locate_block(block, R, C, ROWS: tl.constexpr, WIDTH: tl.constexpr):
    row, channel = block.to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.arange(0, WIDTH)[None]
    return row[:, None] * C + channel, (row[:, None] < R) & (channel < C)


@triton.jit
def _load_fields(values, C, WIDTH: tl.constexpr):
    channel = tl.arange(0, WIDTH)[None]
    return tl.load(values + channel // 8, channel < C, 0.0)


@triton.jit
def _load_means(sums, C, WIDTH: tl.constexpr):
    count = tl.load(sums + C // 4)
    return _load_fields(sums, C, WIDTH) / count, _load_fields(sums + C // 8, C, WIDTH) / count


@triton.jit
def _add_sums(sums, first, second, R, C, WIDTH: tl.constexpr):
    field = tl.arange(0, WIDTH // 8)
    first = tl.sum(tl.reshape(tl.sum(first, 0), (WIDTH // 8, 8)), 1)
    second = tl.sum(tl.reshape(tl.sum(second, 0), (WIDTH // 8, 8)), 1)
    tl.atomic_add(sums + field, first, field < C // 8, sem="relaxed")
    tl.atomic_add(sums + C // 8 + field, second, field < C // 8, sem="relaxed")
    if tl.program_id(0) == 0:
        tl.store(sums + C // 4, 8.0 * R)


@triton.jit
def _load_gradient(grad, y, address, mask, RELU: tl.constexpr):
    gradient = tl.load(grad + address, mask, 0.0).to(tl.float32)
    if RELU:
        gradient = tl.where(tl.load(y + address, mask, 0.0).to(tl.float32) <= 0, 0.0, gradient)
    return gradient


@triton.jit(do_not_specialize=["R"])
def _sum_moments(x, sums, R, C, ROWS: tl.constexpr, WIDTH: tl.constexpr):
    first, second = tl.zeros((ROWS, WIDTH), tl.float32), tl.zeros((ROWS, WIDTH), tl.float32)
    block = tl.program_id(0)
    while block * ROWS < R:
        address, mask = _locate_block(block, R, C, ROWS, WIDTH)
        values = tl.load(x + address, mask, 0.0).to(tl.float32)
        first += values
        second += values * values
        block += tl.num_programs(0)
    _add_sums(sums, first, second, R, C, WIDTH)


@triton.jit(do_not_specialize=["R"])
def _normalize_block(
    x,
    residual,
    sums,
    weight,
    bias,
    y,
    moments,
    eps,
    RELU: tl.constexpr,
    R,
    C,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
):
    mean, square = _load_means(sums, C, WIDTH)
    variance = tl.maximum(square - mean * mean, 0.0)
    inverse = tl.rsqrt(variance + eps)
    address, mask = _locate_block(tl.program_id(0), R, C, ROWS, WIDTH)
    values = (tl.load(x + address, mask, 0.0).to(tl.float32) - mean) * inverse
    values = values * _load_fields(weight, C, WIDTH) + _load_fields(bias, C, WIDTH)
    if residual is not None:
        values += tl.load(residual + address, mask, 0.0).to(tl.float32)
    if RELU:
        values = tl.where(values < 0, 0.0, values)  # Unlike a maximum, this propagates NaN.
    tl.store(y + address, values, mask)
    if tl.program_id(0) == 0:
        channel = tl.arange(0, WIDTH)[None]
        is_first = (channel < C) & (channel % 8 == 0)
        tl.store(moments + channel // 8, mean, is_first)
        tl.store(moments + C // 8 + channel // 8, variance, is_first)
        tl.store(moments + C // 4 + channel // 8, inverse, is_first)


@triton.jit(do_not_specialize=["R"])
def _sum_gradients(
    x, y, grad, moments, sums, RELU: tl.constexpr, R, C, ROWS: tl.constexpr, WIDTH: tl.constexpr
):
    mean, inverse = _load_fields(moments, C, WIDTH), _load_fields(moments + C // 4, C, WIDTH)
    first, second = tl.zeros((ROWS, WIDTH), tl.float32), tl.zeros((ROWS, WIDTH), tl.float32)
    block = tl.program_id(0)
    while block * ROWS < R:
        address, mask = _locate_block(block, R, C, ROWS, WIDTH)
        gradient = _load_gradient(grad, y, address, mask, RELU)
        first += gradient * (tl.load(x + address, mask, 0.0).to(tl.float32) - mean) * inverse
        second += gradient
        block += tl.num_programs(0)
    _add_sums(sums, first, second, R, C, WIDTH)


@triton.jit(do_not_specialize=["R"])
def _backpropagate_block(
    x,
    y,
    grad,
    moments,
    sums,
    weight,
    grad_x,
    grad_residual,
    RELU: tl.constexpr,
    R,
    C,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
):
    mean, inverse = _load_fields(moments, C, WIDTH), _load_fields(moments + C // 4, C, WIDTH)
    slope, offset = _load_means(sums, C, WIDTH)
    address, mask = _locate_block(tl.program_id(0), R, C, ROWS, WIDTH)
    gradient = _load_gradient(grad, y, address, mask, RELU)
    if grad_residual is not None:
        tl.store(grad_residual + address, gradient, mask)
    normalized = (tl.load(x + address, mask, 0.0).to(tl.float32) - mean) * inverse
    scale = inverse * _load_fields(weight, C, WIDTH)
    tl.store(grad_x + address, scale * (gradient - offset - normalized * slope), mask)


def _launch_kernel(kernel: Any, x: Tensor, *arguments: Any, is_reduction: bool = False) -> None:
    channel_count = x.shape[1]
    row_count, width = x.numel() // channel_count, triton.next_power_of_2(channel_count)
    rows = max(_BLOCK_VALUES // width, 1)
    program_count = triton.cdiv(row_count, rows)
    if is_reduction:
        program_count = min(triton.cdiv(program_count, 4), _MAX_REDUCTION_PROGRAMS)
    kernel[(program_count,)](x, *arguments, row_count, channel_count, rows, width)


def _allocate_sums(x: Tensor, *_: Any) -> Tensor:
    return x.new_zeros(x.shape[1] // 4 + 1, dtype=torch.float32)


def _allocate_output(x: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return torch.empty_like(x), x.new_empty(3, x.shape[1] // 8, dtype=torch.float32)


def _allocate_gradients(x: Tensor, *arguments: Any) -> list[Tensor]:
    has_residual = arguments[-1]
    return [torch.empty_like(x) for _ in range(1 + has_residual)]


@torch.library.custom_op("fred::sum_field_moments", mutates_args=())
def sum_field_moments(x: Tensor) -> Tensor:
    """Return the sums of each field's values and of their squares."""
    sums = _allocate_sums(x)
    _launch_kernel(_sum_moments, x, sums, is_reduction=True)
    return sums


@torch.library.custom_op("fred::normalize_fields", mutates_args=())
def normalize_fields(
    x: Tensor,
    residual: Tensor | None,
    sums: Tensor,
    weight: Tensor,
    bias: Tensor,
    eps: float,
    relu: bool,
) -> tuple[Tensor, Tensor]:
    """Return the output, and the (3, F) moments: mean, variance and inverse deviation."""
    y, moments = _allocate_output(x)
    _launch_kernel(_normalize_block, x, residual, sums, weight, bias, y, moments, eps, relu)
    return y, moments


@torch.library.custom_op("fred::sum_field_gradients", mutates_args=())
def sum_field_gradients(x: Tensor, y: Tensor, grad: Tensor, moments: Tensor, relu: bool) -> Tensor:
    """Return the sums that are the gradients of each field's weight and bias."""
    sums = _allocate_sums(x)
    _launch_kernel(_sum_gradients, x, y, grad, moments, sums, relu, is_reduction=True)
    return sums


@torch.library.custom_op("fred::normalize_fields_backward", mutates_args=())
def normalize_fields_backward(
    x: Tensor,
    y: Tensor,
    grad: Tensor,
    moments: Tensor,
    sums: Tensor,
    weight: Tensor,
    relu: bool,
    has_residual: bool,
) -> list[Tensor]:
    """Return the gradient of `x`, followed by that of the residual if there is one."""
    gradients = _allocate_gradients(x, has_residual)
    outputs = gradients[0], gradients[1] if has_residual else None
    _launch_kernel(_backpropagate_block, x, y, grad, moments, sums, weight, *outputs, relu)
    return gradients


sum_field_moments.register_fake(_allocate_sums)
normalize_fields.register_fake(_allocate_output)
sum_field_gradients.register_fake(_allocate_sums)
normalize_fields_backward.register_fake(_allocate_gradients)
