"""Triton kernels for training, as the `torch.library` operators `torch.ops.fred.*`.

The PyTorch code of each layer is its kernel's reference, and runs unless `use_kernels` is active.
Only that function imports Triton.
"""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager

is_enabled = False  # `torch.compile` can guard on a global, but not on a `ContextVar`.


@contextmanager
def use_kernels(enabled: bool = True) -> Iterator[None]:
    """Run the layers' kernels in this context. Tensors must be on a GPU, or Triton interpreted."""
    global is_enabled
    for name in ("alignment", "norm", "sampling") if enabled else ():
        importlib.import_module(f".{name}", __name__)  # This registers the operators.
    previous, is_enabled = is_enabled, enabled
    try:
        yield
    finally:
        is_enabled = previous
