"""Refits the second stage on proposals from full tiles, at the end of a run.

Most crops are centered on objects, so they contain few of the hard negatives of inference. The
first stage is now fixed, so each proposal is sampled once and reused in many cheap steps.
"""

import copy
import itertools
import logging
import math

import numpy as np
import torch
import torch.distributed as dist
from detectron2.engine import HookBase
from detectron2.utils import comm

from fred.modeling.backend import TorchBackend
from fred.modeling.devices import use_precision
from fred.modeling.roi_head import RoIHead
from fred.modeling.roi_losses import SATURATION_SCORE, RoISamples, compute_roi_losses

logger = logging.getLogger(__name__)

# Refitting on a subset of a large dataset lowered its score, so large datasets are not refitted.
_MIN_TILE_VIEWS, _MAX_TILE_VIEWS, _MAX_VIEWS = 3, 8, 1000
_MAX_BOXES = 50_000  # about 0.3 GB in 16 bits
_MIN_SCORE = 0.04
# More epochs or lower dropout overfit small datasets.
_EPOCHS, _DROPOUT = 5, 0.3
_BATCH_SIZE, _LEARNING_RATE, _WEIGHT_DECAY, _WARMUP_FRACTION = 256, 0.002, 0.05, 0.1
_SCORE_POWER = 1.5  # Boxes are sampled in proportion to this power of their scores.


def fit_roi_samples(roi: RoIHead, samples: RoISamples) -> None:
    """Train only the second stage. Every rank must call this, and receives rank 0's result."""
    weights = samples.logits.amax(1).sigmoid().clamp(1e-3, SATURATION_SCORE) ** _SCORE_POWER
    step_count = math.ceil(_EPOCHS * len(weights) / _BATCH_SIZE)
    # Without a loss scale, gradients would vanish in fp16.
    dtype = torch.bfloat16 if samples.detail.dtype == torch.bfloat16 else torch.float32
    optimizer = torch.optim.AdamW(roi.parameters(), weight_decay=_WEIGHT_DECAY, fused=True)
    for step in range(step_count):
        progress = (step + 0.5) / step_count
        factor = min(progress / _WARMUP_FRACTION, (1 - progress) / (1 - _WARMUP_FRACTION))
        optimizer.param_groups[0]["lr"] = _LEARNING_RATE * factor
        indices = torch.multinomial(weights, _BATCH_SIZE, replacement=True)
        detail, pyramid, *rest = (part[indices] for part in samples)
        features = roi.drop_samples([detail.to(dtype), pyramid.to(dtype)], _DROPOUT)
        with use_precision(weights.device, dtype):
            losses = compute_roi_losses(roi, RoISamples(*features, *rest))
        optimizer.zero_grad()
        torch.stack(list(losses.values())).sum().backward()
        optimizer.step()
    if comm.get_world_size() > 1:
        for parameter in roi.parameters():
            dist.broadcast(parameter.data, 0)


class RefitSecondStage(HookBase):
    """Runs after the last step, before that step is saved or scored.

    Args:
        pixel_fraction: the maximum number of pixels, as a fraction of those seen in training.
    """

    def __init__(self, pixel_fraction: float) -> None:
        self._pixel_fraction = pixel_fraction

    def _count_views(self) -> int:
        names, loader_cfg = self.trainer.info.class_names, self.trainer.cfg.dataloader.train
        tiles = [tile for tile in self.trainer.tiles if not tile.is_unlabeled(names)]
        tile_area = np.mean([math.prod(tile.size) for tile in tiles])
        crop_area = (loader_cfg.mapper.crop_size or 0) ** 2 or tile_area
        crops = self._pixel_fraction * self.trainer.max_iter * loader_cfg.total_batch_size
        count = min(int(crops * crop_area / tile_area), _MAX_TILE_VIEWS * len(tiles), _MAX_VIEWS)
        return count if count >= _MIN_TILE_VIEWS * len(tiles) else 0

    def after_step(self) -> None:
        trainer = self.trainer
        if trainer.iter + 1 < trainer.max_iter or not (view_count := self._count_views()):
            return
        logger.info(f"Refitting the second stage on {view_count} views of full tiles")
        cfg, model = copy.deepcopy(trainer.cfg), trainer.bare_model
        cfg.dataloader.train.update(
            total_batch_size=comm.get_world_size(), num_workers=0, unlabeled_fraction=0
        )
        cfg.dataloader.mapper.crop_size = None
        views = itertools.chain.from_iterable(trainer.build_train_loader(cfg))
        precision = "auto" if cfg.train.amp.enabled else "fp32"
        backend = TorchBackend(model, trainer.info, str(model.device), precision)
        with use_precision(backend.model.device, backend.dtype):
            parts = [
                backend.model.collect_roi_samples(view, _MIN_SCORE, _MAX_BOXES // view_count)
                for view in itertools.islice(views, view_count)
            ]
        fit_roi_samples(model.head.roi, RoISamples(*map(torch.cat, zip(*parts, strict=True))))
