"""One training step, as the inner trainer that Detectron2's `DefaultTrainer` calls."""

import functools
import logging
import math
import multiprocessing
import signal
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from detectron2.engine import AMPTrainer
from detectron2.utils import comm
from detectron2.utils.events import get_event_storage
from torch import Tensor, nn

from fred.layers import use_kernels
from fred.modeling import FRED
from fred.modeling.devices import use_precision

from .acceleration import Acceleration
from .cuda_graphs import GraphedPasses
from .hooks import STOP_SIGNALS, override_signal_handlers

logger = logging.getLogger(__name__)

_MAX_CONSECUTIVE_SKIPS = 3
_MAX_CONSECUTIVE_OVERFLOWS = 50  # in fp16; the loss scale has then fallen by a factor of 2 ** 50


class TrainingStep(AMPTrainer):
    """Adds bf16, the CPU and gradient clipping to `AMPTrainer`, with one device sync per step.

    Args:
        clip_norm: the maximum total gradient norm.
        after_backward: called between the backward pass and the optimizer's step.
    """

    def __init__(
        self,
        model: FRED,
        optimizer: torch.optim.Optimizer,
        device: torch.device,
        dtype: torch.dtype,
        clip_norm: float | None,
        after_backward: Callable[[], None],
    ) -> None:
        scaler = torch.amp.GradScaler(device.type, enabled=dtype == torch.float16)
        super().__init__(model, (), optimizer, grad_scaler=scaler)
        self.device, self.dtype, self.clip_norm = device, dtype, clip_norm or math.inf
        self._after_backward, self._consecutive_skips = after_backward, 0
        state = model.state_dict()  # Only stored buffers, such as running statistics, are restored.
        self._state_buffers = [buffer for name, buffer in model.named_buffers() if name in state]
        self._buffer_backups = [buffer.clone() for buffer in self._state_buffers]
        self._batches: Iterator[Any] | None = None
        self._workers: set[Any] = set()
        self._uses_kernels = False
        self._graphs: GraphedPasses | None = None
        self._prefetched: Any = None

    def set_acceleration(self, acceleration: Acceleration) -> None:
        """Choose how the passes run. Call this before `model` is wrapped for several ranks."""
        self._uses_kernels = acceleration.kernels
        if acceleration.compile:
            logger.info("Compiling the network. It takes a few minutes once, and is cached.")
            self.model.compile_network()
        if acceleration.cuda_graph:
            run_passes = functools.partial(self._run_passes, self.model.compute_losses)
            self._graphs = GraphedPasses(self.model, run_passes)

    def start_workers(self) -> None:
        """Start DataLoader workers with SIGINT and SIGTERM blocked.

        A terminal or a scheduler signals every process of a job. If that killed a worker, the
        loader would raise an error before the checkpoint is saved.
        """
        existing_children = set(multiprocessing.active_children())
        set_mask = getattr(signal, "pthread_sigmask", lambda *_: ())  # Windows has no signal masks.
        previous = set_mask(getattr(signal, "SIG_BLOCK", 0), STOP_SIGNALS)
        try:
            self._batches = iter(self.data_loader)
        finally:
            set_mask(getattr(signal, "SIG_SETMASK", 0), previous)
        self._workers = set(multiprocessing.active_children()) - existing_children

    def stop_workers(self) -> None:
        """Kill the workers, even if a traceback still references their loader."""
        self._batches = self._prefetched = self._graphs = None
        if alive := [worker for worker in self._workers if worker.is_alive()]:
            # PyTorch's SIGCHLD handler would report each killed worker as an error.
            numbers = [signal.SIGCHLD] if hasattr(signal, "SIGCHLD") else []
            with override_signal_handlers(numbers, signal.SIG_DFL):
                for worker in alive:
                    worker.kill()
                    worker.join()

    def run_step(self) -> None:
        """Update the model from one batch, or skip the batch if a loss or gradient is not finite.

        Raises:
            FloatingPointError: after too many consecutive skips, or if a parameter is not finite.
        """
        assert self.model.training
        batch, data_time = self._prefetched or self._load_batch()
        torch._foreach_copy_(self._buffer_backups, self._state_buffers)
        if self._graphs is None:
            losses = self._run_passes(self.model, batch)
        else:
            losses = self._graphs(batch)
            self._prefetched = self._load_batch()  # The host is idle while the graph runs.
        self.grad_scaler.unscale_(self.optimizer)
        self._after_backward()
        parameters = [p for p in self.model.parameters() if p.grad is not None]
        norm = nn.utils.get_total_norm([p.grad for p in parameters], foreach=True)

        values = torch.stack([*losses.values(), norm])
        if comm.get_world_size() > 1:
            dist.all_reduce(values)
        *means, grad_norm = (values / comm.get_world_size()).tolist()
        metrics = dict(zip(losses, means, strict=True), grad_norm=grad_norm)
        if non_finite := [name for name, value in metrics.items() if not math.isfinite(value)]:
            self._skip_step(non_finite[0])
        else:
            nn.utils.clip_grads_with_norm_(parameters, self.clip_norm, norm, foreach=True)
            self.optimizer.step()
            self._consecutive_skips = 0
            get_event_storage().put_scalars(total_loss=sum(means), **metrics)
        self.grad_scaler.update()
        get_event_storage().put_scalar("data_time", data_time)

    def _load_batch(self) -> tuple[Any, float]:
        """Return the next batch, on the device if graphs are used, and the loader's seconds."""
        assert self._batches is not None
        start = time.perf_counter()
        batch = next(self._batches)
        seconds = time.perf_counter() - start
        return batch if self._graphs is None else self.model.prepare_batch(batch), seconds

    def _run_passes(
        self, compute_losses: Callable[[Any], dict[str, Tensor]], batch: Any
    ) -> dict[str, Tensor]:
        """Run the forward and the backward pass, and return the detached losses."""
        with use_precision(self.device, self.dtype), use_kernels(self._uses_kernels):
            losses = compute_losses(batch)
        self.optimizer.zero_grad()
        self.grad_scaler.scale(torch.stack(list(losses.values())).sum()).backward()
        return {name: loss.detach() for name, loss in losses.items()}

    def _skip_step(self, metric_name: str) -> None:
        """Restore the norms' statistics after a step in which `metric_name` was not finite."""
        torch._foreach_copy_(self._state_buffers, self._buffer_backups)
        self._consecutive_skips += 1
        # In fp16, gradients overflow routinely, and the scaler responds by lowering the loss scale.
        is_overflow = metric_name == "grad_norm" and self.grad_scaler.is_enabled()
        if is_overflow and self._consecutive_skips <= _MAX_CONSECUTIVE_OVERFLOWS:
            return
        parameters = dict(self.model.named_parameters())
        if names := _find_non_finite(parameters):
            raise FloatingPointError(f"parameter {names[0]} is not finite")
        cause = f"{metric_name} is not finite"
        gradients = {name: p.grad for name, p in parameters.items() if p.grad is not None}
        if metric_name == "grad_norm" and (names := _find_non_finite(gradients)):
            # Backpropagation spreads the fault toward the input, so the last name is nearest to it.
            cause = f"the gradient of {names[-1]} is not finite ({len(names)} parameters in all)"
        if self._consecutive_skips > _MAX_CONSECUTIVE_SKIPS:
            raise FloatingPointError(f"{cause}, in {self._consecutive_skips} consecutive steps")
        logger.warning(f"Skipped step {get_event_storage().iter}: {cause}")


def _find_non_finite(tensors: Mapping[str, Tensor]) -> list[str]:
    """Return the names of the tensors that hold an infinity or a NaN."""
    return [name for name, tensor in tensors.items() if not tensor.isfinite().all()]
