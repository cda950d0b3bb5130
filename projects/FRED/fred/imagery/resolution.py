"""The working size of a scene: the size to which it is resampled for a model."""

import math

from .windows import scale_size

_GSD_TOLERANCE = 1.5  # Scale augmentation in training covers this factor.
# Few training images are as fine as the finest, so downsampling aims this far inside the range.
_FINE_END_MARGIN = 1.3
_ASPECT_TOLERANCE = 1.02
_MAX_UPSAMPLING = 4.0  # A larger factor costs time and does not improve recall.
_MAX_GSD_RATIO = 12.0  # A scene this much coarser than the training data is not upsampled.


def is_too_coarse(gsd: float, gsd_range: tuple[float, float]) -> bool:
    """Return whether a model's objects are too small to detect at `gsd`, even if upsampled."""
    return gsd > _MAX_GSD_RATIO * gsd_range[1]


def compute_resampling_factor(gsd: float | None, gsd_range: tuple[float, float] | None) -> float:
    """Return the factor that brings `gsd` into `gsd_range`, or 1 if it is within tolerance."""
    if gsd is None or gsd_range is None or is_too_coarse(gsd, gsd_range):
        return 1.0
    low, high = gsd_range
    low = min(_FINE_END_MARGIN * low, math.sqrt(low * high))
    factor = gsd / min(max(gsd, low), high)
    return 1.0 if 1 / _GSD_TOLERANCE <= factor <= _GSD_TOLERANCE else min(factor, _MAX_UPSAMPLING)


def snap_aspect(aspect: float) -> float:
    """Return `aspect`, a pixel's width over its height, or 1 if the pixel is nearly square."""
    return 1.0 if 1 / _ASPECT_TOLERANCE <= aspect <= _ASPECT_TOLERANCE else aspect


def compute_working_size(
    size: tuple[int, int],
    gsd: float | None = None,
    aspect: float = 1.0,
    gsd_range: tuple[float, float] | None = None,
    scale: float = 1.0,
) -> tuple[int, int]:
    """Return the width and height to resample a scene of `size` to, in training and detection.

    Non-square pixels are made square by upsampling one axis, which loses no detail. The scene is
    then brought into the model's range of resolutions, and multiplied by `scale`.

    Args:
        gsd: the ground sample distance along a pixel's shorter side, in meters.
        aspect: a pixel's width on the ground, divided by its height.
        gsd_range, scale: `ModelInfo.gsd` and `ModelInfo.scale`.
    """
    factor = compute_resampling_factor(gsd, gsd_range) * scale
    aspect = snap_aspect(aspect)
    return scale_size((size[0] * max(aspect, 1), size[1] / min(aspect, 1)), factor)
