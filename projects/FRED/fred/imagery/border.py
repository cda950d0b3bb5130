"""Detection of a nodata border that a raster does not tag: the fill around the imaged area.

A border is a connected region of one fill value that reaches the raster's edge. Dark water, shadows
and saturated roofs can have the same value, so regions are classified by their shape, on a grid of
bounded size. The grid selects where fill values are nodata; the mask itself has full resolution.
"""

import functools
import math
import zlib
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import cv2
import numpy as np

from .windows import Pixels, Window

MAX_GRID_CELLS = 4_000_000
POSSIBLE, CERTAIN = 1, 2  # the confidence that a cell belongs to the border; 0 is none

# Deviations from the fill value, in levels of `Fill.unit`.
_NOISE_TOLERANCE = 4  # lossy compression, away from the imaged area
_DARK_TOLERANCE = 10  # stronger noise, which dark water has too
_RINGING_TOLERANCE = 48  # lossy compression, within `_RINGING_RADIUS` of the imaged area
_MIN_CONTRAST = 12  # across 3 px; a shadow or glare fades into the fill value more gradually
# Lengths and areas, in pixels.
_RINGING_RADIUS = 16  # one JPEG block with chroma subsampling
_MIN_CONTACT_LENGTH = 24  # between a border and the raster's edge
_MAX_OBJECT_AREA, _MAX_EDGE_NOISE_AREA = 256 * 256, 256

_MAX_OBJECT_FRACTION = 0.1  # of the raster's area
_MIN_PERIMETER_FRACTION = 0.12
_MIN_FRACTION_OUTSIDE_HULL = 0.75
_MIN_NOISY_FRACTION = 0.3  # of the cells around a region, if compression has blurred its contour
_KERNEL = np.ones((3, 3), np.uint8)


class Fill(NamedTuple):
    """A value that a border may have in every band."""

    value: float
    unit: float | None = None  # the stored size of one level; with None, only `value` matches
    is_outlier: bool = False  # far outside the range of all other pixels


def _compute_deviation(values: np.ndarray, fill: Fill) -> np.ndarray:
    """Return the (...) uint8 largest difference between `fill` and a band of (..., C) values."""
    bands = np.moveaxis(values, -1, 0)
    if values.dtype == np.uint8:
        if fill.value == 0:
            return functools.reduce(np.maximum, bands)
        return 255 - functools.reduce(np.minimum, bands)
    if fill.unit is None:
        return functools.reduce(np.logical_or, bands != fill.value) * np.uint8(255)
    difference = functools.reduce(np.maximum, np.abs(bands - np.float64(fill.value)))
    return np.ceil(np.fmin(difference / fill.unit, 255) - 0.01).astype(np.uint8)


def dilate_mask(mask: np.ndarray, radius: int = 1) -> np.ndarray:
    """Dilate an (H, W) boolean mask with a square of side `2 * radius + 1`."""
    return cv2.dilate(mask.view(np.uint8), np.ones((2 * radius + 1,) * 2, np.uint8)).view(bool)


def label_components(mask: np.ndarray, connectivity: int = 4) -> np.ndarray:
    return cv2.connectedComponents(mask.view(np.uint8), connectivity=connectivity)[1]


def _get_perimeter(array: np.ndarray) -> np.ndarray:
    """Return the (2H + 2W, ...) outermost elements of an (H, W, ...) array, clockwise."""
    return np.concatenate([array[0], array[:, -1], array[-1, ::-1], array[::-1, 0]])


