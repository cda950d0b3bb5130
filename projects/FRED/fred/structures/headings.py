"""Conversion between heading angles and the heading vectors that the network predicts."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from fred.geometry import compute_side_normals

if TYPE_CHECKING:
    from .detections import Detections


def to_headings(directions: np.ndarray) -> np.ndarray:
    """Convert (..., 2) image vectors to degrees clockwise from up, from 0 to 360."""
    return np.degrees(np.arctan2(directions[..., 0], -directions[..., 1])) % 360


def to_directions(headings: np.ndarray) -> np.ndarray:
    """Convert (...,) headings to (..., 2) unit vectors; the inverse of `to_headings`."""
    return np.stack([np.sin(np.radians(headings)), -np.cos(np.radians(headings))], -1)


def compute_heading_columns(
    detections: "Detections", heading_vectors: np.ndarray, heading_classes: Sequence[str]
) -> dict[str, np.ndarray]:
    """Return the heading and probability of the side that each (N, 2) vector points to."""
    normals = compute_side_normals(detections.corners)  # (N, 4, 2)
    logits = (normals * heading_vectors[:, None]).sum(-1)
    headings = to_headings(normals[np.arange(len(detections)), logits.argmax(1)])
    confidence = 1 / np.exp(logits - logits.max(1, keepdims=True)).sum(1)
    has_heading = np.isin(detections.class_names, heading_classes)[detections.labels]
    return {
        "heading": np.where(has_heading, headings, np.nan),
        "heading_confidence": np.where(has_heading, confidence, np.nan),
    }
