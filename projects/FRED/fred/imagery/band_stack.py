"""Rasters that each hold some bands of one image, read as one scene."""

import functools
from pathlib import Path

import numpy as np

from fred.structures.pixel_scaling import PixelScaling
from fred.utils.errors import InputError

from .bands import select_bands
from .raster import RasterScene
from .scene import Scene
from .sources import BandFiles
from .windows import Pixels, Window

_EXTENT_TOLERANCE = 0.5  # pixels of the coarser raster


def _has_same_extent(part: Scene, finest: Scene) -> bool:
    if part.georeference is None or finest.georeference is None:
        return part.georeference is finest.georeference and part.size == finest.size
    corners = np.array([(0, 0), (1, 0), (1, 1)])
    points = finest.georeference.to_map(corners * finest.size)
    pixels = part.georeference.to_pixels(points, finest.georeference.crs)
    return bool(np.abs(pixels - corners * part.size).max() < _EXTENT_TOLERANCE)


class BandStackScene(Scene):
    """The bands of rasters with one extent, in order, on the pixel grid of the finest raster.

    Coarser rasters are resampled with nearest-neighbor sampling.
    """

    def __init__(self, source: BandFiles, scaling: PixelScaling) -> None:
        self._parts = [RasterScene(file, PixelScaling("all")) for file in source.files]
        self._finest = finest = max(self._parts, key=lambda part: part.size)
        super().__init__(str(source), finest.size, finest.is_8_bit, scaling)
        self.warnings += finest.warnings
        if finest.georeference is not None:
            self._set_georeference(finest.georeference)
        for part in self._parts:
            if part.is_8_bit != finest.is_8_bit or not _has_same_extent(part, finest):
                self.close()
                raise InputError(f"{part.name}: differs from {finest.name} in extent or bit depth")

    @functools.cached_property
    def bands(self) -> list[int]:
        band_count = sum(len(part.bands) for part in self._parts)
        if self.scaling.bands is None and band_count not in (1, 3):
            raise InputError(
                f"{self.name}: the assets have {band_count} bands, but the model takes 1 or 3; "
                "change --asset, or use --bands"
            )
        return select_bands(self.name, self.scaling.bands, band_count, [], None)

    @property
    def files(self) -> list[Path]:
        return [path for part in self._parts for path in part.files]

    def _describe_sources(self) -> list[object]:
        return [part.compute_cache_key() for part in self._parts]

    @property
    def _levels(self) -> list[tuple[int, int]]:
        return self._finest._levels

    def _needs_full_rows(self, row_count: float) -> bool:
        return self._finest._needs_full_rows(row_count * len(self._parts))

    def _read_stored(self, window: Window, level: int) -> Pixels:
        parts = [_read_part(part, window, self._levels[level]) for part in self._parts]
        values = np.dstack([part.values for part in parts])[..., np.subtract(self.bands, 1)]
        if any(part.valid is None for part in parts):  # A pixel is nodata only where every band is.
            return Pixels(values, None)
        return Pixels(values, np.dstack([part.expand_mask()[1] for part in parts]).any(2))

    def close(self) -> None:
        super().close()
        for part in self._parts:
            part.close()


def _read_part(part: Scene, window: Window, size: tuple[int, int]) -> Pixels:
    """Read the stored values of `part` in a `window` of a grid that has this `size`."""
    level = part._select_level(size)
    width, height = part._levels[level]
    if (width, height) == size:
        return part._read_stored(window, level)
    x = ((np.arange(window.left, window.right) + 0.5) * width / size[0]).astype(int)
    y = ((np.arange(window.top, window.bottom) + 0.5) * height / size[1]).astype(int)
    bounds = Window(int(x[0]), int(y[0]), int(x[-1]) + 1, int(y[-1]) + 1)
    values, valid = part._read_stored(bounds, level)
    indices = np.ix_(y - bounds.top, x - bounds.left)
    return Pixels(values[indices], None if valid is None else valid[indices])
