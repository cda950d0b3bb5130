"""Saving visualizations of detections or labels."""

from pathlib import Path
from typing import Any

import numpy as np

from fred.geometry import compute_heading_vectors
from fred.imagery.scene import Scene
from fred.structures.detections import Detections
from fred.structures.headings import to_headings
from fred.structures.sample import LabelType, Sample
from fred.utils.files import create_atomic_path

from .boxes import draw_scene
from .png import encode_png


def convert_labels_to_detections(sample: Sample, class_names: list[str]) -> Detections:
    """Convert a sample's labels to `Detections` for drawing, with headings where labeled."""
    labels = np.array([class_names.index(name) for name in sample.classes], int)
    headings = to_headings(compute_heading_vectors(sample.corners))
    columns = {"heading": np.where(sample.label_types == LabelType.HEADING, headings, np.nan)}
    return Detections(sample.corners, np.ones(len(labels)), labels, class_names, columns=columns)


def save_visualization(
    path: Path,
    scene: Scene,
    detections: Detections,
    gt_corners: np.ndarray | None = None,
    **style: Any,
) -> None:
    """Write a PNG of boxes over a scene. `draw_boxes` describes the other arguments."""
    with create_atomic_path(path) as partial:
        partial.write_bytes(encode_png(draw_scene(scene, detections, gt_corners, **style)))
