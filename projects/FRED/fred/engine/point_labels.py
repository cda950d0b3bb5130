"""Training on point and line labels, whose boxes come from the model that training starts from."""

import logging
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
from detectron2.utils import comm
from omegaconf import DictConfig, OmegaConf

from fred.inference.detector import Detector
from fred.inference.labeling.conversion import orient_samples
from fred.inference.model_paths import STARTER_MODEL_PATH
from fred.labels.area import filter_to_labeled_area
from fred.labels.dataset import Dataset
from fred.labels.holdout import hold_out_validation
from fred.labels.report import Report
from fred.modeling.sam import SamSegmenter
from fred.outputs.label_review import write_label_review
from fred.structures.sample import TRUNCATED, UNKNOWN_HEADING, LabelType, Sample

from .run_directory import has_run

logger = logging.getLogger(__name__)

ORIGINAL_TYPE, _ORIGINAL_CORNERS = "_original_type", "_original_corners"  # keys of `extras`
_MODEL_FILE, _REVIEW_FILE = "label_model.safetensors", "label_review.csv"
_MIN_TRAINED_SCORE, _MAX_IGNORED_FRACTION = 0.1, 0.25


def _find_label_model(cfg: DictConfig, run_directory: Path | None) -> Path:
    """Return a started run's copy of the model for the boxes, or else the initial model."""
    if run_directory and has_run(run_directory) and (run_directory / _MODEL_FILE).exists():
        return run_directory / _MODEL_FILE
    path = Path(OmegaConf.select(cfg, "train.init_checkpoint") or "")
    return path if path.suffix == STARTER_MODEL_PATH.suffix else STARTER_MODEL_PATH


def _estimate_boxes(samples: list[Sample], cfg: DictConfig, path: Path) -> list[Sample]:
    count = sum(np.count_nonzero(sample.is_unsized) for sample in samples)
    logger.info(f"Estimating the boxes of {count:,} points and lines with {path}")
    device = OmegaConf.select(cfg, "train.device", default="auto")
    detector = Detector.load(path, device, "fp32")
    bands, channels = cfg.data.bands, detector.info.scaling.channels
    if bands == "all":
        bands = list(range(1, channels + 1))
    elif bands:  # Training may change the number of bands.
        bands = np.resize(bands, channels).tolist()
    segmenter = SamSegmenter(device) if cfg.data.get("sam") else None
    return orient_samples(samples, detector, bands, segmenter, keep_hbbs=True)


def _ignore_unreliable_boxes(samples: list[Sample]) -> None:
    """Make each class's lowest-scoring boxes of points neither object nor background, in place.

    Many of them cover something else, such as the pier beside a ship.
    """
    names = np.concatenate([sample.classes for sample in samples])
    is_point = np.concatenate([s.extras[ORIGINAL_TYPE] for s in samples]) == LabelType.POINT
    scores = np.where(is_point, np.concatenate([s.get_extra("model_score") for s in samples]), 1)
    is_ignored = np.zeros(len(names), bool)
    for name in set(names):
        rows = np.flatnonzero(names == name)
        max_count = int(_MAX_IGNORED_FRACTION * len(rows))
        rows = rows[np.argsort(scores[rows], kind="stable")[:max_count]]
        is_ignored[rows] = scores[rows] < _MIN_TRAINED_SCORE
    masks = np.split(is_ignored, np.cumsum([len(sample.classes) for sample in samples])[:-1])
    for sample, mask in zip(samples, masks, strict=True):
        sample.difficulty = np.where(mask, TRUNCATED, sample.difficulty)


def prepare_splits(dataset: Dataset, cfg: DictConfig, run_directory: Path | None) -> Dataset:
    """Hold out a val split if there is none, and give the train split's points and lines boxes."""
    samples = dataset.splits.get("train", [])
    if not any(sample.is_unsized.any() for sample in samples):
        return hold_out_validation(dataset, cfg.data.val_fraction)
    # The held-out blocks depend on the boxes, and must be the same on every rank.
    path = _find_label_model(cfg, run_directory)
    boxed = _estimate_boxes(samples, cfg, path) if comm.is_main_process() else []
    boxed = comm.all_gather(boxed)[0]
    for index, original in enumerate(samples):
        types = original.label_types
        # Without --heading, the drawn boxes of a class with lines may start at any corner.
        is_unknown = (
            types == LabelType.POINT if cfg.data.heading_classes else types != LabelType.LINE
        )
        extras = {
            _ORIGINAL_CORNERS: original.corners,
            ORIGINAL_TYPE: types,
            UNKNOWN_HEADING: is_unknown,
        }
        sample = replace(boxed[index], extras=boxed[index].extras | extras)
        boxed[index] = filter_to_labeled_area(sample, Report())  # The area must cover the boxes.
    dataset = replace(dataset, splits=dataset.splits | {"train": boxed})
    dataset = hold_out_validation(dataset, cfg.data.val_fraction)
    for sample in dataset.splits.get("val", []):
        if ORIGINAL_TYPE in sample.extras:  # It is scored on the user's labels, not on a model's.
            sample.corners = sample.extras.pop(_ORIGINAL_CORNERS)
            sample.label_types = sample.extras.pop(ORIGINAL_TYPE)
    for sample in dataset.splits["train"]:
        del sample.extras[_ORIGINAL_CORNERS]
    _ignore_unreliable_boxes(dataset.splits["train"])
    return dataset


def save_label_files(samples: list[Sample], cfg: DictConfig, run_directory: Path) -> None:
    """If a model gave `samples` boxes, list the doubtful ones, and copy it for a resumed run."""
    if not any(ORIGINAL_TYPE in sample.extras for sample in samples):
        return
    if not has_run(run_directory):
        shutil.copyfile(_find_label_model(cfg, None), run_directory / _MODEL_FILE)
    count = write_label_review(path := run_directory / _REVIEW_FILE, {"train": samples})
    logger.info(f"Points and lines have model-labeled boxes; {path} lists {count:,} to check")
