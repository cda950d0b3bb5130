"""Compilation of the losses' geometry, whose thousands of small kernels would leave a GPU idle."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

_IS_ENABLED = ContextVar("compiled_geometry", default=False)


@contextmanager
def use_compiled_geometry(enabled: bool) -> Iterator[None]:
    """Run the `make_compilable` functions compiled within this context, if `enabled`."""
    token = _IS_ENABLED.set(enabled)
    try:
        yield
    finally:
        _IS_ENABLED.reset(token)


def make_compilable[Result](function: Callable[..., Result]) -> Callable[..., Result]:
    """Wrap a function of tensors with a common first dimension. It compiles once for all sizes."""
    compiled = functools.cache(lambda: torch.compile(function, dynamic=False))

    @functools.wraps(function)
    def run(*tensors: Tensor) -> Result:
        if not _IS_ENABLED.get() or len(tensors[0]) < 2:  # PyTorch specializes on sizes 0 and 1
            return function(*tensors)
        copies = [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors]
        for copy in copies:
            torch._dynamo.maybe_mark_dynamic(copy, 0)
        return compiled()(*copies)

    return run
