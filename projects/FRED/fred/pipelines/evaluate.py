"""`fred.evaluate`, which the `evaluate` command calls."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from fred.evaluation.average_precision import can_score, score_detections
from fred.evaluation.classes import apply_class_rules
from fred.evaluation.report import write_report
from fred.evaluation.runner import Evaluation, evaluate_detector
from fred.evaluation.scores import Scores
from fred.evaluation.split_results import merge_split_results
from fred.imagery.images import open_scene
from fred.inference.detector import Detector, check_score
from fred.labels.classes import ClassRules
from fred.labels.dataset import Dataset, checked, read_dataset
from fred.labels.splits import find_splits
from fred.outputs.reading import read_detections
from fred.structures.model_info import ModelInfo
from fred.utils.errors import InputError

logger = logging.getLogger(__name__)


def _evaluate_files(
    path: Path,
    dataset: Dataset,
    metric: str,
    score_difficult: bool,
    score: float | None,
    rules: ClassRules,
) -> Evaluation:
    samples = dataset.samples
    scenes = merge_split_results(read_detections(path, samples), samples)
    detections = apply_class_rules(scenes, rules)
    without_image = {sample.name for sample in samples if sample.image is None}
    if 0 < len(without_image) < len(samples) and without_image.isdisjoint(detections):
        # A model is not scored on these labels either.
        samples = [sample for sample in samples if sample.image is not None]
        logger.warning(
            f"{len(without_image)} label file(s) have neither an image nor detections and are "
            f"excluded, such as {min(without_image)!r}"
        )
        if not can_score(samples, score_difficult):
            raise InputError(f"{path}: no image has a labeled object to score against")
    unmatched = sorted(detections.keys() - {sample.name for sample in samples})
    if unmatched and len(unmatched) == len(detections):
        raise InputError(f"{path}: none of its images, such as {unmatched[0]!r}, has labels")
    if unmatched:
        logger.warning(
            f"{len(unmatched)} image(s) with detections have no labels, such as {unmatched[0]!r}"
        )
    counted = {n: d if score is None else d[d.scores >= score] for n, d in detections.items()}
    class_names = dataset.class_names
    scores = score_detections(samples, detections, class_names, metric, score_difficult, counted)
    condition = "" if score is None else f" that scores {score:g} or more"
    scores.notes.append(f"Counts, precision and recall use every box in the files{condition}.")
    info = ModelInfo(scores.class_names)
    return Evaluation(samples, detections, counted, scores, info, open_scene)


def evaluate(
    data: str | Path,
    weights: str | Path | None = None,
    *,
    detections: str | Path | None = None,
    split: str | None = None,
    classes: Sequence[str] | None = None,
    ignore: Sequence[str] | None = None,
    rename: Mapping[str, str] | None = None,
    class_field: str | None = None,
    metric: str = "voc07",
    score_difficult: bool = False,
    score: float | None = None,
    angles: Sequence[float] | None = None,
    output: str | Path | None = None,
    device: str = "auto",
    precision: str = "auto",
    runtime: str = "auto",
    **options: Any,
) -> Scores:
    """Score a model, or files of detections, on a labeled dataset directory.

    The arguments are the options of `fred evaluate`. Additional ones, such as `scales` and
    `tile_size`, go to the `Detector`.

    Example:
        >>> scores = fred.evaluate("data", "runs/train")
        >>> scores.means["AP50"], scores.per_class["ship"]["count_error"]
    """
    if detections is not None and (weights is not None or angles):
        raise InputError("--detections cannot be combined with --weights or --angles")
    check_score(score)
    classes, ignore = ([names] if isinstance(names, str) else names for names in (classes, ignore))
    if detections is None:
        detector = Detector.load(weights, device, precision, runtime)
        detected_classes = detector.class_names
    else:  # The options may name a class that only the detections have.
        files = read_detections(Path(detections), []) if rename or ignore or classes else {}
        detected_classes = list({name for boxes in files.values() for name in boxes.class_names})
    splits = list(find_splits(Path(data)))
    dataset = read_dataset(
        data,
        split=split or ("val" if "val" in splits else splits[0]),
        classes=classes,
        ignore=ignore,
        rename=rename,
        class_field=class_field,
        other_names=detected_classes,
        labels_only=detections is not None,
    )
    if not can_score(checked(dataset).samples, score_difficult):
        raise InputError(f"{data}: there is no labeled object to score against")
    rules = ClassRules(rename or {}, ignore or (), classes or ())
    if detections is not None:
        path = Path(detections)
        evaluation = _evaluate_files(path, dataset, metric, score_difficult, score, rules)
    else:
        options |= dict(metric=metric, score_difficult=score_difficult, score=score, rules=rules)
        evaluation = evaluate_detector(
            detector, dataset.samples, dataset.class_names, angles=angles or (), **options
        )
    if output is not None:
        write_report(Path(output), evaluation)
        logger.info(f"Wrote the report to {output}")
    assert evaluation.scores is not None
    return evaluation.scores
