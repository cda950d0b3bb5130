"""Chooses settings from the data and the hardware."""

import logging
import math
from collections import Counter
from typing import Any

import numpy as np
import torch
from omegaconf import DictConfig

from fred.config.validation import has_rotated_copies
from fred.labels.area import get_labeled_area
from fred.labels.dataset import Dataset
from fred.labels.statistics import find_standing_classes, get_object_boxes
from fred.labels.tiling import rescale_to_square_pixels
from fred.modeling.devices import get_fastest_dtype
from fred.structures.sample import TRUNCATED, LabelType, Sample
from fred.utils.errors import InputError

from .checkpoint import Weights

logger = logging.getLogger(__name__)

# A parent model is trained with the recipe of the first size whose limit its backbone is within.
MAX_BACKBONE_ELEMENTS = {"nano": 0.6e6, "small": 2.6e6, "R50": math.inf}

# Object lengths in pixels. Images with objects above the maximum are downscaled to the target, but
# not so far that the smallest objects fall below the minimum.
_MAX_LENGTH, _TARGET_LENGTH, _MIN_LENGTH = 350, 230, 24
_UPSCALED_LENGTH = 28  # Images are upscaled until 75% of their objects have this length.
_MAX_SCALE = 2.0
_MIN_RESAMPLING_RATIO = 1.25
_MIN_STANDING_FRACTION = 1 / 3  # of all objects, in an oblique view
_MIN_CLASS_OBJECTS = 5  # A class with fewer objects does not affect the crop size.
_CROP_STEP = 64
_CROP_LIMITS = {"cpu": (129, 385), "cuda": (385, 769)}
_CROPS_PER_OBJECT = {"cpu": 40, "cuda": 150}
_ITERATION_LIMITS = {"cpu": (600, 30_000), "cuda": (2000, 60_000)}
_CPU_PIXEL_BUDGET = 3e9  # Two cores train nano on this many in about 15 minutes, in bf16.
_FP32_RELATIVE_SPEED = 0.75
_COST_PER_PIXEL = {"nano": 1, "small": 4, "R50": 14}
_GPU_BYTES_PER_PIXEL = {"nano": 400, "small": 900, "R50": 2500}  # conservative estimates
_COPIES_COST_PER_PIXEL = 5  # of a frozen ResNet-18 in `RotatedCopies`, added to the size's
_COPIES_GPU_BYTES_PER_PIXEL = 2500  # likewise, of a ConvNeXt-T that is trained

# A pretrained model already detects objects, and mostly has to learn the new background. Fewer
# of its crops are therefore centered on an object, and on a CPU it gets fewer and larger crops.
_FINE_TUNING_CROP_SIZE, _FINE_TUNING_BATCH_SIZE = 257, 4
_FINE_TUNING_PIXELS = 1.6e5  # multiplied by the square root of the labeled pixel count
_FINE_TUNING_LR_FACTOR = 0.5
_FINE_TUNING_SETTINGS = {
    "dataloader.mapper.object_crops": 0.6,
    "train.warmup_iter": 50,
    "train.frozen_norms": 0.3,
}


def choose_model_size(
    requested: str | None, device: torch.device, parent: Weights | None = None
) -> str:
    """Return the parent model's size, or else the requested one, or else the device's default."""
    if not (parent and parent.info):
        return requested or ("small" if device.type == "cuda" else "nano")
    names = [k for k in parent.tensors if k.startswith("backbone.") and ".network." not in k]
    count = sum(parent.tensors[name].numel() for name in names)  # without a timm network
    size = next(name for name, limit in MAX_BACKBONE_ELEMENTS.items() if count <= limit)
    if requested not in (None, size):
        raise InputError(f"{parent.path}: is a {size} model, but --model is {requested}")
    return size


def _choose_scale(lengths: np.ndarray, extent: float) -> float:
    """Return a scale from the objects' (N,) lengths and the `extent` that a crop must contain."""
    if extent > _MAX_LENGTH:
        scale = min(max(_TARGET_LENGTH / extent, _MIN_LENGTH / np.percentile(lengths, 5)), 1)
    else:
        upscale = _UPSCALED_LENGTH / np.percentile(lengths, 25)
        scale = max(min(upscale, _TARGET_LENGTH / extent, _MAX_SCALE), 1)
    return float(f"{scale:.2g}") if max(scale, 1 / scale) > _MIN_RESAMPLING_RATIO else 1.0


def _choose_crop_size(extent: float, min_size: int, max_size: int) -> int:
    """Return a crop size that contains `extent`, or half of it if it far exceeds `max_size`."""
    full_size = math.ceil(1.1 * extent / _CROP_STEP) * _CROP_STEP + 1
    half_size = full_size // 2 // _CROP_STEP * _CROP_STEP + 1
    return max(min(full_size, max(max_size, half_size), 1025), min_size)


