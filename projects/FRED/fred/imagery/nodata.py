"""Detection of untagged nodata values in a sample of a high-bit-depth scene."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .border import Fill, dilate_mask
from .normalization import compute_percentile_range, find_8_bit_step
from .windows import Pixels, Window

_SAMPLE_SIZE = 50_000  # pixels; enough to detect a nodata border or a unit mismatch
_FILL_VALUES = (0, 9999, 32767, 65535)  # Values <= -99 or >= 1e9 are common too.
_MIN_EDGE_FRACTION = 0.01  # of the scene's edge pixels that hold a fill value
_MIN_GAP = 0.02  # between a fill value and the valid range, as a fraction of that range
_MIN_VALID_FRACTION = 0.1  # With fewer valid pixels, zero is the dark background of a few objects.
_MIN_BORDER_PIXELS, _MAX_BORDER_FILLS = 24, 3
# These set the size of a level, in which the noise of lossy JPEG 2000 around zero is measured.
_LEVELS_IN_RANGE, _MAX_LEVEL_SIZE = 512, 4


class ValueSample(NamedTuple):
    """The fill values and a subsample of the valid pixels of a scene."""

    nodata_values: list[float]  # untagged values that are nodata wherever they occur
    border_fills: list[Fill]  # values that are nodata only where they form a border
    values: np.ndarray  # (N, C)


def compute_data_mask(values: np.ndarray, fills: Sequence[float]) -> np.ndarray:
    """Return a (...) mask, False where all bands of (..., C) values are NaN or one of `fills`."""
    is_float = values.dtype.kind == "f"
    has_data = np.isfinite(values).any(-1) if is_float else np.ones(values.shape[:-1], bool)
    for fill in fills:
        has_data &= (values != fill).any(-1)
    return has_data


def _count_uniform_values(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the unique values that (N, C) pixels have in all bands, and their counts."""
    return np.unique(values[(values == values[:, :1]).all(1), 0], return_counts=True)


def _find_outlier_fills(values: np.ndarray, edge_values: np.ndarray) -> list[float]:
    """Return the untagged nodata values among (N, C) `values` and (M, C) `edge_values`.

    Such a value is a common fill value, is equal in all bands, occurs on the scene's edge, and lies
    outside the range of all other pixels.
    """
    values = values[np.isfinite(values).all(1)]
    levels, counts = _count_uniform_values(edge_values)
    is_common = np.isin(levels, _FILL_VALUES) | (levels <= -99) | (levels >= 1e9)
    fills = set(levels[is_common & (counts >= _MIN_EDGE_FRACTION * len(edge_values))].tolist())
    if values.size and values.min() <= -9999:  # This is nodata at any position.
        fills.add(values.min().item())
    if not fills or find_8_bit_step(values):
        return []
    remaining = values[compute_data_mask(values, list(fills))]
    is_constant = not remaining.size or remaining.min() == remaining.max()
    if is_constant or len(remaining) < _MIN_VALID_FRACTION * len(values):
        fills.discard(0)
    low, high = compute_percentile_range(remaining)
    gap = _MIN_GAP * (high - low)
    return [fill for fill in sorted(fills) if not low - gap <= fill <= high + gap]


def _find_border_fills(values: np.ndarray, edge_values: np.ndarray) -> list[Fill]:
    """Return the values that could fill a border: zero, and the extremes of the value range."""
    finite = values[np.isfinite(values)]
    if unit := find_8_bit_step(finite):
        return [Fill(0, unit), Fill(255 * unit, unit)]
    levels, counts = _count_uniform_values(edge_values)
    low, high = compute_percentile_range(finite)
    is_fill = ((levels <= low) | (levels >= high) | (levels == 0)) & (counts >= _MIN_BORDER_PIXELS)
    order = np.argsort(-counts[is_fill], kind="stable")[:_MAX_BORDER_FILLS]
    fills = [Fill(level) for level in levels[is_fill][order].tolist()]
    if values.dtype.kind == "f":  # Water in radar backscatter is within noise of zero.
        return fills
    noisy_zero = Fill(0, min((high - low) / _LEVELS_IN_RANGE, _MAX_LEVEL_SIZE))
    return [noisy_zero, *(fill for fill in fills if fill.value)]


def sample_values(
    windows: Sequence[Window], read_pixels: Callable[[Window], Pixels], size: tuple[int, int]
) -> ValueSample:
    """Find fill values in `windows` of a scene whose width and height are `size`."""
    step = math.ceil(math.sqrt(sum(math.prod(w.size) for w in windows) / _SAMPLE_SIZE))
    sides: tuple[Any, ...] = np.s_[:, 0], np.s_[0], np.s_[:, -1], np.s_[-1]  # as in `Window`
    edges, subsamples = [], []
    for window in windows:
        values, valid = read_pixels(window).expand_mask()
        valid = valid & compute_data_mask(values, [])
        if not valid.all():  # A border may lie inside tagged nodata.
            edges.append(values[valid & dilate_mask(~valid)])
        for side, position, scene_edge in zip(sides, window, (0, 0, *size), strict=True):
            if position == scene_edge:
                edges.append(values[side][valid[side]])
        subsamples.append(values[::step, ::step][valid[::step, ::step]])
    values = np.concatenate(subsamples)
    edge_values = np.concatenate(edges or [values[:0]])
    outliers = _find_outlier_fills(values, edge_values)
    values = values[compute_data_mask(values, outliers)]
    # A sensor saturates at these values too, so they are nodata only in a border.
    saturated = [value for value in outliers if value in _FILL_VALUES and value > 0]
    fills = [Fill(value, is_outlier=True) for value in saturated]
    fills += _find_border_fills(values, edge_values[compute_data_mask(edge_values, outliers)])
    return ValueSample([value for value in outliers if value not in saturated], fills, values)
