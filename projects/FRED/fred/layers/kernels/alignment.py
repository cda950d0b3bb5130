"""Orientation alignment: a fractional roll of each field's eight orientations."""

# mypy: disable-error-code="no-untyped-def"

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK_VALUES = 1024


@triton.jit
def _roll_values(rows, steps, output, count, C, BLOCK: tl.constexpr):
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = index < count
    step = tl.load(steps + index // C, mask, 0.0)
    integer_step = tl.floor(step)
    # The bit mask wraps around the field, so that not even a NaN step reads outside it.
    field, source = rows + (index - index % 8), index + integer_step.to(tl.int32)
    first = tl.load(field + (source & 7), mask, 0.0).to(tl.float32)
    second = tl.load(field + ((source + 1) & 7), mask, 0.0).to(tl.float32)
    tl.store(output + index, first + (second - first) * (step - integer_step), mask)


def _allocate_rows(rows: Tensor, steps: Tensor) -> Tensor:
    return rows.new_empty(rows.shape)


@torch.library.custom_op("fred::roll_fields", mutates_args=())
def roll_fields(rows: Tensor, steps: Tensor) -> Tensor:
    """Roll the fields of (R, 8 F) rows back by (R,) fp32 `steps`, which get no gradient."""
    output, count = _allocate_rows(rows, steps), rows.numel()
    pointers = rows.contiguous(), steps.contiguous(), output
    _roll_values[(triton.cdiv(count, _BLOCK_VALUES),)](
        *pointers, count, rows.shape[1], _BLOCK_VALUES
    )
    return output


def _save_steps(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])


def _compute_gradients(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
    return roll_fields(grad, -ctx.saved_tensors[0]), None  # The transpose is the opposite roll.


roll_fields.register_fake(_allocate_rows)
roll_fields.register_autograd(_compute_gradients, setup_context=_save_steps)
