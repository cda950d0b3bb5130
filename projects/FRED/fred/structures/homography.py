"""Projective transforms of the plane, as (3, 3) matrices that multiply column vectors."""

import numpy as np


def apply_homography(matrix: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Transform (..., 2) `points`."""
    projected = points @ matrix[:, :2].T + matrix[:, 2]
    return projected[..., :2] / projected[..., 2:]


def compute_jacobians(matrix: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return the (..., 2, 2) linear maps that transform short vectors at (..., 2) `points`."""
    depths = points @ matrix[2, :2] + matrix[2, 2]
    perspective = apply_homography(matrix, points)[..., :, None] * matrix[2, :2]
    return (matrix[:2, :2] - perspective) / depths[..., None, None]


def compute_local_scales(matrix: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return the (...,) factors by which lengths change at (..., 2) `points`."""
    return np.sqrt(abs(np.linalg.det(compute_jacobians(matrix, points))))
