"""Bilinear sampling: a weighted sum of four rows of a table, for each point."""

# mypy: disable-error-code="no-untyped-def"

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK_VALUES = 2048


@triton.jit(do_not_specialize=["R", "K"])
def _sum_taps(table, indices, weights, output, R, K, C, SAMPLES: tl.constexpr, WIDTH: tl.constexpr):
    sample = tl.program_id(0).to(tl.int64) * SAMPLES + tl.arange(0, SAMPLES)
    channel, is_sample = tl.arange(0, WIDTH)[None], sample < R * K
    mask = is_sample[:, None] & (channel < C)
    total = tl.zeros((SAMPLES, WIDTH), tl.float32)
    for tap in tl.static_range(4):
        offset = (tap * K + sample % K) * R + sample // K
        row = tl.load(indices + offset, is_sample, 0).to(tl.int64)[:, None]
        values = tl.load(table + row * C + channel, mask, 0.0).to(tl.float32)
        total += tl.load(weights + offset, is_sample, 0.0)[:, None] * values
    tl.store(output + sample[:, None] * C + channel, total, mask)


@triton.jit(do_not_specialize=["R", "K"])
def _scatter_gradients(
    table,
    indices,
    weights,
    grad,
    grad_table,
    grad_weights,
    R,
    K,
    C,
    SAMPLES: tl.constexpr,
    WIDTH: tl.constexpr,
):
    sample = tl.program_id(0).to(tl.int64) * SAMPLES + tl.arange(0, SAMPLES)
    channel, is_sample = tl.arange(0, WIDTH)[None], sample < R * K
    mask = is_sample[:, None] & (channel < C)
    gradient = tl.load(grad + sample[:, None] * C + channel, mask, 0.0).to(tl.float32)
    for tap in tl.static_range(4):
        offset = (tap * K + sample % K) * R + sample // K
        address = tl.load(indices + offset, is_sample, 0).to(tl.int64)[:, None] * C + channel
        values = tl.load(table + address, mask, 0.0).to(tl.float32)
        tl.store(grad_weights + offset, tl.sum(values * gradient, 1), is_sample)
        weight = tl.load(weights + offset, is_sample, 0.0)[:, None]
        tl.atomic_add(grad_table + address, gradient * weight, mask, sem="relaxed")


def _launch_kernel(kernel: Any, table: Tensor, indices: Tensor, *tensors: Tensor) -> None:
    _, point_count, row_count = indices.shape
    width = triton.next_power_of_2(table.shape[1])
    samples = max(_BLOCK_VALUES // width, 1)
    sizes = row_count, point_count, table.shape[1], samples, width
    pointers = (tensor.contiguous() for tensor in (table, indices, *tensors))
    kernel[(triton.cdiv(row_count * point_count, samples),)](*pointers, *sizes)


def _allocate_samples(table: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
    return table.new_empty(indices.shape[2], indices.shape[1], table.shape[1])


def _allocate_gradients(
    table: Tensor, indices: Tensor, weights: Tensor, grad: Tensor
) -> tuple[Tensor, Tensor]:
    return table.new_zeros(table.shape, dtype=torch.float32), weights.new_empty(weights.shape)


@torch.library.custom_op("fred::interpolate_rows", mutates_args=())
def interpolate_rows(table: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
    """Map a (T, C) table, with (4, K, R) indices and fp32 weights, to (R, K, C) samples."""
    samples = _allocate_samples(table, indices, weights)
    _launch_kernel(_sum_taps, table, indices, weights, samples)
    return samples


@torch.library.custom_op("fred::interpolate_rows_backward", mutates_args=())
def interpolate_rows_backward(
    table: Tensor, indices: Tensor, weights: Tensor, grad: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the fp32 gradients of `table` and `weights`, from the (R, K, C) `grad`."""
    gradients = _allocate_gradients(table, indices, weights, grad)
    _launch_kernel(_scatter_gradients, table, indices, weights, grad, *gradients)
    return gradients


def _save_inputs(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _compute_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor, None, Tensor]:
    table, indices, weights = ctx.saved_tensors
    grad_table, grad_weights = interpolate_rows_backward(table, indices, weights, grad)
    return grad_table.to(table.dtype), None, grad_weights


interpolate_rows.register_fake(_allocate_samples)
interpolate_rows_backward.register_fake(_allocate_gradients)
interpolate_rows.register_autograd(_compute_gradients, setup_context=_save_inputs)
