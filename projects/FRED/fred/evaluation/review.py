"""Error analysis: true positives, false negatives and false positives, as a layer and as crops."""

import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from fred.imagery.scene import Scene
from fred.imagery.windows import Window, scale_size
from fred.outputs.vector import write_layer
from fred.structures.detections import Detections
from fred.structures.features import build_layer_shapes
from fred.structures.georeference import WGS84, Georeference
from fred.structures.sample import Sample
from fred.visualization.boxes import draw_boxes
from fred.visualization.fonts import render_text_mask

from .matching import MATCH_IOU, find_best_overlaps
from .scores import Scores

# The values that review.gpkg stores for true positives, false negatives and false positives
OUTCOMES, OUTCOME_COLORS = ["hit", "miss", "false"], ["#3dff6e", "#ffe119", "#ff3b3b"]
_TP, _FN, _FP = range(3)
_MIN_LOCALIZATION_IOU = 0.1  # A false positive above this IoU has the cause "loose".
_MONTAGE_COLUMNS, _MONTAGE_CELLS = 6, 24
_CELL, _TEXT, _GAP = 224, 13, 4  # in montage pixels
# A crop is this many box sizes wide, and shows at least this many pixels.
_CONTEXT, _MIN_VIEW = 2.5, 56


class Review(NamedTuple):
    """The counted boxes, sorted by score, followed by the false negatives."""

    boxes: Detections  # their classes are `OUTCOMES`
    scenes: np.ndarray  # (N,) indices into the samples

    def count_errors_by_scene(self, count: int) -> np.ndarray:
        return np.bincount(self.scenes[self.boxes.labels != _TP], minlength=count)


def build_review(scores: Scores) -> Review:
    """Classify the boxes and labels by outcome, and give each false positive its cause."""
    labels, counted = scores.ground_truth, scores.counted
    same_class = find_best_overlaps(counted, labels)
    ious, any_class_ious = same_class.ious, find_best_overlaps(counted, labels, any_class=True).ious
    is_tp, is_fp = same_class.match_detections(labels)
    is_fn = ~labels.ignored
    is_fn[same_class.matched_indices[is_tp]] = False
    causes = np.select(
        [is_tp, ious > MATCH_IOU, any_class_ious > MATCH_IOU, ious > _MIN_LOCALIZATION_IOU],
        ["", "duplicate", "wrong class", "loose"],
        "no label",
    )
    is_on_point = (ious > 0) & labels.is_unsized[same_class.matched_indices]
    scored, fn_labels = counted.select(is_tp | is_fp), labels.select(is_fn)

    def build_column(values: np.ndarray, fn_value: object) -> np.ndarray:
        return np.concatenate([values[is_tp | is_fp], np.full(len(fn_labels), fn_value)])

    classes = np.concatenate([scored.classes, fn_labels.classes])
    boxes = Detections(
        np.concatenate([scored.corners, fn_labels.corners]),
        build_column(counted.scores.astype(float), np.nan),
        build_column(np.where(is_tp, _TP, _FP), _FN),
        OUTCOMES,
        columns={
            "class": np.array(scores.class_names, object)[classes],
            "iou": build_column(np.where(is_on_point, np.nan, ious.round(3)), np.nan),
            "cause": build_column(causes, "").astype(object),
        },
    )
    return Review(boxes, np.concatenate([scored.scenes, fn_labels.scenes]))


def write_review_layer(
    path: Path, review: Review, samples: Sequence[Sample], georeferences: dict[int, Georeference]
) -> None:
    """Write one layer for the scenes in `georeferences`, whose keys index `samples`."""
    crs_list = [georeference.crs for georeference in georeferences.values()]
    has_mixed_crs = any(crs != crs_list[0] for crs in crs_list)
    by_scene = np.argsort(review.scenes, kind="stable")
    starts = review.scenes[by_scene].searchsorted(np.arange(len(samples) + 1))
    rows = [by_scene[starts[index] : starts[index + 1]] for index in georeferences]
    shapes = [
        build_layer_shapes(review.boxes.corners[scene_rows], georeference, degrees=has_mixed_crs)
        for scene_rows, georeference in zip(rows, georeferences.values(), strict=True)
    ]
    order = np.concatenate(rows)
    boxes, names = review.boxes[order], np.array([sample.name for sample in samples], object)
    columns = {"outcome": boxes.names, "score": boxes.scores.round(5), **boxes.columns}
    columns["image"] = names[review.scenes[order]]
    crs = WGS84 if has_mixed_crs else crs_list[0]
    colors = dict(zip(OUTCOMES, OUTCOME_COLORS, strict=True))
    write_layer(path, np.concatenate(shapes), columns, crs, "outcome", colors, "review")


def _draw_crop(scene: Scene, sample: Sample, box: Detections) -> Image.Image:
    """Draw one false positive and the labels around it, above three lines of text."""
    center = box.corners[0].mean(0)
    view = max(_CONTEXT * np.ptp(box.corners[0], axis=0).max(), _MIN_VIEW)
    size = scale_size(scene.size, _CELL / view)
    factor = np.divide(size, scene.size)
    left, top = (center.clip(0, scene.size) * factor - _CELL / 2).astype(int).tolist()
    pixels = scene.read_rgb(Window(left, top, left + _CELL, top + _CELL), size)
    nearest = center.clip(sample.corners.min(1), sample.corners.max(1))
    near = (np.abs(nearest - center) < view).all(1)
    moved = Detections(box.corners * factor - (left, top), box.scores, box.labels, box.class_names)
    gt_corners = sample.corners[near] * factor - (left, top)
    image = draw_boxes(pixels, moved, gt_corners, scores=False, colors=OUTCOME_COLORS)
    lines = (
        f"{box.scores[0]:.2f} {box.columns['class'][0]}: {box.columns['cause'][0]}",
        sample.name,
        f"x {center[0]:.0f}, y {center[1]:.0f}",
    )
    masks = [Image.fromarray(render_text_mask(line, _TEXT)) for line in lines]
    cell = Image.fromarray(image).crop((0, 0, _CELL, _CELL + len(masks) * masks[0].height))
    for index, mask in enumerate(masks):
        cell.paste(mask, (0, _CELL + index * mask.height))
    return ImageOps.expand(cell, _GAP)


def draw_errors(
    review: Review, samples: Sequence[Sample], open_image: Callable[[str], Scene]
) -> np.ndarray | None:
    """Return an RGB montage of the highest-scoring false positives, or None if there are none."""
    has_image = np.array([sample.image is not None for sample in samples])[review.scenes]
    rows = np.flatnonzero((review.boxes.labels == _FP) & has_image)[:_MONTAGE_CELLS]
    cells = {}
    for index in np.unique(review.scenes[rows]):
        with open_image(str(samples[index].image)) as scene:
            for row in rows[review.scenes[rows] == index]:
                cells[row] = _draw_crop(scene, samples[index], review.boxes[row : row + 1])
    if not cells:
        return None
    width = min(len(rows), _MONTAGE_COLUMNS)
    grid = [np.asarray(cells[row]) for row in rows]
    grid += [np.zeros_like(grid[0])] * (-len(grid) % width)
    return np.vstack([np.hstack(line) for line in itertools.batched(grid, width)])
