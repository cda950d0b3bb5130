"""Rotation of images and labels, for testing that detections are equivariant."""

import math
from dataclasses import replace

import numpy as np
import shapely

from fred.imagery.resampling import warp_pixels
from fred.imagery.resolution import compute_working_size
from fred.structures.detections import Detections
from fred.structures.sample import Sample


def _compute_rotation(
    size: tuple[int, int], degrees: float
) -> tuple[np.ndarray, np.ndarray, tuple[int, int]]:
    """Return the matrix and shift of a counterclockwise rotation, and the rotated image's size."""
    cos, sin = (round(function(math.radians(degrees)), 12) for function in (math.cos, math.sin))
    linear = np.array([[cos, sin], [-sin, cos]])
    rotated = np.ceil(np.abs(linear) @ size)
    return linear, rotated / 2 - linear @ size / 2, (int(rotated[0]), int(rotated[1]))


def rotate_points(points: np.ndarray, size: tuple[int, int], degrees: float) -> np.ndarray:
    """Map (..., 2) points of an image, whose width and height are `size`, to its rotated copy."""
    linear, shift, _ = _compute_rotation(size, degrees)
    return points @ linear.T + shift


def rotate_image(pixels: np.ndarray, degrees: float) -> np.ndarray:
    """Rotate (H, W, C) pixels counterclockwise without cropping. Multiples of 90 are exact."""
    if degrees % 90 == 0:
        return np.rot90(pixels, int(degrees // 90))
    linear, shift, size = _compute_rotation((pixels.shape[1], pixels.shape[0]), degrees)
    return warp_pixels(pixels, linear, shift, size, cubic=True)


def compute_square_pixel_size(sample: Sample) -> tuple[int, int]:
    """Return the size at which pixels are square on the ground, which rotation requires."""
    return compute_working_size(sample.size, aspect=sample.aspect)


def rotate_sample(sample: Sample, degrees: float) -> Sample:
    """Return the labels of an image resampled to `compute_square_pixel_size` and then rotated."""
    size = compute_square_pixel_size(sample)

    def transform_points(points: np.ndarray) -> np.ndarray:
        return rotate_points(points * np.divide(size, sample.size), size, degrees)

    area = None if sample.area is None else shapely.transform(sample.area, transform_points)
    return replace(sample, corners=transform_points(sample.corners), area=area)


def count_matches(
    original: Detections,
    rotated: Detections,
    size: tuple[int, int],
    degrees: float,
    *,
    max_distance: float,
    score: float = 1.0,
) -> tuple[int, int]:
    """Return the number of boxes that match in the rotated image, and the total number.

    Args:
        size: the width and height of the original image.
        max_distance, score: the tolerances of each corner's position and of the score.
    """
    from scipy.spatial import KDTree

    total = max(len(original), len(rotated))
    if not len(original) or not len(rotated):
        return 0, total
    expected = rotate_points(original.corners, size, degrees)
    pairs = KDTree(expected.mean(1)).sparse_distance_matrix(
        KDTree(rotated.corners.mean(1)), max_distance, output_type="ndarray"
    )
    i, j = pairs["i"], pairs["j"]
    distances = np.linalg.norm(expected[i, :, None] - rotated.corners[j, None], axis=-1)
    is_match = (distances.min(2).max(1) <= max_distance) & (original.labels[i] == rotated.labels[j])
    is_match &= np.abs(original.scores[i] - rotated.scores[j]) <= score
    return len(np.unique(i[is_match])), total
