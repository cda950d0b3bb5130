"""The value ranges that map a high-bit-depth image to 0-255, and conversion to 8-bit RGB."""

import numpy as np

from fred.structures.pixel_scaling import ValueRange

_STRETCH_PERCENTILES = (0.1, 99.9)
_MAX_SHARED_RANGE_RATIO = 3  # the range shared by red, green and blue, over the narrowest band's


def find_8_bit_step(values: np.ndarray) -> float | None:
    """Return the quantization step if `values` are 8-bit levels in a wider dtype, else None."""
    if values.size and values.min() >= 0:
        for unit in (1, 1 / 255, 257):
            if 32 < values.max() / unit < 255.01:
                levels = values / unit
                if np.abs(levels - levels.round()).max() < 1e-3:
                    return unit
    return None


def compute_percentile_range(values: np.ndarray) -> ValueRange:
    """Return the 0.1 and 99.9 percentiles of the finite `values`, as a non-empty range."""
    values = values[np.isfinite(values)]
    low, high = np.percentile(values, _STRETCH_PERCENTILES) if values.size else (0, 0)
    if low == high and values.size:  # The image is nearly flat, so its outliers are its content.
        low, high = values.min(), values.max()
    return float(low), float(high if high > low else low + max(abs(low) * 1e-3, 1))


def compute_stretch_ranges(values: np.ndarray, share_range: bool = False) -> np.ndarray:
    """Return the (C, 2) ranges of a contrast stretch of (N, C) `values`.

    With `share_range`, all bands get one range. Otherwise the first three do, which preserves hue,
    unless one would lose too much contrast. 8-bit levels in a wider dtype are restored exactly.
    """
    band_count = values.shape[1]
    if unit := find_8_bit_step(values[np.isfinite(values)]):
        return np.tile([0.0, 255 * unit], (band_count, 1))
    if share_range:
        return np.tile(compute_percentile_range(values), (band_count, 1))
    ranges = np.array([compute_percentile_range(band) for band in values.T])
    low, high = compute_percentile_range(values[:, :3])
    if band_count >= 3 and high - low < _MAX_SHARED_RANGE_RATIO * np.diff(ranges[:3]).min():
        ranges[:3] = low, high
    return ranges


def has_unit_mismatch(values: np.ndarray, ranges: np.ndarray) -> bool:
    """Return whether (N, C) `values` differ from (C, 2) `ranges` by more than exposure explains."""
    if not values.size or not np.nanmax(values) > np.nanmin(values):
        return False
    ratio = np.abs(compute_percentile_range(values)).max() / np.abs(ranges).max()
    outside_fraction = ((values < ranges[:, 0]) | (values > ranges[:, 1])).mean()
    return bool(ratio < 1 / 200 or (outside_fraction > 0.75 and not 1 / 5 < ratio < 5))


def to_rgb(values: np.ndarray) -> np.ndarray:
    """Convert (H, W, C) scaled values to 8-bit RGB: the first 3 channels, or the first as gray."""
    values = values[..., :3] if values.shape[2] >= 3 else values[..., :1].repeat(3, 2)
    return values if values.dtype == np.uint8 else values.round().clip(0, 255).astype(np.uint8)


def describe_range(ranges: np.ndarray | ValueRange | tuple[ValueRange, ...]) -> str:
    """Format `ranges` as "208 to 2200", or as one such text per band if they differ."""
    texts = [f"{low:g} to {high:g}" for low, high in np.reshape(ranges, (-1, 2))]
    return texts[0] if len(set(texts)) == 1 else ", ".join(texts)
