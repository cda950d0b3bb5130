"""Drawing of oriented boxes as thin lines, which stay legible in crowded scenes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import cv2
import numpy as np
import shapely
from PIL import ImageColor

from fred.imagery.scene import Scene
from fred.imagery.windows import plan_devkit_windows, scale_size
from fred.structures.detections import Detections
from fred.structures.headings import to_directions

from .captions import Color, add_captions

_MIN_SIDE, _MAX_SIDE = 512, 3072  # of a visualization's longer side
_READ_BLOCK_SIZE = 512
_SHIFT = 4  # OpenCV takes coordinates as integers with this many fractional bits.
_DASH_PERIOD = 8  # pixels from one dash to the next
_MARKER_SIDE = 7  # pixels
_WHITE, _RED = (255, 255, 255), (255, 48, 48)
_COLORS = [
    "#ffe119", "#00e5ff", "#ff4fd8", "#7cff3d", "#ff8c1a", "#8fa8ff", "#ff4545", "#00ffa6",
    "#d9a6ff", "#00a8ff", "#bfef45", "#ffd0a0", "#ff9fb5", "#26c6aa", "#c8a000", "#b06cff",
]  # fmt: skip


def get_class_colors(count: int) -> list[str]:
    """Return the color of each of `count` classes, as "#rrggbb"."""
    return [_COLORS[label % len(_COLORS)] for label in range(count)]


def _to_fixed_point(points: np.ndarray) -> np.ndarray:
    """Convert points to OpenCV's fixed-point format, in which the first pixel's center is 0."""
    return np.rint((points - 0.5) * (1 << _SHIFT)).astype(np.int32)


def draw_lines(image: np.ndarray, paths: Any, color: Color, closed: bool = False) -> None:
    """Draw a sequence of (K, 2) paths, with a line width proportional to the image size."""
    width = max(round(max(image.shape[:2]) / 1400), 1)
    fixed = _to_fixed_point(paths) if isinstance(paths, np.ndarray) else map(_to_fixed_point, paths)
    cv2.polylines(image, list(fixed), closed, color, width, cv2.LINE_AA, _SHIFT)


def _build_dashes(corners: np.ndarray) -> np.ndarray:
    """Return (M, 2, 2) dashes along the sides of (N, 4, 2) boxes."""
    starts = corners.reshape(-1, 2)
    sides = np.roll(corners, -1, 1).reshape(-1, 2) - starts
    counts = np.ceil(np.linalg.norm(sides, axis=1) / _DASH_PERIOD).astype(int)
    side = np.repeat(np.arange(len(sides)), counts)
    number = np.arange(len(side)) - (np.cumsum(counts) - counts)[side]
    fractions = (number[:, None] + (0, 0.55)) / counts[side, None]  # (M, 2)
    return starts[side, None] + fractions[..., None] * sides[side, None]


def _build_arrowheads(detections: Detections) -> np.ndarray:
    """Return (M, 3, 2) arrowheads outside the front edges of the boxes that have a heading."""
    detections = detections[np.isfinite(detections.headings)]
    forward = to_directions(detections.headings)  # (M, 2)
    normal = forward[:, ::-1] * (1, -1)
    centers = detections.corners.mean(1)
    offsets = detections.corners - centers[:, None]
    half_length, half_width = ((offsets * a[:, None]).sum(-1).max(1) for a in (forward, normal))
    base = centers + half_length[:, None] * forward
    size = np.minimum(half_width, 4 + half_width / 5)[:, None]
    return np.stack([base - size * normal, base + 1.2 * size * forward, base + size * normal], 1)


def _zoom_corners(corners: np.ndarray, zoom: float | np.ndarray) -> np.ndarray:
    """Scale (N, 4, 2) corners. A point label, which is a square of one pixel, becomes a marker."""
    centers = corners.mean(1, keepdims=True)
    is_point = (abs(abs(corners - centers) - 0.5) < 1e-6).all((1, 2), keepdims=True)
    return np.where(is_point, centers * zoom + (corners - centers) * _MARKER_SIDE, corners * zoom)


def _draw_point_sets(image: np.ndarray, points: np.ndarray) -> None:
    """Draw (N, K, 2) points as in the paper's Figure 6: colored by order, a line to the first."""
    draw_lines(image, np.stack([points.mean(1), points[:, 0]], 1), _RED)
    levels = np.linspace(242, 25, points.shape[1]).astype(np.uint8)
    colors = cv2.applyColorMap(levels[:, None], cv2.COLORMAP_TURBO)[:, 0, ::-1].tolist()
    for point_set in _to_fixed_point(points).tolist():
        for point, color in zip(point_set, colors, strict=True):
            cv2.circle(image, point, 2 << _SHIFT, color, cv2.FILLED, cv2.LINE_AA, _SHIFT)


