"""Scores a model on the val split, during and after training."""

import logging
from pathlib import Path
from typing import Any

import torch
from detectron2.data import build_detection_test_loader
from detectron2.evaluation import inference_on_dataset
from detectron2.utils import comm
from omegaconf import DictConfig

from fred.evaluation.average_precision import can_score
from fred.evaluation.evaluator import SceneTiles, should_score_difficult
from fred.evaluation.report import write_report
from fred.evaluation.runner import Evaluation, evaluate_detector
from fred.inference.detector import Detector
from fred.layers import fold_filters
from fred.modeling import FRED
from fred.modeling.backend import TorchBackend
from fred.outputs.dota import write_submissions
from fred.structures.model_info import ModelInfo
from fred.utils.errors import InputError

from .data import Split, Splits, load_samples

logger = logging.getLogger(__name__)


class EvaluationResults(dict[str, Any]):
    """Detectron2's nested dict of scores, with the `Evaluation` that produced them."""

    def __init__(self, evaluation: Evaluation) -> None:
        super().__init__({"obb": evaluation.scores.to_scalars()} if evaluation.scores else {})
        self.evaluation, self.info = evaluation, evaluation.info

    def write_report(self, cfg: DictConfig) -> None:
        """Write the report and the DOTA submission files, on the main rank."""
        if comm.is_main_process():
            directory, test = Path(cfg.train.output_dir), cfg.test
            detections = self.evaluation.detections
            write_submissions(directory / "submission", detections, self.info.class_names)
            write_report(directory, self.evaluation, test.pictures, test.draw_points)
            logger.info(f"Wrote Task1.zip and Task2.zip to {directory / 'submission'}")


def require_val_split(splits: Splits) -> Split:
    if not splits.val:
        raise InputError("there is no val split to evaluate on; set data.val or data.val_fraction")
    return splits.val


def _should_score_difficult(split: Split) -> bool:
    return isinstance(split, str) and should_score_difficult(split)


def has_objects_to_score(split: Split) -> bool:
    return can_score(load_samples(split)[0], _should_score_difficult(split))


def _check_class_count(model: FRED, info: ModelInfo) -> None:
    if model.head.num_classes != len(info.class_names):
        raise InputError(
            f"model.head.num_classes={model.head.num_classes} does not match the classes "
            f"{info.class_names}; load the weights with DetectionCheckpointer, or set model.info"
        )


def score_model(
    cfg: DictConfig, model: FRED, info: ModelInfo, split: Split, tune: bool = True
) -> EvaluationResults:
    """Score a split as `fred evaluate` does. Its scenes are sharded across the ranks.

    Args:
        tune: choose each class's score threshold on these scenes, unless `info` has thresholds.
    """
    _check_class_count(model, info)
    backend = TorchBackend(
        model, info, str(model.device), "auto" if cfg.train.amp.enabled else "fp32"
    )
    evaluation = evaluate_detector(
        Detector(backend),
        *load_samples(split),
        metric=cfg.test.metric,
        score_difficult=_should_score_difficult(split),
        tune=tune and not info.thresholds,
        min_score=model.test_score_thresh,
        shard=slice(comm.get_rank(), None, comm.get_world_size()),
        gather=comm.gather,
        every_class=cfg.test.every_class,
        scales=cfg.test.scales and list(cfg.test.scales),
    )
    if evaluation.scores:
        logger.info("\n" + evaluation.scores.table())
    elif comm.is_main_process():
        logger.info("The val split has no object to score.")
    return EvaluationResults(evaluation)


def run_evaluators(model: FRED, info: ModelInfo, split: Split, evaluators: Any) -> dict[str, Any]:
    """Run Detectron2 evaluators over the `SceneTiles` of a split."""
    _check_class_count(model, info)
    samples, class_names = load_samples(split)
    tiles = SceneTiles(samples, info, model.head.strides[-1], class_names)
    model = fold_filters(model)
    model.info = info
    loader = build_detection_test_loader(tiles, mapper=None)
    # A DataLoader draws a seed, which must not advance the random state of training.
    with torch.random.fork_rng(devices=[]):
        return inference_on_dataset(model, loader, evaluators)
