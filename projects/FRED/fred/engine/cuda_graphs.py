"""Replays the forward and backward passes of a training step as a CUDA graph."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from fred.modeling.targets import TrainingBatch


class _Capture(NamedTuple):
    """A graph, and the tensors that each replay reads and overwrites."""

    graph: torch.cuda.CUDAGraph
    inputs: list[Tensor]
    losses: dict[str, Tensor]
    gradients: list[Tensor | None]


class GraphedPasses:
    """Calls `run_passes` through one CUDA graph for each shape of batch.

    The first batch of a shape runs eagerly, which compiles kernels and initializes libraries. The
    second is captured. The graphs share one memory pool, so results are valid until the next call.

    Args:
        run_passes: sets the gradients of `model` from a batch, and returns detached losses. It must
            not synchronize with the device, nor read host values that change between steps.
    """

    def __init__(
        self, model: nn.Module, run_passes: Callable[[TrainingBatch], dict[str, Tensor]]
    ) -> None:
        self._run_passes = run_passes
        self._modules, self._parameters = list(model.modules()), list(model.parameters())
        self._stream = torch.cuda.Stream()
        self._modes: list[bool] = []
        self._captures: dict[tuple[torch.Size, ...], _Capture | None] = {}

    def __call__(self, batch: TrainingBatch) -> dict[str, Tensor]:
        # Freezing a norm or a parameter changes the kernels, which invalidates all graphs.
        modes = [m.training for m in self._modules] + [p.requires_grad for p in self._parameters]
        if modes != self._modes:
            self._modes, self._captures, self._pool = modes, {}, torch.cuda.graph_pool_handle()
        inputs = pytree.tree_leaves(batch)
        shapes = tuple(tensor.shape for tensor in inputs)
        if shapes not in self._captures:
            self._captures[shapes] = None
            return self._run_eagerly(batch)
        capture = self._captures[shapes] = self._captures[shapes] or self._capture(batch)
        for target, source in zip(capture.inputs, inputs, strict=True):
            target.copy_(source)
        capture.graph.replay()
        for parameter, gradient in zip(self._parameters, capture.gradients, strict=True):
            parameter.grad = gradient
        return capture.losses

    def _run_eagerly(self, batch: TrainingBatch) -> dict[str, Tensor]:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            losses = self._run_passes(batch)
        torch.cuda.current_stream().wait_stream(self._stream)
        return losses

    def _capture(self, batch: TrainingBatch) -> _Capture:
        batch, graph = pytree.tree_map(torch.clone, batch), torch.cuda.CUDAGraph()
        # In the default mode, the loader's thread could not pin memory during the capture.
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            losses = self._run_passes(batch)
        gradients = [parameter.grad for parameter in self._parameters]
        return _Capture(graph, pytree.tree_leaves(batch), losses, gradients)
