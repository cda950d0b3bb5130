"""The backend that runs a model in PyTorch."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from fred.inference.backends.canonical_orientation import detect_in_canonical_orientation
from fred.inference.postprocessing import Boxes
from fred.layers import fold_filters
from fred.structures.detections import Detections
from fred.structures.model_info import ModelInfo
from fred.utils.errors import InputError

from .cpu import use_cpu_kernels
from .devices import PRECISIONS, can_compile, get_fastest_dtype, select_device, use_precision
from .fred import FRED
from .model_file import load_model

_MAX_BATCH = 8
_MEMORY_FRACTION = 0.6  # of the GPU's free memory, for one batch
_VALUES_PER_PIXEL = 2  # peak activations per input pixel and channel of the feature pyramid
# On a GPU, compilation is amortized after about this many tiles. On a CPU it gives no speedup.
_TILES_TO_COMPILE = 20_000


class TorchBackend:
    """Runs a copy of the model, so that a model in training is not modified."""

    runtime = "torch"

    def __init__(
        self,
        model: FRED,
        info: ModelInfo,
        device: str = "auto",
        precision: str = "auto",
        threads: int | None = None,
    ) -> None:
        target = select_device(device)
        if precision not in ("auto", *PRECISIONS):
            raise InputError(f"PyTorch's precision is {' or '.join(PRECISIONS)}, not {precision!r}")
        if threads:
            torch.set_num_threads(threads)
        self.dtype = PRECISIONS.get(precision) or get_fastest_dtype(target)
        self.precision = next(name for name, dtype in PRECISIONS.items() if dtype == self.dtype)
        self.model = fold_filters(model, self.dtype).to(target)
        self.info, self.device, self.threads = info, str(target), torch.get_num_threads()
        self.stride, self.nms_threshold = model.head.strides[-1], model.test_nms_thresh
        self._tile_count, self._max_batch_pixels = 0, 0.0
        if target.type == "cuda":
            free_bytes = torch.cuda.mem_get_info(target)[0]
            free_bytes += torch.cuda.memory_reserved(target) - torch.cuda.memory_allocated(target)
            channels = max(shape.channels for shape in model.backbone.output_shape().values())
            bytes_per_pixel = _VALUES_PER_PIXEL * channels * self.dtype.itemsize
            self._max_batch_pixels = _MEMORY_FRACTION * free_bytes / bytes_per_pixel
        else:
            use_cpu_kernels(self.model, self.dtype)
        self.batch_size = self._compute_batch_size(info.tile_size**2)

    def _compute_batch_size(self, tile_pixels: int) -> int:
        return min(max(int(self._max_batch_pixels / tile_pixels), 1), _MAX_BATCH)

    def prepare_worker(self) -> None:
        torch.set_num_threads(1)

    def __call__(self, tiles: Sequence[np.ndarray], score: float) -> list[Detections]:
        self._tile_count += len(tiles)
        if self._tile_count >= _TILES_TO_COMPILE and can_compile(self.model.device):
            self.model.compile_network()
        # The canonical orientation would hide that an ablated model is not equivariant.
        canonicalize = self.dtype != torch.float32 and self.model.head.equivariant
        return detect_in_canonical_orientation(
            lambda rotated: self._detect(rotated, score), tiles, self.info, canonicalize
        )

    @torch.inference_mode()
    def _detect(self, tiles: Sequence[np.ndarray], score: float) -> list[Boxes]:
        images = [
            torch.from_numpy(np.require(tile, None, ("C", "W"))).permute(2, 0, 1) for tile in tiles
        ]
        count = self._compute_batch_size(max((math.prod(t.shape[:2]) for t in tiles), default=1))
        with use_precision(self.model.device, self.dtype):
            batches = (images[start : start + count] for start in range(0, len(images), count))
            return [boxes for batch in batches for boxes in self.model.detect(batch, score)]


def load_torch_backend(
    path: Path, device: str, precision: str, threads: int | None
) -> TorchBackend:
    """Open the model file `path`. `open_backend` calls this by name."""
    return TorchBackend(*load_model(path), device, precision, threads)
