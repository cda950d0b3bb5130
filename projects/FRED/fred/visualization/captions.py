"""Captions and legends, positioned so that they cover no box."""

from collections import Counter
from collections.abc import Iterable, Sequence

import cv2
import numpy as np

from fred.structures.detections import Detections

from .fonts import render_text_mask

Color = Sequence[int]

_MAX_CAPTIONS = 30  # An image with more boxes gets only a legend.
_MAX_LEGEND_ROWS = 20
_MIN_BOX_LENGTH = 0.5  # A box shorter than this fraction of its caption gets no caption.
_GAP = 3  # pixels between text and the boxes


def _colorize_mask(mask: np.ndarray, color: Color) -> np.ndarray:
    """Return (H, W, 3) colored text on black from its (H, W) mask."""
    return (mask[..., None] * (np.asarray(color, np.float32) / 255)).astype(np.uint8)


def _stack_lines(rows: list[np.ndarray]) -> np.ndarray:
    """Stack rendered lines of text vertically, with a left and a right margin."""
    block = np.zeros((sum(map(len, rows)), max(r.shape[1] for r in rows) + 2 * _GAP, 3), np.uint8)
    for number, row in enumerate(rows):
        block[number * len(row) : (number + 1) * len(row), _GAP : _GAP + row.shape[1]] = row
    return block


def _paste_text(
    image: np.ndarray, occupied: np.ndarray, text: np.ndarray, positions: Iterable[Sequence[float]]
) -> bool:
    """Paste `text` at the first unoccupied (left, top) position. Return whether one exists."""
    height, width = text.shape[:2]
    if height > image.shape[0] or width > image.shape[1]:
        return False
    for x, y in positions:
        left = int(min(max(x, 0), image.shape[1] - width))
        top = int(min(max(y, 0), image.shape[0] - height))
        region = np.s_[top : top + height, left : left + width]
        if not occupied[region].any():
            image[region] = cv2.addWeighted(image[region], 0.35, text, 1, 0)
            occupied[region] = 1
            return True
    return False


def _list_caption_positions(corners: np.ndarray, text: np.ndarray) -> list[tuple[float, float]]:
    """Return the (left, top) of `text` above, below, right of and left of a (4, 2) box."""
    height, width = text.shape[:2]
    low, high = corners.min(0), corners.max(0)
    # On each side, the text is centered on the corner or edge that protrudes farthest.
    top, bottom = (corners[abs(corners[:, 1] - y) < height, 0].mean() for y in (low[1], high[1]))
    left, right = (corners[abs(corners[:, 0] - x) < height, 1].mean() for x in (low[0], high[0]))
    return [
        (top - width / 2, low[1] - height - _GAP),
        (bottom - width / 2, high[1] + _GAP + 1),
        (high[0] + _GAP + 1, right - height / 2),
        (low[0] - width - _GAP, left - height / 2),
    ]


def _wrap_legend(rows: list[np.ndarray], width: int) -> np.ndarray:
    """Arrange legend entries horizontally, wrapped into lines of `width` pixels."""
    height, lines, left = len(rows[0]), [], width
    for row in (row[:, : max(width - _GAP, 0)] for row in rows):
        if left + row.shape[1] >= width:
            lines.append(np.zeros((height, width, 3), np.uint8))
            left = _GAP
        lines[-1][:, left : left + row.shape[1]] = row
        left += row.shape[1] + height
    return np.vstack(lines)


def add_captions(
    image: np.ndarray,
    detections: Detections,
    gt_corners: np.ndarray | None,
    colors: Sequence[Color],
    size: int,
    scores: bool,
    allow_padding: bool,
) -> np.ndarray:
    """Caption each box with free space next to it. If any has none, add a legend with counts.

    A small box gets no caption, because the caption would cover its neighbors. A legend that does
    not fit is appended below the image if `allow_padding` is set, and is otherwise omitted.
    """
    occupied = np.zeros(image.shape[:2], np.uint8)
    for box in detections.corners if gt_corners is None else [*detections.corners, *gt_corners]:
        cv2.fillConvexPoly(occupied, box.astype(np.int32), 1)
    names, caption_count = detections.class_names, 0
    order = np.argsort(-detections.scores) if len(detections) <= _MAX_CAPTIONS else ()
    for index in order:
        corners, label = detections.corners[index], detections.labels[index]
        words = [names[label], f" {detections.scores[index]:.2f}" if scores else ""]
        mask = np.hstack([render_text_mask(word, size) for word in words])
        if np.ptp(corners, axis=0).max() >= _MIN_BOX_LENGTH * mask.shape[1]:
            text = _stack_lines([_colorize_mask(mask, colors[label])])
            positions = _list_caption_positions(corners, text)
            caption_count += _paste_text(image, occupied, text, positions)
    if caption_count == len(detections):
        return image
    rows = [
        _colorize_mask(render_text_mask(f"{count} {names[label]}", size), colors[label])
        for label, count in Counter(detections.labels.tolist()).most_common(_MAX_LEGEND_ROWS)
    ]
    height, width = occupied.shape
    image_corners = [(0, 0), (width, 0), (0, height), (width, height)]
    if _paste_text(image, occupied, _stack_lines(rows), image_corners) or not allow_padding:
        return image
    return np.vstack([image, _wrap_legend(rows, width)])
