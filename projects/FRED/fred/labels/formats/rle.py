"""Run-length encoded masks, reduced to their convex hulls without decoding any pixels."""

from collections.abc import Sequence

import numpy as np
import shapely

from fred.utils.errors import InputError

from .shapes import Shape

_MAX_DIGITS = 12  # 5 bits each, so that a run length fits in int64


def decode_coco_counts(text: str) -> list[int]:
    """Decode the run lengths of a compressed COCO RLE.

    Each character, minus 48, is a continuation bit and 5 bits of a little-endian signed integer.
    From the fourth on, an integer is the difference from the run length two positions earlier.
    """
    counts: list[int] = []
    value = digit_count = 0
    for character in text:
        code = ord(character) - 48
        if not 0 <= code < 64 or digit_count == _MAX_DIGITS:
            raise InputError("its mask's counts are not a compressed COCO RLE")
        value |= (code & 31) << 5 * digit_count
        digit_count += 1
        if code < 32:
            value -= (code >= 16) << 5 * digit_count
            counts.append(value + (counts[-2] if len(counts) > 2 else 0))
            value = digit_count = 0
    return counts


def compute_rle_hull(counts: Sequence[int], width: int, height: int, column_major: bool) -> Shape:
    """Compute a mask's convex hull, in time and memory proportional to `len(counts)`.

    Args:
        counts: the lengths of alternating background and foreground runs.
        width, height: the mask's size in pixels.
        column_major: whether runs follow columns, as in COCO, or rows, as in CVAT.
    """
    if sum(counts) != width * height or min(counts, default=0) < 0:
        raise InputError(f"its mask's runs do not add up to its size, {width} x {height} px")
    line_length = height if column_major else width
    offsets = np.cumsum(counts, dtype=np.int64)
    starts, stops = offsets[:-1:2], offsets[1::2]
    firsts, lasts = starts[stops > starts], stops[stops > starts] - 1
    # A run that wraps also has extreme pixels on both sides of its first and last line breaks.
    breaks = np.concatenate([firsts // line_length + 1, lasts // line_length]) * line_length
    breaks = breaks[np.tile(firsts // line_length < lasts // line_length, 2)]
    indices = np.concatenate([firsts, lasts, breaks - 1, breaks])
    pixels = np.stack(np.divmod(indices, line_length), 1)
    corners = (pixels[:, None] + [(0, 0), (0, 1), (1, 0), (1, 1)]).reshape(-1, 2)
    hull = shapely.linestrings(corners if column_major else corners[:, ::-1]).convex_hull
    return Shape(shapely.get_coordinates(hull))
