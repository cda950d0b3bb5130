"""An image of any size and type, read window by window as a model's input."""

import functools
import hashlib
import logging
import math
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self

import numpy as np
import shapely

from fred.structures.georeference import CameraGeoreference, Georeference
from fred.structures.pixel_scaling import PixelScaling, get_fill_color
from fred.utils.errors import InputError

from .border import CERTAIN, MAX_GRID_CELLS, POSSIBLE, Border, Fill, may_contain_border
from .coverage import plan_blocks, vectorize_mask
from .nodata import ValueSample, compute_data_mask, sample_values
from .normalization import compute_stretch_ranges, describe_range, has_unit_mismatch, to_rgb
from .outliers import get_valid_values, select_inliers
from .resampling import compute_source_window, resize_box
from .windows import Pixels, Window, plan_patch_windows, scale_size

logger = logging.getLogger(__name__)

_PATCH_SIZE, _PATCHES_PER_SIDE = 128, 16  # the grid from which values are sampled
_STRIP_PIXELS = 2_000_000  # About this many stored pixels are in memory at once.
_MAX_ROW_BYTES = 256 << 20  # A row of windows with more bytes goes to a temporary file.
# Increment this when the same file reads as different pixels, to invalidate caches and results.
READER_VERSION = 2
CAMERA_METADATA = "the camera's metadata"  # a value of `Scene.gsd_source`


