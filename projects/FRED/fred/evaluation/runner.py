"""Evaluation of a `Detector` on labeled scenes, optionally rotated."""

import functools
import logging
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from tqdm import tqdm

from fred.imagery.images import open_scene
from fred.imagery.memory_scenes import InputScene
from fred.imagery.scene import Scene
from fred.inference.auto_scale import ScaleChoice, replace_scales
from fred.inference.detector import Detector, get_score_thresholds
from fred.inference.merge import suppress_cross_class_duplicates
from fred.inference.scale_selection import choose_file_scales, choose_scene_scale
from fred.inference.workers import map_images
from fred.labels.classes import ClassRules
from fred.labels.fingerprints import compute_fingerprint, exclude_training_samples
from fred.structures.detections import Detections
from fred.structures.model_info import ModelInfo
from fred.structures.sample import Sample, normalize_class_name
from fred.utils.errors import InputError

from .average_precision import MIN_EVALUATION_SCORE, can_score, score_detections
from .classes import apply_class_rules
from .rotation import compute_square_pixel_size, rotate_image, rotate_sample
from .scores import Scores
from .thresholds import choose_thresholds

logger = logging.getLogger(__name__)

SceneDetections = dict[str, Detections]

_MAX_ROTATED_PIXELS = 200_000_000  # A rotated scene is held in memory.
_TRAINED_ON_WARNING = "the model was trained on all of these images, so its score is too high"
_TUNED_ON_WARNING = (
    "The score thresholds were chosen on these images, so the counts, precision and recall are "
    "better than new images will give. AP does not depend on them."
)


class ScoringOptions(NamedTuple):
    """The options of `evaluate_predictions`. `evaluate_detector` documents them."""

    metric: str
    score_difficult: bool
    score: float | None
    min_score: float
    rules: ClassRules
    every_class: bool  # whether an object may have a box in several classes; it is counted once
    tune: bool = False


@dataclass
class Evaluation:
    """The detections in labeled scenes, and their metrics."""

    samples: list[Sample]
    detections: SceneDetections  # down to the minimum score; AP is computed from these
    counted: SceneDetections  # those that pass the score thresholds, as in `fred detect`
    scores: Scores | None  # None if no label can be scored
    info: ModelInfo  # the model's, with the thresholds that `counted` has passed
    open_image: Callable[[str], Scene]  # opens an image with the model's bands and scaling


def _choose_scales(
    detector: Detector, samples: Sequence[Sample], options: Mapping[str, Any]
) -> dict[Path, ScaleChoice]:
    """Probe the images as `fred detect` does, and log each scale other than 1."""
    choices = choose_file_scales(detector, [Path(str(s.image)) for s in samples], options)
    for scale, count in Counter(choice.scales[0] for choice in choices.values()).items():
        if scale != 1:
            logger.info(f"Scale of {count} image(s): {scale:g}, from the sizes of the objects")
    return choices


def detect_in_samples(
    detector: Detector,
    samples: Sequence[Sample],
    degrees: float = 0,
    scale_choices: Mapping[Path, ScaleChoice] | None = None,
    **options: Any,
) -> tuple[list[Sample], dict[str, Detections]]:
    """Return the labels and detections of each scene, rotated counterclockwise by `degrees`.

    Args:
        scale_choices: from `choose_file_scales`. By default, `samples` are probed.
    """
    options = dict(score=MIN_EVALUATION_SCORE) | options
    if scale_choices is None:
        scale_choices = _choose_scales(detector, samples, options)

    def detect_sample(sample: Sample) -> tuple[str, Detections]:
        with detector.open(str(sample.image), options.get("bands")) as scene:
            choice = scale_choices.get(Path(str(sample.image)))
            if not degrees:
                scales = choice or options.get("scales")
                return sample.name, detector(
                    scene, aoi=sample.area, **replace_scales(options, scales)
                )
            scales = (choice or choose_scene_scale(detector, scene, options)).scales
            if math.prod(scene.size) > _MAX_ROTATED_PIXELS:
                raise InputError(f"{scene.name}: cannot rotate over {_MAX_ROTATED_PIXELS:,} pixels")
            pixels = scene.read(size=compute_square_pixel_size(sample)).values
            rotated = InputScene(rotate_image(pixels, degrees), gsd=scene.gsd)
            return sample.name, detector(rotated, **replace_scales(options, scales))

    results = map_images(detect_sample, samples, lambda sample: sample.size, detector)
    bar_options: dict[str, Any] = dict(unit="image", disable=None, leave=False)
    detections = dict(iter(tqdm(results, f"{degrees:g} degrees", len(samples), **bar_options)))
    return [rotate_sample(s, degrees) if degrees else s for s in samples], detections


def select_samples_to_score(
    samples: Sequence[Sample], trained_on: Sequence[str], score_difficult: bool
) -> tuple[list[Sample], bool]:
    """Return the samples to score, and whether the model was trained on them.

    The images and areas that it was trained on are excluded, unless nothing else remains.
    """
    unseen = exclude_training_samples(samples, trained_on)
    if can_score(unseen, score_difficult):
        return unseen, False
    if seen := can_score(samples, score_difficult):
        logger.warning(_TRAINED_ON_WARNING)
    return list(samples), seen


def _collect_fingerprints(samples: Sequence[Sample]) -> set[str]:
    return {compute_fingerprint(sample.image) for sample in samples if sample.image}


