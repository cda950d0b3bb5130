"""Replacement of a dataset's axis-aligned boxes (HBB), points and lines by oriented boxes."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from tqdm import tqdm

from fred.inference.detector import Detector
from fred.inference.workers import map_images
from fred.labels.dataset import Dataset
from fred.structures.pixel_scaling import Bands
from fred.structures.sample import LabelType, Sample
from fred.utils.errors import InputError

from .hbb_to_obb import orient_hbbs
from .point_to_obb import (
    Candidates,
    Segmenter,
    SizePrior,
    estimate_size_priors,
    find_candidates,
    fit_to_points,
)

_MIN_HBB_SCORE = 0.02  # The label confirms the object, so a low score suffices.
_MIN_CONFIDENT_SCORE = 0.2


def _get_review_reason(score: float) -> str | None:
    if not score:
        return "the model found nothing here, so the box has its class's typical shape"
    return "the model is unsure of this object" if score < _MIN_CONFIDENT_SCORE else None


def _replace_points(sample: Sample, candidates: Candidates, priors: dict[str, SizePrior]) -> Sample:
    rows = np.flatnonzero(sample.is_unsized)
    corners, scores = fit_to_points(sample.select(rows), candidates, priors)
    types = np.where(
        sample.label_types[rows] == LabelType.LINE, LabelType.HEADING, LabelType.ORIENTED
    )
    reasons = list(map(_get_review_reason, scores))
    return sample.relabel(
        rows, corners, types, model_labelled=True, doubt=reasons, model_score=scores.round(3)
    )


def orient_samples(
    samples: Sequence[Sample],
    detector: Detector,
    bands: Bands = None,
    segmenter: Segmenter | None = None,
    keep_hbbs: bool = False,
) -> list[Sample]:
    """Return `samples` with oriented boxes. Every label keeps its index and class.

    The extras gain "model_labelled", and "doubt": why a label should be reviewed, or None. A point
    or a line also gets "model_score".

    Args:
        segmenter: a second source of boxes for points and lines.
        keep_hbbs: replace only points and lines.
    """
    samples = list(samples)
    has_hbbs = [not keep_hbbs and LabelType.HBB in sample.label_types for sample in samples]
    indices = [i for i, sample in enumerate(samples) if has_hbbs[i] or sample.is_unsized.any()]

    def process_image(index: int) -> tuple[int, Sample, Candidates | None]:
        sample = samples[index]
        with detector.open(str(sample.image), bands) as scene:
            if has_hbbs[index]:
                sample = orient_hbbs(
                    sample, detector(scene, score=_MIN_HBB_SCORE, every_class=True)
                )
            if not sample.is_unsized.any():
                return index, sample, None
            return index, sample, find_candidates(detector, scene, sample, segmenter)

    results = (
        map(process_image, indices)  # A segmenter cannot run in a forked worker.
        if segmenter
        else map_images(process_image, indices, lambda index: samples[index].size, detector)
    )
    candidates: list[Candidates | None] = [None] * len(samples)
    for index, *result in tqdm(
        results, total=len(indices), unit="image", disable=None, leave=False
    ):
        samples[index], candidates[index] = result
    priors = estimate_size_priors(samples, candidates)
    pairs = zip(samples, candidates, strict=True)
    return [s if boxes is None else _replace_points(s, boxes, priors) for s, boxes in pairs]


def orient_dataset(
    dataset: Dataset, detector: Detector, bands: Bands = None, segmenter: Segmenter | None = None
) -> Dataset:
    """Return `dataset` with `orient_samples` applied to all its splits."""
    if all((sample.label_types < LabelType.HBB).all() for sample in dataset.samples):
        raise InputError(
            "--weights requires points, lines or axis-aligned (HBB) labels, "
            "but the dataset has none"
        )
    in_order = iter(orient_samples(dataset.samples, detector, bands, segmenter))
    splits = {name: [next(in_order) for _ in split] for name, split in dataset.splits.items()}
    return replace(dataset, splits=splits)
