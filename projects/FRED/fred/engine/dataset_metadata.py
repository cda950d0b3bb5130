"""Computes the metadata that a model file stores about its training data."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from detectron2.data import MetadataCatalog
from omegaconf import DictConfig, OmegaConf

from fred.imagery.images import choose_scaling
from fred.imagery.normalization import describe_range
from fred.labels.dataset import require_boxes
from fred.labels.fingerprints import compute_fingerprints
from fred.labels.statistics import assign_label_types, can_mark_heading, find_round_classes
from fred.labels.tiling import rescale_to_square_pixels
from fred.structures.model_info import ModelInfo
from fred.structures.sample import LabelType, Sample, normalize_class_name
from fred.utils.errors import InputError

from .data import Split, Splits, load_samples

logger = logging.getLogger(__name__)

_MAX_GSD_RATIO = 20  # A GSD that differs from the median by this factor is a header error.


def _to_container(value: Any) -> Any:
    return OmegaConf.to_container(value) if OmegaConf.is_config(value) else value


def _compute_gsd_range(samples: Sequence[Sample]) -> tuple[float, float] | None:
    """Return the GSD range of the images with objects, if more than half of them have a GSD."""
    labeled = [sample for sample in samples if len(sample.classes)]
    gsds = np.array([sample.gsd for sample in labeled if sample.gsd])
    if 2 * len(gsds) <= len(labeled):
        return None
    ratios = gsds / np.percentile(gsds, 50, method="nearest")
    inliers = gsds[(ratios < _MAX_GSD_RATIO) & (ratios > 1 / _MAX_GSD_RATIO)]
    return float(inliers.min()), float(inliers.max())


def _match_classes(setting: str, value: Iterable[object], names: Sequence[str]) -> tuple[str, ...]:
    """Return the dataset's `names` of the classes that `value` lists."""
    names_by_key = {normalize_class_name(name): name for name in names}
    requested = [value] if isinstance(value, str) else value
    keys = {normalize_class_name(str(name)) for name in requested}
    if not keys <= names_by_key.keys():
        raise InputError(f"{setting} must list names from: {', '.join(names)}; got {value}")
    return tuple(name for key, name in names_by_key.items() if key in keys)


def _get_heading_classes(
    data: DictConfig, split: Split, samples: Sequence[Sample], names: Sequence[str]
) -> tuple[str, ...]:
    """Return `data.heading_classes`, or else the classes that the labels or the catalog mark."""
    requested = data.heading_classes
    if requested is None:
        requested = {n for s in samples for n in s.classes[s.label_types == LabelType.HEADING]}
        if isinstance(split, str):
            requested.update(MetadataCatalog.get(split).get("heading_classes", []))
    classes = _match_classes("--heading (data.heading_classes)", requested, names)
    oriented = {name for s in samples for name in s.classes[can_mark_heading(s)]}
    if data.heading_classes and (hbb_only := [name for name in classes if name not in oriented]):
        raise InputError(f"data.heading_classes lists {hbb_only[0]!r}, which has no oriented label")
    return tuple(name for name in classes if name in oriented)


def compute_dataset_metadata(data: DictConfig, splits: Splits) -> tuple[list[Sample], ModelInfo]:
    """Return the training samples with their final label types, and their metadata."""
    if splits.train is None:
        raise InputError(f"data.root={data.root} has no train split")
    samples, names = load_samples(splits.train)
    require_boxes(samples, "training on a registered dataset")
    paths = [str(sample.image) for sample in samples]
    gsd = _compute_gsd_range(samples)
    if data.gsd is not None:
        gsd = float(np.min(data.gsd)), float(np.max(data.gsd))
    rescaled = [rescale_to_square_pixels(sample) for sample in samples]
    round_names = find_round_classes(rescaled) if data.round_classes is None else data.round_classes
    info = ModelInfo(
        class_names=list(names),
        scaling=choose_scaling(paths, _to_container(data.bands), _to_container(data.value_range)),
        tile_size=data.tile_size,
        tile_overlap=data.tile_overlap,
        gsd=gsd,
        round_classes=_match_classes("data.round_classes", round_names, names),
        trained_on=compute_fingerprints(samples),
        heading_classes=_get_heading_classes(data, splits.train, samples, names),
        scale=float(data.scale or 1),
    )
    _log_metadata(info)
    types = (assign_label_types(s, info.heading_classes, info.round_classes) for s in rescaled)
    return [replace(s, label_types=t) for s, t in zip(samples, types, strict=True)], info


def _log_metadata(info: ModelInfo) -> None:
    if info.scaling.value_range is None:
        logger.info("Pixel scaling: 8-bit values are unchanged")
    else:
        logger.info(f"Pixel scaling: {describe_range(info.scaling.value_range)} maps to 0 to 255")
    if info.scale != 1:
        logger.info(f"Scale: images are resampled by {info.scale:g}, in training and in detection")
    if info.round_classes:
        logger.info(f"Round classes, with axis-aligned squares: {', '.join(info.round_classes)}")
    if info.heading_classes:
        logger.info(f"Heading classes: {', '.join(info.heading_classes)}")
