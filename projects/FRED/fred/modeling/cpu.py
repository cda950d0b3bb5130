"""Faster replacements for a folded model's layers, for eager inference on a CPU."""

from typing import Any

import torch
from torch import Tensor, nn

from fred.layers import FoldedConv, Grid, InvariantDeformConv, replace_modules

from .resnet import StemPool

_ROW_MULTIPLE = 128


class _OneDnnConv(nn.Module):
    """A oneDNN convolution with prepacked filters, and a fused residual addition and ReLU.

    The result overwrites `residual`.
    """

    def __init__(self, conv: FoldedConv) -> None:
        super().__init__()
        self.conv, self.compute_filters = conv, conv.compute_filters
        self._packed: dict[int, Tensor] = {}

    def forward(self, x: Tensor, level: int = 0, residual: Tensor | None = None) -> Tensor:
        conv, ops = self.conv, torch.ops.mkldnn
        weight, bias = conv.compute_filters(level)
        x, shape = x.to(weight.dtype), ([conv.padding] * 2, [conv.stride] * 2, [1, 1], 1)
        if level not in self._packed:
            self._packed[level] = ops._reorder_convolution_weight(weight, *shape, list(x.shape))
        weight = self._packed[level]
        if residual is None:
            activation = "relu" if conv.relu else "none"
            return ops._convolution_pointwise(x, weight, bias, *shape, activation, [], "")
        fused: tuple[Any, ...] = "add", None, "relu" if conv.relu else None, [], None
        return ops._convolution_pointwise_.binary(
            residual.to(x.dtype), x, weight, bias, *shape, *fused
        )


class _MaximumPool(nn.Module):
    """`StemPool` on odd sides. PyTorch's kernel is slow, because it also finds indices."""

    def forward(self, x: Tensor) -> Tensor:
        dtype = x.dtype
        x = x.view(torch.int16) if x.element_size() == 2 else x  # positive floats sort as integers
        for axis in (2, 3):
            lines = x.movedim(axis, 0)
            pooled, between = torch.empty_like(lines[::2]), lines[1::2]
            torch.maximum(lines[:-1:2], between, out=pooled[:-1])
            pooled[-1] = lines[-1]
            torch.maximum(pooled[1:], between, out=pooled[1:])
            x = pooled.movedim(0, axis)
        return x.view(dtype)


class _PaddedRows(nn.Module):
    """Rounds the row count up, because oneDNN builds and caches a kernel for each count."""

    def __init__(self, conv: InvariantDeformConv) -> None:
        super().__init__()
        self.conv, self.make_invariant = conv, conv.make_invariant

    def forward(self, table: Tensor, grid: Grid, rows: Tensor, offsets: Tensor) -> Tensor:
        count = len(rows)
        padded = torch.arange(count + -count % _ROW_MULTIPLE) % max(count, 1)
        return self.conv(table, grid, rows[padded], offsets[padded])[:count]


def use_cpu_kernels(model: nn.Module, dtype: torch.dtype) -> None:
    """Replace the layers of a model from `fold_filters`. It then supports only eager inference."""
    if not model.get_submodule("backbone").size_divisibility:  # padding would make the sides even
        replace_modules(model, StemPool, lambda _: _MaximumPool())
    replace_modules(model, InvariantDeformConv, _PaddedRows)
    if torch.backends.mkldnn.is_available() and (
        dtype == torch.float32
        or (dtype == torch.bfloat16 and torch.ops.mkldnn._is_mkldnn_bf16_supported())
    ):
        replace_modules(model, FoldedConv, _OneDnnConv)
