"""Exclusion of clouds, glints and defective pixels from the sample that sets a value range."""

from collections.abc import Sequence

import cv2
import numpy as np

from .border import dilate_mask, label_components
from .normalization import compute_percentile_range
from .windows import Pixels

_CLEAR_PERCENTILE = 90  # A small cloud leaves at least this percentage of the scene clear.
_CLOUD_WIDTH, _CLOUD_MARGIN = 15, 8  # pixels
_CLOUD_TEXTURE = 0.025  # A cloud's fine detail is at most this fraction of its brightness.
_MIN_RANGE_RATIO = 2  # A cloud is excluded only if it widens the value range by this factor.
_MIN_STRUCTURE = 15  # the clear pixels' range over their fine detail; about 8 for pure noise

_GLINT_MARGIN, _MIN_OBJECT_AREA = 4, 25  # pixels
# Outliers lie beyond a fence, which is this many times as far as the range of the bulk of pixels.
_FENCE_FACTORS = (2, 4, 8, 16, 32, 64, 128, 256, 512)
_MAX_GAP_FRACTION = 0.1  # pixels between the bulk and a fence, relative to those beyond it
# Minimums for content that is more than water: its range and its strongest edges, both divided by
# its median detail. Gaussian noise gives 10 and 4.2, and radar clutter up to 60 and 8.
_LOW_CONTRAST, _HIGH_CONTRAST = (_MIN_STRUCTURE, 5.5), (60, 8)
_MAX_SKEW = 8  # In a histogram of water and ships, the median lies much nearer to the low end.


def get_valid_values(patches: Sequence[Pixels]) -> np.ndarray:
    """Return the (N, C) valid pixels of `patches`."""
    return np.concatenate(
        [v.reshape(-1, v.shape[2]) if valid is None else v[valid] for v, valid in patches]
    )


def _compute_percentiles(patches: Sequence[Pixels], percentiles: Sequence[float]) -> np.ndarray:
    """Return `percentiles` of the valid, finite values, or zeros if there are none."""
    values = get_valid_values(patches)
    finite = values[np.isfinite(values)]
    return np.percentile(finite if finite.size else 0, percentiles).astype(float)


