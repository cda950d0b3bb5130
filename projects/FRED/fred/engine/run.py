"""Runs training or evaluation from a config, for `tools/train_net.py` and `fred train`."""

import copy
import logging
from pathlib import Path
from typing import Any

from detectron2.utils import comm
from omegaconf import DictConfig

from fred.config.serialization import escape_interpolations, read_saved_config, save_config
from fred.config.validation import check_resumable, validate_config
from fred.evaluation.plots import plot_losses
from fred.inference.model_paths import MODEL_FILE, resolve_model_path
from fred.utils.errors import InputError

from .checkpoint import Weights, read_weights
from .data import DirectorySplit, Splits, get_splits
from .distributed import select_rank_device
from .point_labels import save_label_files
from .run_directory import (
    CONFIG_FILE,
    UNFINISHED_MARKER,
    find_last_checkpoint,
    has_run,
    open_run_directory,
)
from .scoring import EvaluationResults, require_val_split, score_model
from .settings import resolve_evaluation_settings
from .trainer import Trainer

logger = logging.getLogger(__name__)


def _read_trained_weights(cfg: DictConfig) -> Weights:
    """Read `train.init_checkpoint`, as Detectron2 does, or else the run's last checkpoint."""
    directory, name = Path(cfg.train.output_dir), cfg.train.init_checkpoint
    if name and (weights := read_weights(resolve_model_path(name))).info:  # A backbone has no info.
        return weights
    if path := find_last_checkpoint(directory):
        return read_weights(path)
    raise InputError(f"{directory}: has no checkpoint; set train.init_checkpoint=FILE")


def evaluate(cfg: DictConfig) -> dict[str, Any]:
    """Score a trained model on `data.val`, or write the submission for an unlabeled split.

    The model keeps its decoding, tiling and pixel scaling, except for settings that are overridden
    or that `cfg` changes from their defaults.
    """
    cfg = copy.deepcopy(cfg)
    validate_config(cfg)
    weights = _read_trained_weights(cfg)
    logger.info(f"Evaluating {weights.path}")
    info = resolve_evaluation_settings(cfg, weights)
    cfg.model.criterion = None
    model = Trainer.build_model(cfg)
    try:
        model.load_state_dict(weights.tensors)
    except RuntimeError as error:
        raise InputError(f"{weights.path}: has a different architecture than the config") from error
    split, device = require_val_split(get_splits(cfg)), select_rank_device(cfg.train.device)
    results = score_model(cfg, model.to(device), info, split, tune=False)
    results.write_report(cfg)
    return results


def _check_run_directory(cfg: DictConfig, resume: bool) -> None:
    """Raise `InputError` if the run would overwrite another, or resume it with other settings."""
    directory, initial_path = Path(cfg.train.output_dir), cfg.train.init_checkpoint
    resumable = resume and find_last_checkpoint(directory) is not None
    if has_run(directory) and not resumable and (not resume or (directory / MODEL_FILE).exists()):
        raise InputError(f"{directory}: holds an earlier run; pass --resume, or change the output")
    if (path := directory / CONFIG_FILE).exists():
        saved = read_saved_config(path)  # This rejects a user's file of the same name.
        if resume:
            check_resumable(cfg, saved, path)
    if initial_path and not resumable and not Path(initial_path).is_file():
        raise InputError(
            f"train.init_checkpoint={initial_path} does not exist. "
            "docs/training.md says how to get the pretrained backbone."
        )


def train(
    cfg: DictConfig,
    *,
    resume: bool = False,
    progress_bar: bool = False,
    splits: Splits | None = None,
    trainer_class: type[Trainer] = Trainer,
) -> dict[str, Any]:
    """Train, score, and write the model file and the report to `train.output_dir`.

    Args:
        splits: passed by a caller that has already validated `cfg` and read its data.

    Returns:
        The final scores, in the form of `Trainer.test`.
    """
    if splits is None:
        validate_config(cfg)
    _check_run_directory(cfg, resume)
    directory, splits = Path(cfg.train.output_dir), splits or get_splits(cfg)
    if cfg.data.root:
        cfg.data.root = escape_interpolations(Path(cfg.data.root).resolve())
    with open_run_directory(directory):
        trainer = trainer_class(cfg, splits, progress_bar)
        trainer.resume_or_load(resume)
        batch_size = cfg.dataloader.train.total_batch_size
        logger.info(
            f"Tiles: {trainer.info.tile_size} px, overlapping by {trainer.info.tile_overlap}\n"
            f"Schedule: {trainer.max_iter} steps of {batch_size} crops of "
            f"{cfg.dataloader.mapper.crop_size or trainer.info.tile_size} px; "
            "change it with train.max_iter=N or train.epochs=N"
        )
        if comm.is_main_process():  # Saved only now, so that a rejected resume changes nothing.
            (directory / UNFINISHED_MARKER).touch()
            save_config(directory / CONFIG_FILE, cfg)
            if isinstance(splits.train, DirectorySplit):
                save_label_files(splits.train.samples, cfg, directory)
        results = trainer.train()
        if isinstance(results, EvaluationResults):
            results.write_report(cfg)
        if comm.is_main_process():
            plot_losses(directory / "losses.png", directory / "metrics.json")
            (directory / UNFINISHED_MARKER).unlink()
            logger.info(f"The model is {directory / MODEL_FILE}")
    return results
