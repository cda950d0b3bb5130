"""Sets up distillation from `train.teacher`, and reads the images of `data.unlabeled`."""

import logging
from dataclasses import replace
from pathlib import Path

import torch
from omegaconf import DictConfig

from fred.imagery.images import open_scene
from fred.imagery.listing import IMAGE_SUFFIXES, list_files
from fred.inference.model_paths import resolve_model_path
from fred.labels.fingerprints import compute_fingerprint, compute_fingerprints
from fred.layers import fold_filters
from fred.modeling import FRED
from fred.modeling.distillation import Distiller
from fred.modeling.model_file import load_model, read_model
from fred.structures.model_info import ModelInfo
from fred.structures.sample import Sample
from fred.utils.errors import InputError

from .data import Splits, load_samples

logger = logging.getLogger(__name__)


def inherit_teacher_preprocessing(cfg: DictConfig) -> None:
    """Give unset `data` keys the teacher's values, because both models read the same crops."""
    if not cfg.train.teacher:
        return
    info = read_model(resolve_model_path(cfg.train.teacher)).info
    values = dict(scale=info.scale, bands=info.scaling.bands, value_range=info.scaling.value_range)
    cfg.data.update({key: value for key, value in values.items() if cfg.data[key] is None})


def attach_teacher(
    cfg: DictConfig, student: FRED, info: ModelInfo, dtype: torch.dtype
) -> ModelInfo:
    """Set `student.distiller`. Return `info` with the teacher's training images added."""
    path = resolve_model_path(cfg.train.teacher)
    teacher, teacher_info = load_model(path)
    bands = [i.scaling.bands or (1, 2, 3) for i in (teacher_info, info)]
    if bands[0] != bands[1]:
        raise InputError(f"{path}: the teacher reads bands {bands[0]}, the student {bands[1]}")
    teacher = fold_filters(teacher, dtype).to(student.device)
    try:
        distiller = Distiller(teacher, student, info.class_names, **cfg.train.distillation)
    except ValueError as error:
        raise InputError(f"{path}: {error}") from error
    student.distiller = distiller.to(student.device)
    names = ", ".join(distiller.common_classes) or "no class, as none has the same name"
    logger.info(f"Distilling the features of {path}, and its scores of {names}")
    return info.merge_training_fingerprints(teacher_info)


def read_unlabeled_samples(
    directory: Path, splits: Splits, info: ModelInfo
) -> tuple[list[Sample], ModelInfo]:
    """Return the images in `directory` that are in neither split, and `info` with them added."""
    labeled = (sample for split in splits if split for sample in load_samples(split)[0])
    known = {compute_fingerprint(sample.image) for sample in labeled if sample.image}
    paths = list_files(directory, IMAGE_SUFFIXES)
    if not paths:
        raise InputError(f"data.unlabeled={directory} is not a directory of images")
    samples = []
    for path in paths:
        if compute_fingerprint(path) in known:
            continue
        with open_scene(path, info.scaling) as scene:
            if scene.channels != (expected := info.scaling.channels):
                raise InputError(f"{path}: has {scene.channels} bands, expected {expected}")
            sample = Sample(path.stem, path, size=scene.size, gsd=scene.gsd, aspect=scene.aspect)
        samples.append(replace(sample, unlabeled_classes=tuple(info.class_names)))
    logger.info(f"Unlabeled: {len(samples)} of {len(paths)} images are not in the labeled data")
    unlabeled_info = replace(info, trained_on=compute_fingerprints(samples))
    return samples, info.merge_training_fingerprints(unlabeled_info)
