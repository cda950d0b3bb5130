"""The report of an evaluation: metrics, charts and visualizations."""

import json
from pathlib import Path

import numpy as np

from fred.outputs.store import Store
from fred.visualization.boxes import draw_scene
from fred.visualization.png import encode_png

from . import plots
from .review import OUTCOME_COLORS, build_review, draw_errors, write_review_layer
from .runner import Evaluation
from .scores import Scores


def _write_png(store: Store, prefix: str, name: str, image: np.ndarray) -> None:
    stem = name.replace("/", "_").replace("\\", "_")  # A sample's name may include directories.
    with store.open_output(f"{prefix}{stem}.png") as path:
        path.write_bytes(encode_png(image))


def _write_scores(store: Store, scores: Scores) -> None:
    store.write_text("scores.json", json.dumps(scores.to_dict(), indent=1))
    with store.open_output("precision_recall.png") as path:
        plots.plot_precision_recall(path, scores)
    with store.open_output("confusion.png") as path:
        plots.plot_confusion(path, scores)
    if scores.angles:
        with store.open_output("angles.png") as path:
            plots.plot_angles(path, scores.angles)


def _write_review(store: Store, evaluation: Evaluation, scores: Scores, image_count: int) -> None:
    """Write a layer of the georeferenced scenes, and draw the scenes with the most errors."""
    samples, review, georeferences = evaluation.samples, build_review(scores), {}
    for index, sample in enumerate(samples):
        if sample.image is not None:
            with evaluation.open_image(str(sample.image)) as scene:
                if scene.georeference is not None:
                    georeferences[index] = scene.georeference
    if georeferences:
        with store.open_output("review.gpkg") as path:
            write_review_layer(path, review, samples, georeferences)
    if not image_count:
        return
    if (montage := draw_errors(review, samples, evaluation.open_image)) is not None:
        _write_png(store, "", "mistakes", montage)
    worst = np.argsort(-review.count_errors_by_scene(len(samples)), kind="stable")
    for index in [index for index in worst if samples[index].image is not None][:image_count]:
        sample = samples[index]
        with evaluation.open_image(str(sample.image)) as scene:
            boxes = review.boxes[review.scenes == index]
            image = draw_scene(scene, boxes, scores=False, area=sample.area, colors=OUTCOME_COLORS)
        _write_png(store, "review/", sample.name, image)


def _write_visualizations(store: Store, evaluation: Evaluation, count: int, points: bool) -> None:
    """Draw the detections and labels of `count` scenes, evenly spaced over the split."""
    samples = [s for s in evaluation.samples if s.image and s.name in evaluation.counted]
    for sample in samples[:: max(len(samples) // count, 1)][:count]:
        boxes = evaluation.counted[sample.name]
        with evaluation.open_image(str(sample.image)) as scene:
            image = draw_scene(scene, boxes, sample.corners, points=points, area=sample.area)
        _write_png(store, "pictures/", sample.name, image)


def write_report(
    directory: Path, evaluation: Evaluation, image_count: int = 8, points: bool = False
) -> None:
    """Write the metrics, charts, review and visualizations. User files are never replaced.

    Args:
        image_count: the number of scenes to draw.
        points: also draw the point sets.
    """
    with Store(directory) as store:
        # Remove the optional files of a previous report.
        stale = [*directory.glob("review/*.png"), *directory.glob("pictures/*.png")]
        names = [path.relative_to(directory).as_posix() for path in stale]
        for name in (*names, "mistakes.png", "review.gpkg", "angles.png"):
            store.remove(name)
        if evaluation.scores is not None:
            _write_scores(store, evaluation.scores)
            _write_review(store, evaluation, evaluation.scores, image_count)
        if image_count:
            _write_visualizations(store, evaluation, image_count, points)
