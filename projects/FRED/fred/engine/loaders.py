"""Builds the data objects of a config from its `data` node alone, for Detectron2's own scripts.

FRED's trainer reads the data once, and passes these arguments itself.
"""

from collections.abc import Sequence
from typing import Any

from detectron2.data import build_detection_test_loader
from omegaconf import DictConfig

from fred.data.cache import build_cached_tiles
from fred.evaluation.evaluator import DOTAEvaluator, SceneTiles
from fred.structures.sample import Sample
from fred.utils.errors import InputError

from .data import Splits, get_splits, load_samples, register_split
from .dataset_metadata import compute_dataset_metadata
from .scoring import require_val_split


def _get_splits(data: DictConfig) -> Splits:
    return get_splits(DictConfig({"data": data}))


def load_class_names(data: DictConfig, num_classes: int) -> list[str]:
    """Return the class names of the train split, which must be as many as the head's."""
    names = compute_dataset_metadata(data, _get_splits(data))[1].class_names
    if len(names) != num_classes:
        raise InputError(
            f"the data requires model.head.num_classes={len(names)}, got {num_classes}"
        )
    return names


def load_training_tiles(data: DictConfig) -> list[Sample]:
    """Split the train split into tiles, and cache their pixels."""
    return build_cached_tiles(*compute_dataset_metadata(data, _get_splits(data)))


def build_test_loader(data: DictConfig, strides: Sequence[int], num_workers: int = 0) -> Any:
    """Build a loader of the val split's `SceneTiles`, which are scaled like the train split's."""
    splits = _get_splits(data)
    samples, class_names = load_samples(require_val_split(splits))
    tiles = SceneTiles(samples, compute_dataset_metadata(data, splits)[1], strides[-1], class_names)
    return build_detection_test_loader(tiles, mapper=None, num_workers=num_workers)


def build_evaluator(data: DictConfig, **options: Any) -> DOTAEvaluator:
    """Build the `DOTAEvaluator` of the val split, with `options`."""
    splits = _get_splits(data)
    info = compute_dataset_metadata(data, splits)[1]
    name = register_split(require_val_split(splits))
    return DOTAEvaluator(name, class_names=info.class_names, trained_on=info.trained_on, **options)
