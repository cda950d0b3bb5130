"""The exponential moving average (EMA) of a model's weights, which is scored and saved."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from detectron2.engine import HookBase
from torch import Tensor

_MAX_HISTORY_FRACTION = 0.1  # The average spans at most this fraction of the completed steps.


class WeightAverage(HookBase):
    """Averages parameters and running statistics, and loads the average after the last step.

    Args:
        decay: the maximum weight of the previous average in each update. 0 disables the hook.
    """

    def __init__(self, decay: float) -> None:
        self._decay = decay
        self._weights: list[Tensor] = []
        self._averages: list[Tensor] = []  # empty unless a run is in progress

    def before_train(self) -> None:
        tensors = self.trainer.bare_model.state_dict().values() if self._decay else ()
        self._weights = [tensor for tensor in tensors if tensor.is_floating_point()]
        saved, self._averages = self._averages, [tensor.clone() for tensor in self._weights]
        if saved and self._averages:
            torch._foreach_copy_(self._averages, saved)

    def after_step(self) -> None:
        if not self._averages:
            return
        rate = max(1 / (1 + _MAX_HISTORY_FRACTION * self.trainer.iter), 1 - self._decay)
        torch._foreach_lerp_(self._averages, self._weights, rate)
        if self.trainer.iter + 1 == self.trainer.max_iter:
            torch._foreach_copy_(self._weights, self._averages)
            self._averages = []

    @contextmanager
    def use_average(self) -> Iterator[None]:
        """Load the average into the model temporarily. It is in place, as CUDA graphs require."""
        pairs = list(zip(self._weights, self._averages, strict=False))
        backups = [weight.clone() for weight, _ in pairs]
        try:
            for weight, average in pairs:
                weight.copy_(average)
            yield
        finally:
            for (weight, _), backup in zip(pairs, backups, strict=True):
                weight.copy_(backup)

    def state_dict(self) -> dict[str, Any]:
        return {"averages": self._averages}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._averages = state["averages"]