def may_contain_border(pixels: Pixels, fills: Sequence[Fill], min_confidence: int) -> bool:
    """Test whether a run of fill values lies on a window's perimeter or beside its nodata.

    A border is connected to the raster's edge, so it can enter a window only there. This cheap
    test avoids the analysis of the full extent for most scenes.
    """
    values, valid = pixels
    tolerance = _NOISE_TOLERANCE if min_confidence == CERTAIN else _DARK_TOLERANCE
    perimeter = _get_perimeter(values)
    length = min(_MIN_CONTACT_LENGTH, len(perimeter))
    adjacent_values = perimeter[:0] if valid is None else values[valid & dilate_mask(~valid)]
    for fill in fills:
        matches = _compute_deviation(perimeter, fill) <= tolerance
        if valid is not None:
            matches &= _get_perimeter(valid)
        sums = np.cumsum(np.tile(matches, 2))  # A run may pass through the first corner.
        if (sums[length:] - sums[:-length] == length).any():
            return True
        if np.count_nonzero(_compute_deviation(adjacent_values, fill) <= tolerance) >= length:
            return True
    return False


class _Grid:
    """Cells that partition a raster. The layout is invariant under 90-degree rotations."""

    def __init__(self, size: tuple[int, int]) -> None:
        self.size = size
        self.cell_size = math.ceil(math.sqrt(math.prod(size) / MAX_GRID_CELLS))
        self._starts = [self._partition_axis(length) for length in size]
        self.shape = len(self._starts[1]), len(self._starts[0])

    def _partition_axis(self, length: int) -> np.ndarray:
        # The outermost cells are 1 px wide, so that a border thinner than a cell is detected.
        half = np.append(0, np.arange(1, length // 2 + 1, self.cell_size))
        return np.unique(np.concatenate([half, length - half]))[:-1]

    def count_cells(self, length: int) -> int:
        """Convert a length in pixels to cells, rounding up."""
        return math.ceil(length / self.cell_size)

    def get_indices(self, window: Window, level_size: tuple[int, int]) -> list[np.ndarray]:
        """Return the (H,) rows and (W,) columns of the cells under a window of an overview."""
        indices = []
        for axis in (1, 0):
            centers = np.arange(window[axis], window[axis + 2]) + 0.5
            positions = centers * self.size[axis] / level_size[axis]
            indices.append(np.searchsorted(self._starts[axis], positions) - 1)
        return indices

    def accumulate_max(self, cells: np.ndarray, values: np.ndarray, window: Window) -> None:
        """Raise each of `cells` to the maximum of the (H, W) values of `window` inside it."""
        target = []
        for axis, indices in enumerate(self.get_indices(window, self.size)):
            starts = np.flatnonzero(np.diff(indices, prepend=-1))
            if len(starts) < len(indices):
                values = np.maximum.reduceat(values, starts, axis)
            target.append(slice(indices[0], indices[-1] + 1))
        np.maximum(cells[*target], values, out=cells[*target])


class _Regions:
    """The connected regions of cells that deviate from a fill value by at most `tolerance`.

    Args:
        deviation: (H, W) the largest deviation in each cell.
        exterior: (H, W) the cells already known to be nodata and connected to the raster's edge.
    """

    def __init__(
        self, grid: _Grid, deviation: np.ndarray, exterior: np.ndarray, tolerance: int
    ) -> None:
        self.grid, self.deviation, self.exterior = grid, deviation, exterior
        # Opening disconnects isolated pixels of the fill value in the imaged area.
        padded = np.pad((deviation <= tolerance) | exterior, 4, "edge")
        self.is_flat = np.ascontiguousarray(dilate_mask(~dilate_mask(~padded, 2), 2)[4:-4, 4:-4])
        self.labels = label_components(self.is_flat)
        self.label_count = int(self.labels.max()) + 1

        boundary = dilate_mask(exterior)
        boundary[[0, -1]] = boundary[:, [0, -1]] = True
        boundary &= ~exterior
        self.perimeter_length = np.count_nonzero(boundary)
        self.contact_lengths = self._count_by_label(boundary)
        if tolerance:  # Tagged nodata ends where the ringing begins, which is not flat.
            is_ringing = (
                boundary & ~self.is_flat & (deviation <= _MIN_CONTRAST) & dilate_mask(exterior)
            )
            neighbors = cv2.dilate(self.labels.astype(np.float32), _KERNEL)[is_ringing]
            self.contact_lengths += np.bincount(neighbors.astype(int), minlength=self.label_count)
        self.is_candidate = self.contact_lengths >= grid.count_cells(_MIN_CONTACT_LENGTH)
        self.is_candidate[0] = False
        self.contour = self.is_candidate[self.labels] & ~exterior & dilate_mask(~self.is_flat)

    def _count_by_label(self, mask: np.ndarray) -> np.ndarray:
        return np.bincount(self.labels[mask], minlength=self.label_count)

    def has_noisy_contour(self, has_noise: np.ndarray) -> bool:
        """Test whether small deviations, marked in the (H, W) mask, surround the candidates."""
        neighbors = has_noise[dilate_mask(self.contour) & ~self.is_flat]
        return np.count_nonzero(neighbors) > _MIN_NOISY_FRACTION * neighbors.size

    def _find_objects(self) -> np.ndarray:
        """Return the (H, W) cells of small, detached content, such as ships on black water."""
        labels = label_components(~self.is_flat)
        areas = np.bincount(labels.ravel()) * self.grid.cell_size**2
        is_large = areas >= min(_MAX_OBJECT_AREA, _MAX_OBJECT_FRACTION * math.prod(self.grid.size))
        edge_labels = _get_perimeter(labels)
        is_large[edge_labels] |= areas[edge_labels] >= _MAX_EDGE_NOISE_AREA
        is_large[0] = False
        radius = self.grid.count_cells(_RINGING_RADIUS)
        return ~self.is_flat & ~dilate_mask(is_large[labels], radius)

    def _find_convex_hull(self) -> np.ndarray:
        """Return the (H, W) cells inside the convex hull of everything that is not flat."""
        content = (~self.is_flat).view(np.uint8)
        contours = cv2.findContours(content, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
        hull = np.zeros_like(content)
        if contours:
            cv2.fillConvexPoly(hull, cv2.convexHull(np.concatenate(contours)), (1,))
        return hull.view(bool)

    def classify(self, fill: Fill, is_noisy: bool) -> np.ndarray:
        """Return the (H, W) confidence that each cell belongs to a border.

        A region is certain if it covers much of the perimeter or lies outside the convex hull of
        the content, holds no objects, and ends at a sharp edge.
        """
        outside_hull = self._count_by_label(~self.exterior & ~self._find_convex_hull())
        is_certain = (self.contact_lengths >= _MIN_PERIMETER_FRACTION * self.perimeter_length) | (
            outside_hull >= _MIN_FRACTION_OUTSIDE_HULL * self._count_by_label(~self.exterior)
        )
        if not fill.is_outlier:
            is_certain &= self._count_by_label(dilate_mask(self._find_objects())) == 0
        if is_noisy:
            radius = self.grid.count_cells(_RINGING_RADIUS)
            steps = cv2.morphologyEx(self.deviation, cv2.MORPH_GRADIENT, _KERNEL)
            sharp = self.contour & dilate_mask(steps > _MIN_CONTRAST, radius)
            is_certain &= 2 * self._count_by_label(sharp) >= self._count_by_label(self.contour)
        confidence = self.is_candidate * np.where(is_certain, CERTAIN, POSSIBLE)
        return confidence.astype(np.uint8)[self.labels]


class _Layer(NamedTuple):
    """The cells where pixels within `tolerance` of `fill` belong to the border."""

    fill: Fill
    tolerance: int
    confidence: bytes  # (H, W) uint8, compressed because a mosaic keeps one for each source raster


class Border:
    """The untagged nodata border of one raster.

    Args:
        size: the width and height of the raster, or of the overview that `read_pixels` reads.
        blocks: windows that partition `size`.
        read_pixels: returns a window's stored values with their tagged mask.
        is_overview: whether `read_pixels` gives resampled pixels, which blur the border's contour.
        is_blank_nodata: whether a raster that holds only a fill value is all border.
    """

    def __init__(
        self,
        fills: Sequence[Fill],
        size: tuple[int, int],
        blocks: Iterable[Window],
        read_pixels: Callable[[Window], Pixels],
        is_overview: bool,
        is_blank_nodata: bool,
    ) -> None:
        self._grid = grid = _Grid(size)
        self._layers: list[_Layer] = []
        self._margin = 2 if is_overview else int(grid.cell_size > 1)  # for cells on the contour
        has_data = np.zeros(grid.shape, bool)
        deviations = np.zeros((len(fills), *grid.shape), np.uint8)
        noise_masks = np.zeros(deviations.shape, bool)
        for block in blocks:
            values, valid = read_pixels(block).expand_mask()
            grid.accumulate_max(has_data, valid, block)
            for fill, cells, has_noise in zip(fills, deviations, noise_masks, strict=True):
                deviation = _compute_deviation(values, fill) * valid
                grid.accumulate_max(cells, deviation, block)
                is_noise = (deviation > 0) & (deviation <= _NOISE_TOLERANCE)
                grid.accumulate_max(has_noise, is_noise, block)

        labels = label_components(~has_data)
        exterior = ~has_data & np.isin(labels, _get_perimeter(labels))
        pending = list(zip(fills, deviations, noise_masks, strict=True))
        # One border may lie inside another, so the one on the perimeter is classified first.
        pending.sort(key=lambda item: np.count_nonzero(_get_perimeter(item[1]) > _NOISE_TOLERANCE))
        for fill, deviation, has_noise in pending:
            if deviation.any() or (is_blank_nodata and has_data.all()):
                exterior = exterior | self._add_fill(fill, deviation, has_noise, exterior)

    def _add_fill(
        self, fill: Fill, deviation: np.ndarray, has_noise: np.ndarray, exterior: np.ndarray
    ) -> np.ndarray:
        """Add the layers of one fill value, and return the (H, W) cells that are certain."""
        certain = np.zeros_like(exterior)
        for tolerance in (0, _NOISE_TOLERANCE, _DARK_TOLERANCE):
            regions = _Regions(self._grid, deviation, exterior, tolerance)
            is_noisy = tolerance > 0 or regions.has_noisy_contour(has_noise)
            if regions.is_candidate.any():
                fringe_tolerance = _RINGING_TOLERANCE if tolerance else 0
                if tolerance == _DARK_TOLERANCE:
                    confidence = regions.is_candidate[regions.labels] * np.uint8(POSSIBLE)
                else:
                    confidence = regions.classify(fill, is_noisy)
                confidence = self._grow_regions(confidence, deviation <= fringe_tolerance)
                self._layers.append(_Layer(fill, fringe_tolerance, zlib.compress(confidence, 1)))
                certain |= confidence == CERTAIN
                if not is_noisy:
                    break
            if not has_noise.any():
                break
        return certain

    def _grow_regions(self, confidence: np.ndarray, allowed: np.ndarray) -> np.ndarray:
        """Extend (H, W) regions through `allowed` cells, over ringing and tips lost in opening."""
        for _ in range(self._grid.count_cells(_RINGING_RADIUS)):
            confidence = np.maximum(confidence, cv2.dilate(confidence, _KERNEL) * allowed)
        return cv2.dilate(confidence, np.ones((2 * self._margin + 1,) * 2, np.uint8))

    @property
    def is_empty(self) -> bool:
        return not self._layers

    def compute_mask(
        self, values: np.ndarray, window: Window, level_size: tuple[int, int], min_confidence: int
    ) -> np.ndarray:
        """Return the (H, W) border pixels among the (H, W, C) stored values of a window.

        Args:
            level_size: the width and height of the raster or overview that `window` refers to.
        """
        rows, columns = self._grid.get_indices(window, level_size)
        mask = np.zeros(values.shape[:2], bool)
        for fill, tolerance, compressed in self._layers:
            confidence = _decompress(compressed).reshape(self._grid.shape)
            selected = confidence[rows].take(columns, 1) >= min_confidence
            if selected.any():
                mask |= selected & (_compute_deviation(values, fill) <= tolerance)
        return mask


@functools.lru_cache(8)
def _decompress(data: bytes) -> np.ndarray:
    return np.frombuffer(zlib.decompress(data), np.uint8)
