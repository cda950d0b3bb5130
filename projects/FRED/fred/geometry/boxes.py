"""Rectangles as four corners, and their conversion to and from Detectron2's rotated boxes.

A rotated box is (cx, cy, w, h, degrees counterclockwise on screen). Only `boxes_to_corners` and
`corners_to_boxes` use angles. Everything else works with corners and direction vectors.
"""

import math

import numpy as np

from .arrays import Array, compute_length, get_namespace, make_contiguous, upcast

_DEGREE = math.pi / 180
_ANGLE_TOLERANCE = 1e-3  # degrees
_SIDE_TOLERANCE = 1e-5  # Sides whose lengths differ by less than this fraction are equal.
# Boxes are not blended if their sides are further apart than this fraction of their size.
_MAX_DIFFERENCE = 0.7


def compute_side_vectors(corners: Array) -> Array:
    """Return the two (..., 2, 2) side vectors of (..., 4, 2) rectangles."""
    return corners[..., 1:3, :] - corners[..., 0:2, :]


def compute_side_normals(corners: Array) -> Array:
    """Return rectangles' (..., 4, 2) outward unit normals. Side k joins corners k and k + 1."""
    outward = corners - get_namespace(corners).roll(corners, 1, -2)
    return outward / (compute_length(outward)[..., None] + 1e-9)


def compute_long_axes(corners: Array) -> tuple[Array, Array, Array]:
    """Return rectangles' (..., 2) unit vectors along the long side, (...) lengths and widths."""
    xp, sides = get_namespace(corners), compute_side_vectors(corners)
    lengths = compute_length(sides)
    long, short = xp.amax(lengths, -1), xp.amin(lengths, -1)
    long_side = xp.where(lengths[..., :1] >= lengths[..., 1:], sides[..., 0, :], sides[..., 1, :])
    return long_side / (long[..., None] + 1e-12), long, short


def compute_rectangle_corners(centers: Array, axes: Array, widths: Array, heights: Array) -> Array:
    """Return (..., 4, 2) corners, clockwise on screen, starting along the width.

    Args:
        centers: (..., 2).
        axes: (..., 2) unit vectors along the width.
        widths, heights: (...).
    """
    xp = get_namespace(centers)
    along = axes * widths[..., None] / 2
    across = xp.stack([-axes[..., 1], axes[..., 0]], -1) * heights[..., None] / 2
    offsets = xp.stack([-along - across, along - across, along + across, across - along], -2)
    return centers[..., None, :] + offsets


def canonicalize_corners(corners: np.ndarray) -> np.ndarray:
    """Reorder (N, 4, 2) rectangles' corners like `boxes_to_corners(corners_to_boxes(corners))`.

    The corners run clockwise on screen, starting along the long side that points most to the right.
    A parallelogram becomes the rectangle that has its center, side lengths and long axis.
    """
    axes, long, short = compute_long_axes(corners)
    across = axes[:, ::-1] * (-1, 1)
    is_square = long - short <= _SIDE_TOLERANCE * long
    rightward = np.array([1, _ANGLE_TOLERANCE * _DEGREE])  # The slight tilt breaks ties.
    use_across = is_square & (abs(across @ rightward) > abs(axes @ rightward))
    axes = np.where(use_across[:, None], across, axes)
    axes = np.where((axes @ rightward < 0)[:, None], -axes, axes)
    return compute_rectangle_corners(corners.mean(1), axes.astype(corners.dtype), long, short)


def boxes_to_corners(boxes: Array) -> Array:
    """Convert (..., 5) boxes to (..., 4, 2) corners: clockwise on screen, width edge first."""
    xp, boxes = get_namespace(boxes), upcast(boxes)
    angle = boxes[..., 4] * _DEGREE
    axes = xp.stack([xp.cos(angle), -xp.sin(angle)], -1)
    return compute_rectangle_corners(boxes[..., :2], axes, boxes[..., 2], boxes[..., 3])


def corners_to_boxes(corners: Array) -> Array:
    """Convert (..., 4, 2) rectangles to canonical (..., 5) boxes.

    Whatever the order of the corners, w >= h and the angle is in [-90, 90), or [-45, 45) for a
    square.
    """
    xp, corners = get_namespace(corners), upcast(corners)
    axes, width, height = compute_long_axes(corners)
    angle = xp.arctan2(-axes[..., 1], axes[..., 0]) / _DEGREE
    half_period = xp.where(width - height <= _SIDE_TOLERANCE * width, 45, xp.full_like(angle, 90))
    periods = xp.floor((angle + half_period + _ANGLE_TOLERANCE) / (2 * half_period))
    angle = xp.maximum(angle - periods * 2 * half_period, -half_period)
    return xp.concatenate([corners.mean(-2), xp.stack([width, height, angle], -1)], -1)


def blend_boxes(corners: Array, neighbors: Array, weights: Array) -> tuple[Array, Array]:
    """Average each rectangle with its `neighbors`, weighted by `weights` and by similarity.

    Args:
        corners: (N, 4, 2).
        neighbors, weights: (P, N) indices into `corners`, and their weights.

    Returns:
        (N, 4, 2) rectangles, and (P, N) the similarity of each neighbor, from 0 to 1.
    """
    xp, centers = get_namespace(corners), corners.mean(1)
    axes, width, height = compute_long_axes(corners)
    (x, y), (cos, sin) = make_contiguous(centers.T), make_contiguous(axes.T)  # (N,) each
    other_cos, other_sin, long, short = (row[neighbors] for row in (cos, sin, width, height))
    dot, cross = cos * other_cos + sin * other_sin, cos * other_sin - sin * other_cos  # (P, N)
    # A neighbor's width is whichever of its sides is more nearly parallel to this rectangle's.
    swapped = abs(cross) > abs(dot)
    dw, dh = xp.where(swapped, short, long) - width, xp.where(swapped, long, short) - height
    delta_cos = xp.maximum(abs(dot), abs(cross))
    delta_sin = xp.where(swapped, -dot, dot) * cross / (delta_cos + 1e-12)
    dx, dy = x[neighbors] - x, y[neighbors] - y

    along = abs(dx * cos + dy * sin) + abs(dw) / 2
    across = abs(dy * cos - dx * sin) + abs(dh) / 2 + abs(delta_sin) * width / 4
    difference = along / (width + 1e-6) + across / (height + 1e-6)
    similarity = (1 - difference / _MAX_DIFFERENCE).clip(min=0)
    weights = weights * similarity
    weights = weights / (weights.sum(0) + 1e-12)
    dx, dy, dw, dh, delta_sin = ((part * weights).sum(0) for part in (dx, dy, dw, dh, delta_sin))
    delta_cos = xp.sqrt(1 - delta_sin * delta_sin)
    axes = xp.stack([cos * delta_cos - sin * delta_sin, sin * delta_cos + cos * delta_sin], -1)
    centers = centers + xp.stack([dx, dy], -1)
    return compute_rectangle_corners(centers, axes, width + dw, height + dh), similarity