def _compute_texture(patch: Pixels, offset: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the (H, W) band mean minus `offset`, with 0 at nodata, and its (H, W) fine detail."""
    gray = np.nan_to_num(patch.values.mean(-1, np.float32) - np.float32(offset), posinf=0, neginf=0)
    gray = gray if patch.valid is None else np.where(patch.valid, gray, np.float32(0))
    return gray, np.abs(gray - cv2.blur(gray, (3, 3)))


def _mask_clouds(patches: Sequence[Pixels]) -> Sequence[Pixels]:
    """Return the patches with any small, bright cloud masked.

    A cloud is far brighter than the terrain, and smooth. Ships or a harbor on dark water are bright
    too, but they have texture, and the water without them is little more than noise.
    """
    low, clear_max, high = _compute_percentiles(patches, (0.1, _CLEAR_PERCENTILE, 99.9))
    if high - low <= _MIN_RANGE_RATIO * (clear_max - low):
        return patches

    kernel = np.ones((_CLOUD_WIDTH,) * 2, np.uint8)
    clear, details = [], []
    for patch in patches:
        gray, detail = _compute_texture(patch, low)
        local_min = cv2.erode(gray, kernel)
        is_smooth = cv2.blur(detail, kernel.shape) < _CLOUD_TEXTURE * local_min
        is_bright = is_smooth & (local_min > _MIN_RANGE_RATIO * (clear_max - low))
        # Only the brightest of such regions are clouds. The others are roofs or sand.
        regions = label_components(is_bright, connectivity=8)
        cloud = np.isin(regions, regions[is_bright & (local_min > (high - low) / _MIN_RANGE_RATIO)])
        clear.append(patch.apply_mask(~dilate_mask(cloud, _CLOUD_WIDTH // 2 + _CLOUD_MARGIN)))
        details.append(detail[clear[-1].valid])
    values = get_valid_values(clear)
    if not len(values):
        return patches
    span = np.ptp(compute_percentile_range(values))
    noise = np.median(np.concatenate(details))
    has_structure = np.ptp(compute_percentile_range(values.mean(1))) > _MIN_STRUCTURE * noise
    return clear if has_structure and high - low > _MIN_RANGE_RATIO * span else patches


def _has_content(brightness: np.ndarray, detail: np.ndarray, minimums: tuple[float, float]) -> bool:
    """Test whether (N,) pixels show contrast and edges, unlike open water."""
    if not len(brightness):
        return False
    noise, edges = np.percentile(detail, [50, 99.5])
    span = np.ptp(compute_percentile_range(brightness))
    return bool(span > minimums[0] * noise and edges > minimums[1] * noise)


def _mask_extremes(patches: Sequence[Pixels], tail_percent: float) -> Sequence[Pixels]:
    """Return the patches with pixels masked that are far brighter or darker than the bulk.

    Ships on open water are such pixels too, so they are masked only if content remains.

    Args:
        tail_percent: the percentage of values on either side that is not part of the bulk.
    """
    percentiles = 0.1, tail_percent, 50, 100 - tail_percent, 99.9
    lowest, low, median, high, highest = _compute_percentiles(patches, percentiles)
    if low == high or max(highest - low, high - lowest) <= _FENCE_FACTORS[0] * (high - low):
        return patches

    kernel = np.ones((2 * _GLINT_MARGIN + 1,) * 2, np.uint8)
    distances, samples = [], []
    for patch in patches:
        values, valid = patch.expand_mask()
        band_distances = np.fmax(values - low, high - values) / (high - low)
        distance = np.where(valid, np.fmax.reduce(band_distances, -1, initial=0), 0).astype(
            np.float32
        )
        distances.append(np.where(valid, cv2.dilate(distance, kernel), np.inf))
        gray, detail = _compute_texture(patch, low)
        detail *= ~dilate_mask(~valid)  # The edge of nodata is no evidence of content.
        samples.append(np.stack([distance, distances[-1], gray, detail])[:, valid])
    pixel_distance, local_distance, brightness, detail = np.concatenate(samples, 1)

    is_skewed = high - median > _MAX_SKEW * (median - low)
    is_ships_on_water = is_skewed and highest - low < _FENCE_FACTORS[1] * (high - low)

    def is_fence(factor: int) -> bool:
        is_inlier = local_distance <= factor
        outlier_count = np.count_nonzero(pixel_distance > factor)
        gap_count = np.count_nonzero(pixel_distance > factor / 2 + 0.5) - outlier_count
        if gap_count < _MAX_GAP_FRACTION * outlier_count:  # The outliers form a separate mode.
            object_area = np.count_nonzero(pixel_distance[is_inlier] > _FENCE_FACTORS[0])
            if tail_percent <= 1 and object_area >= _MIN_OBJECT_AREA:
                return True
            if np.count_nonzero(~is_inlier) > outlier_count * kernel.size / 2:
                return True  # Single pixels are defects, not ships.
            return _has_content(brightness[is_inlier], detail[is_inlier], _LOW_CONTRAST)
        # A glint may fade into the bulk, but so do ships, and a coast that fills a wide tail.
        return (
            factor == _FENCE_FACTORS[0]
            and tail_percent <= 1
            and not is_ships_on_water
            and _has_content(brightness[is_inlier], detail[is_inlier], _HIGH_CONTRAST)
        )

    fence = next(filter(is_fence, _FENCE_FACTORS), None)
    if fence is None:
        return patches
    return [Pixels(p.values, d <= fence) for p, d in zip(patches, distances, strict=True)]


def select_inliers(patches: Sequence[Pixels]) -> np.ndarray:
    """Return the (N, C) valid pixels of `patches`, without those that would distort the range."""
    patches = _mask_clouds(patches)
    for tail_percent in (100 - _CLEAR_PERCENTILE, 1):
        patches = _mask_extremes(patches, tail_percent)
    return get_valid_values(patches)
