"""Application of `--rename`, `--ignore` and `--classes` to detections."""

import functools
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from fred.geometry import apply_polygon_nms
from fred.labels.classes import ClassRules
from fred.structures.detections import Detections

from .matching import MATCH_IOU, index_classes


def apply_class_rules(
    detections: Mapping[str, Detections], rules: ClassRules
) -> dict[str, Detections]:
    """Return each scene's detections with classes renamed and filtered by `rules`."""

    @functools.cache  # Scenes usually share one list of classes.
    def map_class_ids(class_names: tuple[str, ...]) -> tuple[list[str], np.ndarray]:
        renamed = {name: rules.rename_class(name) for name in class_names if rules.is_kept(name)}
        names, class_ids = index_classes(list(renamed.values()))
        labels = [class_ids[renamed[name]] if name in renamed else -1 for name in class_names]
        return names, np.array(labels, int)

    def apply_rules(boxes: Detections) -> Detections:
        names, labels = map_class_ids(tuple(boxes.class_names))
        boxes = replace(boxes, labels=labels[boxes.labels], class_names=names)
        boxes = boxes[boxes.labels >= 0]
        if len(names) == np.count_nonzero(labels >= 0):
            return boxes
        # An object that had a box in each of two merged classes must not count twice.
        return boxes[apply_polygon_nms(boxes.corners, boxes.scores, boxes.labels, MATCH_IOU)]

    return {name: apply_rules(boxes) for name, boxes in detections.items()}