def _draw_area(image: np.ndarray, area: shapely.Geometry) -> None:
    """Draw the boundary of the labeled area, and dim the pixels outside it."""
    rings = [shapely.get_coordinates(ring) for ring in shapely.get_rings(shapely.get_parts(area))]
    inside = np.zeros(image.shape[:2], np.uint8)
    cv2.fillPoly(inside, [_to_fixed_point(ring) for ring in rings], 1, shift=_SHIFT)
    image[inside == 0] //= 2
    draw_lines(image, rings, _WHITE)


def draw_boxes(
    pixels: np.ndarray,
    detections: Detections,
    gt_corners: np.ndarray | None = None,
    *,
    points: bool = False,
    scores: bool = True,
    captions: bool = True,
    area: shapely.Geometry | None = None,
    colors: Sequence[str] | None = None,
    zoom: float | np.ndarray = 1,
    allow_padding: bool = False,
) -> np.ndarray:
    """Return a copy of (H, W, 3) RGB pixels with boxes, heading arrows and captions.

    Args:
        gt_corners: (N, 4, 2) ground-truth boxes, drawn dashed and white.
        points: also draw the point sets.
        scores: include the scores in the captions.
        captions: draw captions or a legend.
        area: the labeled area.
        colors: one "#rrggbb" for each class.
        zoom: the factor, or the x and y factors, from the boxes' coordinates to the pixels.
        allow_padding: allow rows below the image for a legend that would cover boxes.
    """
    image = np.array(pixels, np.uint8, order="C")
    rgb = list(map(ImageColor.getrgb, colors or get_class_colors(len(detections.class_names))))
    if area is not None:
        _draw_area(image, shapely.transform(area, lambda xy: xy * zoom))
    if gt_corners is not None:
        gt_corners = _zoom_corners(gt_corners, zoom)
        draw_lines(image, _build_dashes(gt_corners), _WHITE)
    detections = replace(detections, corners=_zoom_corners(detections.corners, zoom))
    for label in np.unique(detections.labels):
        class_boxes = detections[detections.labels == label]
        draw_lines(image, class_boxes.corners, rgb[label], closed=True)
        draw_lines(image, _build_arrowheads(class_boxes), rgb[label])
    if points and detections.points is not None:
        _draw_point_sets(image, detections.points * zoom)
    if not captions:
        return image
    text_size = max(round(max(image.shape[:2]) / 90), 12)
    return add_captions(image, detections, gt_corners, rgb, text_size, scores, allow_padding)


def draw_scene(
    scene: Scene, detections: Detections, gt_corners: np.ndarray | None = None, **style: Any
) -> np.ndarray:
    """Apply `draw_boxes` to a scene, downscaled if it is very large or upscaled if it is small."""
    size = scale_size(scene.size, min(_MAX_SIDE / max(scene.size), 1))
    pixels: np.ndarray = np.empty((size[1], size[0], 3), np.uint8)
    # Resampling a large scene all at once would take gigabytes.
    for window in plan_devkit_windows(size, _READ_BLOCK_SIZE, 0):
        part = pixels[window.top : window.bottom, window.left : window.right]
        part[:] = scene.read_rgb(window, size)
    zoom = max(_MIN_SIDE // max(size), 1)
    if style.get("points") and max(size) <= _MAX_SIDE // 3:
        zoom *= 2
    if zoom > 1:
        pixels = cv2.resize(pixels, None, fx=zoom, fy=zoom, interpolation=cv2.INTER_NEAREST)
    factors = np.divide(size, scene.size) * zoom
    return draw_boxes(pixels, detections, gt_corners, zoom=factors, allow_padding=True, **style)
