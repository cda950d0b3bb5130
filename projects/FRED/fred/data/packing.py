"""Sends a batch from a DataLoader worker in one block of shared memory.

PyTorch shares each tensor through a separate file descriptor. For the hundreds of small tensors
in a batch, that takes longer than a training step on a GPU.
"""

import io
import pickle
from typing import Any, NamedTuple

import torch
from torch import Tensor

_ALIGNMENT = 16  # bytes


class PackedBatch(NamedTuple):
    pickled: bytes  # the pickled batch, with each tensor replaced by its layout in the block
    block: Tensor  # (B,) uint8


def _get_view(block: Tensor, offset: int, dtype: torch.dtype, shape: Any, strides: Any) -> Tensor:
    return block[offset:].view(dtype).as_strided(shape, strides)


def pack_batch(batch: Any) -> PackedBatch:
    """Pack a batch. Each tensor keeps its strides, so images stay channels-last."""
    tensors, size = [], 0

    class Pickler(pickle.Pickler):
        def persistent_id(self, item: Any) -> tuple | None:
            nonlocal size
            if type(item) is not Tensor:
                return None
            layout = size, item.dtype, tuple(item.shape), torch.empty_like(item).stride()
            tensors.append((item, layout))
            size += -(-item.nbytes // _ALIGNMENT) * _ALIGNMENT
            return layout

    pickled = io.BytesIO()
    Pickler(pickled).dump(batch)
    block = torch.empty(size, dtype=torch.uint8)
    for tensor, layout in tensors:
        _get_view(block, *layout).copy_(tensor)
    return PackedBatch(pickled.getvalue(), block)


def unpack_batch(packed: PackedBatch) -> Any:
    """Invert `pack_batch`. The tensors are views of the block."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, layout: tuple) -> Tensor:
            return _get_view(packed.block, *layout)

    return Unpickler(io.BytesIO(packed.pickled)).load()