def _add_thresholds(scores: Scores, thresholds: Mapping[str, float], rules: ClassRules) -> None:
    """Add each class's threshold to its row. A merged class gets the minimum of its sources."""
    minimums: dict[str, float] = {}
    for name, value in thresholds.items():
        key = normalize_class_name(rules.rename_class(name))
        minimums[key] = min(minimums.get(key, 1), round(value, 5))
    for name, row in scores.per_class.items():
        if (key := normalize_class_name(name)) in minimums:
            row["threshold"] = minimums[key]
    if unknown := [name for name, row in scores.per_class.items() if "threshold" not in row]:
        scores.notes.append(
            f"These score 0 because the model has no class of their name: {', '.join(unknown)}. "
            "Use --rename to match the names, or --classes to exclude them."
        )


def evaluate_detector(
    detector: Detector,
    samples: Sequence[Sample],
    class_names: Sequence[str],
    *,
    metric: str = "voc07",
    score_difficult: bool = False,
    tune: bool = False,
    score: float | None = None,
    min_score: float = MIN_EVALUATION_SCORE,
    rules: ClassRules | None = None,
    angles: Sequence[float] = (),
    shard: slice = slice(None),
    gather: Callable[[SceneDetections], list[SceneDetections]] = lambda boxes: [boxes],
    **options: Any,
) -> Evaluation:
    """Detect in the images and areas that the model was not trained on, and score the result.

    Args:
        class_names: the classes of the labels.
        tune: choose the thresholds on these samples, unless the model was trained on them.
        score: the score threshold for the counts, overriding the model's thresholds.
        min_score: AP uses the detections that score at least this value.
        rules: the rules that the labels were read with. They are applied to the detections too.
        angles: also score the images rotated by these angles, in degrees.
        shard: with several processes, the shard of `samples` that this process handles.
        gather: returns every process's detections. A process that receives none gets no scores.
        options: passed to the detector.
    """
    info, rules = detector.info, rules or ClassRules({}, (), ())
    samples, seen = select_samples_to_score(samples, info.trained_on, score_difficult)

    def detect_rotated(degrees: float, score: float) -> SceneDetections:
        local = detect_in_samples(
            detector, samples[shard], degrees, choices, score=score, **options
        )[1]
        return {name: boxes for part in gather(local) for name, boxes in part.items()}

    min_threshold = float(get_score_thresholds(info, score).min())
    lowest_score = min(min_score, MIN_EVALUATION_SCORE, min_threshold)
    # Every rank probes the same images, so the scales do not depend on the number of ranks.
    choices = _choose_scales(detector, samples, options | {"score": lowest_score})
    detections = detect_rotated(0, lowest_score)
    rotated = {angle: detect_rotated(angle, min_score) for angle in angles if angle}
    every_class = options.get("every_class", False)
    scoring = ScoringOptions(metric, score_difficult, score, min_score, rules, every_class, tune)
    evaluation = evaluate_predictions(samples, detections, class_names, info, seen, scoring)
    if (scores := evaluation.scores) is not None and angles:
        scores.angles[0] = scores.means
        for angle, boxes in rotated.items():
            labels = [rotate_sample(sample, angle) for sample in samples]
            boxes = apply_class_rules(boxes, rules)
            result = score_detections(labels, boxes, class_names, metric, score_difficult)
            scores.angles[angle] = result.means
    evaluation.open_image = functools.partial(detector.open, bands=options.get("bands"))
    return evaluation


def evaluate_predictions(
    samples: list[Sample],
    detections: SceneDetections,
    class_names: Sequence[str],
    info: ModelInfo,
    seen_in_training: bool,
    options: ScoringOptions,
) -> Evaluation:
    """Threshold, count and score a model's detections, for `fred evaluate` and `DOTAEvaluator`.

    Args:
        samples, seen_in_training: the result of `select_samples_to_score`.
        detections: each scene's merged boxes, whose labels index `info.class_names`.
    """
    metric, score_difficult, score, min_score, rules, every_class, tune = options
    scorable = bool(detections) and can_score(samples, score_difficult)
    unique = detections
    if every_class:
        unique = {n: suppress_cross_class_duplicates(boxes) for n, boxes in detections.items()}
    if tune and scorable and not seen_in_training:
        tuned = choose_thresholds(samples, unique, info.class_names, score_difficult)
        tuned_on = tuple(sorted(_collect_fingerprints(samples)))
        info = replace(info, thresholds=tuned, tuned_on=tuned_on)
    thresholds = get_score_thresholds(info, score)
    counted = {n: boxes[boxes.scores >= thresholds[boxes.labels]] for n, boxes in unique.items()}
    detections = {name: boxes[boxes.scores >= min_score] for name, boxes in detections.items()}
    detections, counted = apply_class_rules(detections, rules), apply_class_rules(counted, rules)
    open_image = functools.partial(open_scene, scaling=info.scaling)
    if not scorable:
        return Evaluation(samples, detections, counted, None, info, open_image)

    scores = score_detections(samples, detections, class_names, metric, score_difficult, counted)
    _add_thresholds(scores, dict(zip(info.class_names, thresholds.tolist(), strict=True)), rules)
    if seen_in_training:
        scores.notes.append(_TRAINED_ON_WARNING.capitalize() + ".")
    elif score is None and info.tuned_on and _collect_fingerprints(samples) & set(info.tuned_on):
        scores.notes.append(_TUNED_ON_WARNING)
    return Evaluation(samples, detections, counted, scores, info, open_image)