def _compute_cpu_pixel_budget(
    cost_per_pixel: float, device: torch.device, world_size: int
) -> float:
    """Return the maximum number of pixels that a CPU run trains on."""
    thread_count = max(torch.get_num_threads() * world_size, 2)
    budget = _CPU_PIXEL_BUDGET * math.sqrt(thread_count / 2) / cost_per_pixel
    return budget * _FP32_RELATIVE_SPEED if get_fastest_dtype(device) == torch.float32 else budget


def _is_oblique(samples: list[Sample]) -> bool:
    """Return whether so many objects are vertical that rotation would only blur the images.

    HBB labels of other classes still need rotation, from which their shapes are learned.
    """
    standing_classes = find_standing_classes(samples)
    is_standing = np.isin(np.concatenate([sample.classes for sample in samples]), standing_classes)
    is_hbb = np.concatenate([sample.label_types for sample in samples]) == LabelType.HBB
    if is_standing.mean() < _MIN_STANDING_FRACTION or (is_hbb & ~is_standing).any():
        return False
    logger.info(f"Crops are not rotated, because these are vertical: {', '.join(standing_classes)}")
    return True


def choose_settings(
    dataset: Dataset, cfg: DictConfig, device: torch.device, world_size: int
) -> dict[str, Any]:
    """Return values by key for a built-in config. A `data.scale` in `cfg` is kept."""
    train_samples = dataset.splits.get("train", [])
    samples = [rescale_to_square_pixels(s.select(s.difficulty != TRUNCATED)) for s in train_samples]
    if not any(len(sample.classes) for sample in samples):
        raise InputError(f"{cfg.data.root}: has no labeled object to train on")
    lengths = get_object_boxes(samples)[:, 2]
    names = np.concatenate([sample.classes for sample in samples])
    # The crop contains 95% of the objects, and the median object of 90% of the classes.
    frequent = [name for name, count in Counter(names).items() if count >= _MIN_CLASS_OBJECTS]
    medians = [np.median(lengths[names == name]) for name in frequent]
    extent = max(np.percentile(lengths, 95), np.percentile(medians or [0], 90))
    scale = cfg.data.scale or _choose_scale(lengths, extent)
    crop_size = _choose_crop_size(extent * scale, *_CROP_LIMITS[device.type])
    overlap = int(np.clip(np.percentile(lengths, 99) * scale, 128, 512)) // _CROP_STEP * _CROP_STEP
    settings: dict[str, Any] = {}
    is_fine_tuning, has_copies = bool(cfg.train.init_checkpoint), has_rotated_copies(cfg)
    if is_fine_tuning:
        settings = _FINE_TUNING_SETTINGS | {
            "optimizer.lr": cfg.optimizer.lr * _FINE_TUNING_LR_FACTOR
        }

    size, batch_size = cfg.command.model, 8
    crop_count = float(_CROPS_PER_OBJECT[device.type] * len(lengths))
    if device.type == "cuda":
        usable_bytes = 0.7 * torch.cuda.get_device_properties(device).total_memory
        pixel_bytes = _GPU_BYTES_PER_PIXEL[size] + has_copies * _COPIES_GPU_BYTES_PER_PIXEL
        batch_size = int(np.clip(usable_bytes / pixel_bytes / crop_size**2, 1, 16)) * world_size
    else:
        if is_fine_tuning:
            crop_size, batch_size = max(crop_size, _FINE_TUNING_CROP_SIZE), _FINE_TUNING_BATCH_SIZE
            area = sum(get_labeled_area(s).area for s in train_samples) * min(scale, 1) ** 2
            crop_count = _FINE_TUNING_PIXELS * math.sqrt(area) / crop_size**2
        if has_copies:
            batch_size = _FINE_TUNING_BATCH_SIZE
            settings["train.freeze_parts"] = 5  # Its backward pass would triple the time.
        cost_per_pixel = _COST_PER_PIXEL[size] + has_copies * _COPIES_COST_PER_PIXEL
        pixel_budget = _compute_cpu_pixel_budget(cost_per_pixel, device, world_size)
        crop_count = min(crop_count, pixel_budget / crop_size**2)
    batch_size = math.ceil(batch_size / world_size) * world_size
    max_iter = int(np.clip(crop_count / batch_size, *_ITERATION_LIMITS[device.type])) // 100 * 100
    return settings | {
        "data.scale": scale,
        "data.tile_size": 1024 if overlap <= 256 else 2048,
        "data.tile_overlap": overlap,
        "dataloader.mapper.rotate": not _is_oblique(samples),
        "dataloader.mapper.crop_size": crop_size,
        "dataloader.total_batch_size": batch_size,
        "train.max_iter": max_iter,
        "train.eval_period": max(max_iter // 4, 1000),
        "train.checkpoint_period": 200,
    }
