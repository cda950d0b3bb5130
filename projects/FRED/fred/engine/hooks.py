"""Hooks and writers that extend Detectron2's."""

import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType, SimpleNamespace
from typing import Any

from detectron2.engine import HookBase, hooks
from detectron2.utils import comm
from detectron2.utils.events import EventWriter, get_event_storage
from tqdm import tqdm

from fred.layers import SteerableConv

STOP_SIGNALS = signal.SIGINT, signal.SIGTERM
_REPEAT_SIGNAL_TIMEOUT = 3.0  # seconds within which `torchrun` forwards a signal again


@contextmanager
def override_signal_handlers(numbers: Sequence[int], handler: Any) -> Iterator[None]:
    """Set the handler of signals temporarily. Python allows this only in the main thread."""
    is_main_thread = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, handler) for number in numbers if is_main_thread}
    try:
        yield
    finally:
        for number, previous_handler in previous.items():
            signal.signal(number, previous_handler)


class SaveOnSignal(HookBase):
    """After `request_stop` on any rank, all ranks finish the step, save and stop."""

    def __init__(self) -> None:
        self._request_time: float | None = None

    def request_stop(self, number: int, frame: FrameType | None) -> None:
        """Handle a signal. A second one stops immediately, unless `torchrun` forwarded it."""
        if self.trainer.iter >= self.trainer.max_iter:
            raise KeyboardInterrupt("Stopped while scoring. All steps are saved; use --resume")
        self._request_time = self._request_time or time.monotonic()
        if time.monotonic() - self._request_time > _REPEAT_SIGNAL_TIMEOUT:
            raise KeyboardInterrupt

    def after_step(self) -> None:
        if any(comm.all_gather(self._request_time is not None)):
            self.trainer.save_checkpoint()
            comm.synchronize()
            raise KeyboardInterrupt(f"Saved after step {self.trainer.iter + 1}; use --resume")


class FreezeNorms(HookBase):
    """From `start_iter` on, the batch norms use their running statistics, as in inference.

    The statistics of a few crops differ from a full image's, so the weights need steps to adapt.
    """

    def __init__(self, start_iter: int) -> None:
        self._start_iter = start_iter

    def before_step(self) -> None:
        if self.trainer.iter >= self._start_iter:
            for module in self.trainer.bare_model.modules():
                if isinstance(module, SteerableConv):
                    module.eval()


class EvalHook(hooks.EvalHook):
    """Detectron2's hook, except that it does not score a run whose last step failed."""

    def after_train(self) -> None:
        if self.trainer.iter >= self.trainer.max_iter:
            super().after_train()


class BestModel(hooks.BestCheckpointer):
    """Calls `save` at each new best AP50. Unlike its base, it restores the best on resume."""

    best_metric: float | None
    best_iter: int | None

    def __init__(self, eval_period: int, save: Callable[[], None]) -> None:
        super().__init__(eval_period, SimpleNamespace(save=lambda *_, **__: save()), "obb/AP50")

    def state_dict(self) -> dict[str, Any]:
        return {"best_metric": self.best_metric, "best_iter": self.best_iter}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best_metric, self.best_iter = state["best_metric"], state["best_iter"]


class ProgressBar(EventWriter):
    """Shows the completed steps, the loss and the remaining time."""

    def __init__(self, max_iter: int) -> None:
        self._max_iter = max_iter
        self._bar: tqdm | None = None

    def write(self) -> None:
        storage = get_event_storage()
        step_count = min(storage.iter + 1, self._max_iter)
        if self._bar is None:
            self._bar = tqdm(
                total=self._max_iter,
                initial=step_count,
                desc="training",
                unit="step",
                mininterval=2,
                smoothing=0.05,
            )
        if "total_loss" in storage.histories():
            loss = storage.history("total_loss").median(20)
            self._bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
        self._bar.update(step_count - self._bar.n)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