class Scene(ABC):
    """One image, opened for reading its pixels. Use `fred.imagery.images.open_scene` to get one.

    Reading has the same steps for every format: the selected bands are read as stored, nodata is
    masked, values are scaled to 0-255, and the result is resampled.
    """

    def __init__(
        self, name: str, size: tuple[int, int], is_8_bit: bool, scaling: PixelScaling
    ) -> None:
        self.name, self.size, self.is_8_bit, self.scaling = name, size, is_8_bit, scaling
        self.georeference: Georeference | None = None
        self.gsd: float | None = None  # a pixel's shorter side on the ground, in meters
        self.gsd_source = "the georeference"  # for messages
        self.aspect = 1.0  # a pixel's width on the ground, divided by its height
        self.footprint: shapely.Geometry | None = None  # the extent of the sources of a mosaic
        self.warnings: list[str] = []  # not yet shown to the user
        self.logged_warnings: set[str] = set()  # The frames of a video share one set.
        # The last full-width row that was read, keyed by its window and the resampled size.
        self._row_cache: tuple[tuple[Window, tuple[int, int]], Pixels] | None = None

    @property
    @abstractmethod
    def bands(self) -> list[int]:
        """The 1-based indices of the bands that are read."""

    @abstractmethod
    def _read_stored(self, window: Window, level: int) -> Pixels:
        """Read the stored values of the selected bands, at an index of `_levels`."""

    @property
    def _levels(self) -> list[tuple[int, int]]:
        """The size of the scene, then those of its overviews."""
        return [self.size]

    def _needs_full_rows(self, row_count: float) -> bool:
        """Return whether to crop windows of `row_count` stored rows from one full-width read.

        This holds for wide files that are stored in strips, where each window would otherwise
        decode the full width again.
        """
        return False

    @property
    def files(self) -> list[Path]:
        """The local files that the pixels and the georeference depend on."""
        return []

    def compute_cache_key(self) -> str:
        """Return a hash that changes whenever the pixels or the georeference may have changed.

        It excludes paths, so that files can be moved. Two different files may have the same key.
        """
        state = READER_VERSION, self._describe_sources()
        if self.gsd_source == CAMERA_METADATA:
            state[1].append(self.gsd)
        return hashlib.sha256(repr(state).encode()).hexdigest()[:24]

    def _describe_sources(self) -> list[object]:
        """Return the state of each file that the scene depends on."""
        stats = (path.stat() for path in self.files if path.exists())
        return [(stat.st_size, stat.st_mtime_ns) for stat in stats]

    def check_default_bands(self) -> None:
        """Raise `InputError` if the names of the default RGB bands identify other colors."""
        return

    def correct_altitude(self, gsd: float | None) -> None:
        """Rescale a camera georeference to `gsd`, for ground that is not at takeoff height."""
        if gsd and self.gsd and isinstance(self.georeference, CameraGeoreference):
            self.georeference, self.gsd = self.georeference.rescale(gsd / self.gsd), gsd

    def log_warnings(self) -> None:
        """Log and clear `warnings`, without repeating any of `logged_warnings`."""
        while self.warnings:
            if (warning := self.warnings.pop(0)) not in self.logged_warnings:
                self.logged_warnings.add(warning)
                logger.warning(f"{self.name}: {warning}")

    def verify(self) -> None:
        """Read the last pixel, which a truncated file lacks."""
        self._read_stored(Window(self.size[0] - 1, self.size[1] - 1, *self.size), 0)

    def close(self) -> None:
        """Release the file and any cached pixels."""
        self._row_cache = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _set_georeference(self, georeference: Georeference) -> None:
        self.gsd, self.aspect = georeference.compute_pixel_shape(self.size[0] / 2, self.size[1] / 2)
        self.georeference = georeference

    @property
    def channels(self) -> int:
        """The number of channels that `read` returns."""
        scaling = self.scaling
        return (replace(scaling, bands=self.bands) if scaling.bands == "all" else scaling).channels

    def _plan_patches(self) -> list[Window]:
        windows = plan_patch_windows(self.size, _PATCH_SIZE, _PATCHES_PER_SIDE)
        if not self._needs_full_rows(height := windows[0].size[1]) or height <= _PATCH_SIZE:
            return windows
        # The patches are as high as the scene. Reading them in rows decodes each strip only once.
        tops = range(0, height, _PATCH_SIZE)
        return [
            w._replace(top=y, bottom=min(y + _PATCH_SIZE, height)) for y in tops for w in windows
        ]

    @functools.cached_property
    def _value_sample(self) -> ValueSample:
        read_pixels = functools.partial(self._read_stored, level=0)
        return sample_values(self._plan_patches(), read_pixels, self.size)

    def _read_tagged(self, window: Window, level: int) -> Pixels:
        """Read stored values, masking the nodata that is known without regard to position."""
        pixels = self._read_stored(window, level)
        if not self.is_8_bit:
            has_data = compute_data_mask(pixels.values, self._value_sample.nodata_values)
            pixels = pixels.apply_mask(has_data)
        return pixels.compact_mask()

    @property
    def _has_tagged_nodata(self) -> bool:
        """Whether `_read_tagged` may mask any pixel."""
        return True

    @functools.cached_property
    def _border_fills(self) -> Sequence[Fill]:
        return (Fill(0, 1), Fill(255, 1)) if self.is_8_bit else self._value_sample.border_fills

    def _plan_blocks(self, level: int) -> list[Window]:
        return plan_blocks(self._levels[level], self._needs_full_rows(self.size[1]))

    def _select_analysis_level(self) -> int:
        """Return the overview on which the full extent is searched for nodata."""
        scale = math.sqrt(MAX_GRID_CELLS / math.prod(self.size))
        return self._select_level(scale_size(self.size, scale))

    @functools.cached_property
    def _border(self) -> Border | None:
        """The untagged border. The full extent is read only if the edges suggest that it exists."""
        fills, extent = self._border_fills, (0, 0, *self.size)
        windows = (w for w in self._plan_patches() if np.equal(w, extent).any())
        patches = (self._read_tagged(window, 0) for window in windows)
        if not fills or not any(
            patch.valid is not None or may_contain_border(patch, fills, POSSIBLE)
            for patch in patches
        ):
            return None
        level = self._select_analysis_level()
        border = Border(
            fills,
            self._levels[level],
            self._plan_blocks(level),
            lambda window: self._read_tagged(window, level),
            is_overview=level > 0,
            is_blank_nodata=self.georeference is not None,
        )
        return None if border.is_empty else border

    def read_unscaled(
        self, window: Window, level: int = 0, min_confidence: int = CERTAIN
    ) -> Pixels:
        """Read the selected bands as they are stored, with the valid-pixel mask.

        This is the only source of that mask: merging, scaling, tile skipping and coverage use it.

        Args:
            min_confidence: `POSSIBLE` also masks regions that could be either border or content.
        """
        pixels = self._read_tagged(window, level)
        if may_contain_border(pixels, self._border_fills, min_confidence):
            return self._mask_border(pixels, window, level, min_confidence)
        return pixels

    def _mask_border(
        self, pixels: Pixels, window: Window, level: int, min_confidence: int = CERTAIN
    ) -> Pixels:
        if self._border is None:
            return pixels
        mask = self._border.compute_mask(pixels.values, window, self._levels[level], min_confidence)
        return pixels.apply_mask(~mask) if mask.any() else pixels

    def compute_coverage(self, region: shapely.Geometry | None = None) -> shapely.Geometry:
        """Return the valid pixels as a possibly empty (multi)polygon in pixel coordinates.

        Args:
            region: a geometry in pixel coordinates. Only the blocks that intersect it are read,
                so the result is complete only inside it.
        """
        blocks = self._plan_blocks(0)
        if region is not None:
            index = shapely.STRtree(shapely.box(*np.transpose(blocks)))
            blocks = [blocks[n] for n in np.sort(index.query(region, "intersects"))]
        elif not self._has_tagged_nodata and self._border is None:
            return shapely.box(0, 0, *self.size)
        return vectorize_mask(blocks, self._read_block_mask)

    def _read_block_mask(self, block: Window) -> np.ndarray | None:
        """Return a block's (H, W) mask. One that is uniform in an overview is not read in full."""
        if level := self._select_analysis_level():
            window = compute_source_window(block, self.size, self._levels[level])[0]
            valid = self._mask_border(self._read_tagged(window, level), window, level).valid
            if valid is None:
                return None
            if not valid.any():
                return np.zeros(block.size[::-1], bool)
        return self.read_unscaled(block).valid

    def _read_for_scaling(self, window: Window, level: int = 0) -> Pixels:
        """Read like `read_unscaled`, and also mask fill values far outside the value range."""
        pixels = self.read_unscaled(window, level)
        outliers = [fill.value for fill in self._value_sample.border_fills if fill.is_outlier]
        return pixels.apply_mask(compute_data_mask(pixels.values, outliers)) if outliers else pixels

    def sample_inliers(self) -> np.ndarray:
        """Return (N, C) stored values without nodata and outliers, sampled across the scene."""
        windows = self._plan_patches()
        values = select_inliers([self._read_for_scaling(window) for window in windows])
        if len(values) or len(windows) == 1:
            return values
        # Every patch was nodata, so full-width rows are read to find the data between them.
        level = self._select_level(scale_size(self.size, 2048 / max(self.size)))
        width, height = self._levels[level]
        rows = (Window(0, y, width, y + 1) for y in range(0, height, math.ceil(height / 2048)))
        return np.concatenate([get_valid_values([self._read_for_scaling(r, level)]) for r in rows])

    @functools.cached_property
    def value_ranges(self) -> np.ndarray:
        """The (C, 2) stored values that map to 0 and 255 in each band. 8-bit scenes ignore it."""
        count, model_ranges = len(self.bands), self.scaling.value_range
        if model_ranges is not None:
            ranges = np.reshape(model_ranges, (-1, 2))
            if len(ranges) not in (1, count) and self.channels != 3:
                raise InputError(f"{self.name}: has {count} bands for {len(ranges)} value ranges")
            ranges = np.resize(ranges, (count, 2))
            if not has_unit_mismatch(self._value_sample.values, ranges):
                return ranges
        share_range = self.channels == 3 and not self.scaling.is_per_band
        ranges = compute_stretch_ranges(self.sample_inliers(), share_range)
        if model_ranges is not None:
            self.warnings.append(
                f"its values ({describe_range(ranges)}) are in other units than the model's "
                f"({describe_range(model_ranges)}), so it is scaled by its percentile range"
            )
        return ranges

    def read(self, window: Window | None = None, size: tuple[int, int] | None = None) -> Pixels:
        """Read (H, W, channels) values from 0 to 255, with the fill color as nodata and padding.

        They are float32 if the scene is not 8-bit and the scaling has a range for each band, and
        uint8 otherwise.

        Args:
            window: by default, the full scene.
            size: resample the scene to this width and height first. The window refers to it.
        """
        size = size or self.size
        window = window or Window(0, 0, *size)
        clipped = window.clip_to_size(size)
        stored_rows = clipped.size[1] * self._levels[self._select_level(size)][1] / size[1]
        if clipped.size[0] < size[0] and self._needs_full_rows(stored_rows):
            key = Window(0, clipped.top, size[0], clipped.bottom), size
            if self._row_cache is None or self._row_cache[0] != key:
                self._row_cache = None  # Free the last row before reading the next.
                self._row_cache = key, self._read_strips(*key, spill=True)
            values, valid = self._row_cache[1].expand_mask()
            columns = np.s_[:, clipped.left : clipped.right]
            pixels = Pixels(np.array(values[columns]), np.array(valid[columns]))
        else:
            pixels = self._read_strips(clipped, size)
        if clipped == window:
            return pixels.compact_mask()

        slices = clipped.translate(-window.left, -window.top).slices
        fill = np.array(get_fill_color(pixels.values.shape[2]), pixels.values.dtype)
        padded = np.tile(fill, (1, window.size[0], 1)).repeat(window.size[1], 0)
        mask = np.zeros(window.size[::-1], bool)
        padded[slices], mask[slices] = pixels.expand_mask()
        return Pixels(padded, mask)

    def read_rgb(
        self, window: Window | None = None, size: tuple[int, int] | None = None
    ) -> np.ndarray:
        """Return the values of `read` as (H, W, 3) 8-bit RGB."""
        return to_rgb(self.read(window, size).values)

    def _select_level(self, size: tuple[int, int]) -> int:
        """Return the index in `_levels` of the smallest overview that is at least `size`."""
        if size[0] >= self.size[0] or size[1] >= self.size[1]:
            return 0
        return max(n for n, (w, h) in enumerate(self._levels) if w >= size[0] and h >= size[1])

    def _read_strips(self, window: Window, size: tuple[int, int], spill: bool = False) -> Pixels:
        """Read a window in strips, so that downsampling a large source takes little memory.

        Args:
            spill: keep a very large result in a temporary file.
        """
        level = self._select_level(size)
        width, height = window.size
        reduction = max(math.prod(self._levels[level]) / math.prod(size), 1)
        strip_height = math.ceil(_STRIP_PIXELS / (width * reduction))
        if strip_height >= height:
            return self._read_strip(window, size, level)
        shape, dtype = (height, width, self.channels), np.dtype(self._dtype)
        if spill and math.prod(shape) * dtype.itemsize > _MAX_ROW_BYTES:
            with tempfile.TemporaryFile() as file:
                values: np.ndarray = np.memmap(file, dtype, "w+", shape=shape)
        else:
            values = np.empty(shape, dtype)
        valid = np.ones((height, width), bool)
        for y in range(0, height, strip_height):
            strip = window._replace(
                top=window.top + y, bottom=window.top + min(y + strip_height, height)
            )
            values[y : y + strip_height], mask = self._read_strip(strip, size, level)
            if mask is not None:
                valid[y : y + strip_height] = mask
        return Pixels(values, valid)

    @property
    def _dtype(self) -> type[np.generic]:
        return np.float32 if self.scaling.is_per_band and not self.is_8_bit else np.uint8

    def _read_strip(self, window: Window, size: tuple[int, int], level: int) -> Pixels:
        source_size = self._levels[level]
        source_window, box = window, None
        if source_size != size:
            source_window, box = compute_source_window(window, size, source_size)
        values, valid = self.read_unscaled(source_window, level)
        if not self.is_8_bit:
            low, high = self.value_ranges.T
            # Unlike `clip`, `fmax` also maps NaN to `low`.
            values = np.fmin(np.fmax(values, low), high).astype(np.float32)
            values = (values - low.astype(np.float32)) * (255 / (high - low)).astype(np.float32)
        if valid is not None:
            fill = np.array(get_fill_color(self.channels), values.dtype)
            values = np.where(valid[..., None], values, fill)
        if box is not None:
            values, valid = resize_box(Pixels(values, valid), box, window.size)
        if values.dtype != self._dtype:
            values = values.round().clip(0, 255).astype(self._dtype)
        return Pixels(values.repeat(3, 2) if values.shape[2] == 1 else values, valid)
