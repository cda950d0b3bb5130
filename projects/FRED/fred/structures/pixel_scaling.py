"""The mapping from stored pixel values to the network's input range of 0 to 255."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from fred.utils.errors import InputError

MAX_BANDS = 16
FILL_COLOR = (124, 116, 104)  # the models' mean color, for nodata and padding
_NON_RGB_FILL = 114

ValueRange = tuple[float, float]
Bands = Sequence[int] | Literal["all"] | None


@dataclass(frozen=True)
class PixelScaling:
    """The input bands of a model and the scaling of their values. It is stored in the model file.

    Args:
        bands: 1 to 16 1-based band indices, or "all" for every band except alpha. The default is
            the file's red, green and blue bands, or else its first three.
        value_range: the values that map to 0 and 255 in images that are not 8-bit. With one pair
            per band, scaled values are floats. With one pair for all bands, or with the default,
            which is each scene's percentile range, they are rounded to 8 bits.
    """

    bands: Bands = None
    value_range: ValueRange | tuple[ValueRange, ...] | None = None

    def __post_init__(self) -> None:
        if self.bands is not None and self.bands != "all":
            bands = tuple(self.bands)
            are_indices = all(isinstance(band, int | np.integer) and band > 0 for band in bands)
            if not are_indices or not 1 <= len(bands) <= MAX_BANDS:
                raise InputError(f"bands must be 'all' or 1 to {MAX_BANDS} numbers >= 1: {bands}")
            object.__setattr__(self, "bands", tuple(map(int, bands)))
        if self.value_range is not None:
            ranges = np.array(self.value_range, float)
            if ranges.shape[-1:] != (2,) or not (ranges[..., 0] < ranges[..., 1]).all():
                raise InputError(f"value_range {ranges.tolist()} must go from low to high")
            pairs = ranges.tolist() if ranges.ndim == 1 else map(tuple, ranges.tolist())
            object.__setattr__(self, "value_range", tuple(pairs))

    def selects_band(self, band: int) -> bool:
        """Return whether `bands` contains the index `band` explicitly."""
        return isinstance(self.bands, tuple) and band in self.bands

    @property
    def channels(self) -> int:
        """The network's input channel count. A single band is repeated three times."""
        assert self.bands != "all", "bands='all' must first be resolved for a scene"
        return 3 if self.bands is None or len(self.bands) == 1 else len(self.bands)

    @property
    def is_per_band(self) -> bool:
        """Whether `value_range` has one pair for each band."""
        return self.value_range is not None and isinstance(self.value_range[0], tuple)


def get_fill_color(channels: int = 3) -> tuple[int, ...]:
    """Return the value of each channel for nodata and padding."""
    rgb = FILL_COLOR if channels >= 3 else ()
    return rgb + (_NON_RGB_FILL,) * (channels - len(rgb))
