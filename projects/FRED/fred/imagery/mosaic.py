"""Adjacent or overlapping georeferenced rasters, read as one scene."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import shapely
import shapely.affinity

from fred.structures.georeference import AffineGeoreference
from fred.utils.errors import InputError

from .border import CERTAIN, POSSIBLE
from .scene import Scene
from .windows import Pixels, Window

_MAX_OPEN_SOURCES = 32
_GRID_TOLERANCE = 0.01  # pixels
_KNOT_SPACING = 64  # pixels between exactly transformed points; the others are interpolated


def _sample_boundary(size: tuple[int, int]) -> np.ndarray:
    """Return (P, 2) points on the boundary of an image, starting at its origin."""
    boundary = shapely.Polygon([(0, 0), (size[0], 0), size, (0, size[1])])
    return shapely.get_coordinates(boundary.segmentize(max(size) / 8))


def _project_points(source: Scene, target: Scene, points: np.ndarray) -> np.ndarray:
    """Convert (..., 2) points from the pixel coordinates of `source` to those of `target`."""
    georeference = source.georeference
    assert georeference is not None and target.georeference is not None
    return target.georeference.to_pixels(georeference.to_map(points), georeference.crs)


def _project_geometry(source: Scene, target: Scene, geometry: shapely.Geometry) -> shapely.Geometry:
    """Convert a geometry from the pixel coordinates of `source` to those of `target`."""
    if geometry.is_empty:
        return geometry
    dense = shapely.segmentize(geometry, max(source.size) / 8)
    return shapely.make_valid(shapely.transform(dense, partial(_project_points, source, target)))


def _check_compatibility(sources: Sequence[Scene]) -> None:
    first = sources[0]
    for source in sources:
        if source.georeference is None:
            raise InputError(f"{source.name}: has no georeference, so it cannot be merged")
        if (source.is_8_bit, len(source.bands)) != (first.is_8_bit, len(first.bands)):
            raise InputError(f"{source.name}: differs from {first.name} in its bands or bit depth")
        source.close()


class MosaicScene(Scene):
    """Georeferenced source rasters on the pixel grid of the one with the finest resolution.

    Sources on that grid are copied exactly, and others are warped with nearest-neighbor sampling.
    Where sources overlap, the first that has valid pixels is read. GDAL's `WarpedVRT` cannot do
    this, because it does not see the masks that `Scene.read_unscaled` computes.
    """

    def __init__(self, sources: Sequence[Scene]) -> None:
        _check_compatibility(sources)
        rectified = [item for item in sources if isinstance(item.georeference, AffineGeoreference)]
        if not rectified:
            raise InputError(f"{sources[0].name}: merging requires at least one rectified raster")
        areas = np.array([(s.gsd or 0) ** 2 * max(s.aspect, 1 / s.aspect) for s in rectified])
        finest = rectified[np.argmax(areas <= 1.02 * areas.min())]  # The first within 2% is used.
        boundaries = [_project_points(s, finest, _sample_boundary(s.size)) for s in sources]
        points = np.concatenate(boundaries)
        origin = np.floor(points.min(0) + _GRID_TOLERANCE)
        width, height = np.ceil(points.max(0) - origin - _GRID_TOLERANCE).astype(int).tolist()
        name = f"{sources[0].name} and {len(sources) - 1} more"
        super().__init__(name, (width, height), finest.is_8_bit, finest.scaling)
        grid = finest.georeference
        assert isinstance(grid, AffineGeoreference)
        transform = grid.transform * grid.transform.translation(*origin)
        self._set_georeference(replace(grid, name=name, transform=transform))

        self._sources = list(sources)
        self._open_sources: dict[int, Scene] = {}  # by index, least recently used first
        self._shifts = []  # each source's offset in pixels, or None if it is on another grid
        for source, boundary in zip(sources, boundaries, strict=True):
            shift = (boundary[0] - origin).round()
            residual = np.abs(boundary - origin - shift - _sample_boundary(source.size)).max()
            self._shifts.append(shift.astype(int).tolist() if residual < _GRID_TOLERANCE else None)
        shapes = shapely.make_valid([shapely.Polygon(boundary - origin) for boundary in boundaries])
        self._index, self.footprint = shapely.STRtree(shapes), shapely.union_all(shapes)

    @property
    def bands(self) -> list[int]:
        return self._sources[0].bands

    @property
    def files(self) -> list[Path]:
        return [path for source in self._sources for path in source.files]

    def check_default_bands(self) -> None:
        for index in range(len(self._sources)):
            self._use_source(index).check_default_bands()

    def _describe_sources(self) -> list[object]:
        return [self._use_source(index).compute_cache_key() for index in range(len(self._sources))]

    def compute_coverage(self, region: shapely.Geometry | None = None) -> shapely.Geometry:
        """Return the union of the source rasters' coverage. Gaps between them are not read."""
        parts = []
        for index in self._index.query(self.footprint if region is None else region, "intersects"):
            source, source_region = self._use_source(index), None
            if region is not None:
                overlap = region & self._index.geometries[index]
                source_region = _project_geometry(self, source, overlap)
            coverage = source.compute_coverage(source_region)
            if (shift := self._shifts[index]) is None:
                parts.append(_project_geometry(source, self, coverage))
            else:  # An integer shift leaves no slivers between adjacent rasters.
                parts.append(shapely.affinity.translate(coverage, *shift))
        return shapely.union_all(parts) if parts else shapely.Polygon()

    def _needs_full_rows(self, row_count: float) -> bool:
        return self._sources[0]._needs_full_rows(row_count)

    def _plan_patches(self) -> list[Window]:
        windows = super()._plan_patches()
        intersecting = self._index.query(shapely.box(*np.transpose(windows)))[0]
        if 4 * len(set(intersecting)) >= len(windows):
            return windows
        # The sources are sparse, so a patch is read at the center of each.
        centers = shapely.get_coordinates(shapely.centroid(self._index.geometries)).astype(int)
        centers = centers[:: len(centers) // 64 + 1].tolist()
        return [
            Window(x - 256, y - 256, x + 256, y + 256).clip_to_size(self.size) for x, y in centers
        ]

    def _use_source(self, index: int) -> Scene:
        """Return a source to read from. Close the least recently used one if too many are open."""
        self._open_sources[index] = self._open_sources.pop(index, self._sources[index])
        if len(self._open_sources) > _MAX_OPEN_SOURCES:
            self._open_sources.pop(next(iter(self._open_sources))).close()
        return self._sources[index]

    def read_unscaled(
        self, window: Window, level: int = 0, min_confidence: int = CERTAIN
    ) -> Pixels:
        """Read the merged values. Each source raster has masked its nodata and border."""
        return self._read_stored(window, level).compact_mask()

    def _read_stored(self, window: Window, level: int) -> Pixels:
        width, height = window.size
        values = np.zeros((height, width, len(self.bands)), np.uint8 if self.is_8_bit else "f4")
        valid = np.zeros((height, width), bool)
        indices = np.sort(self._index.query(shapely.box(*window)))
        # A region that may be a border is used only where no other raster has data.
        confidences = (POSSIBLE, CERTAIN) if len(indices) > 1 else (CERTAIN,)
        for min_confidence, index in itertools.product(confidences, indices):
            bounds = Window(*map(round, self._index.geometries[index].bounds))
            overlap = bounds.translate(-window.left, -window.top).clip_to_size(window.size)
            if min(overlap.size) <= 0 or valid[overlap.slices].all():
                continue
            pixels = self._read_source(index, overlap.translate(*window[:2]), min_confidence)
            source_values, is_new = pixels.apply_mask(~valid[overlap.slices]).expand_mask()
            np.copyto(values[overlap.slices], source_values, "unsafe", is_new[..., None])
            valid[overlap.slices] |= is_new
        return Pixels(values, valid)

    def _read_source(self, index: int, window: Window, min_confidence: int) -> Pixels:
        """Read the pixels of the source at `index` in a `window` of the mosaic."""
        source = self._use_source(index)
        if (shift := self._shifts[index]) is not None:
            return source.read_unscaled(window.translate(-shift[0], -shift[1]), 0, min_confidence)
        x, y = self._compute_warp_map(source, window)
        is_inside = (x >= 0) & (x < source.size[0]) & (y >= 0) & (y < source.size[1])
        x, y = x.clip(0, source.size[0] - 1), y.clip(0, source.size[1] - 1)
        bounds = Window(int(x.min()), int(y.min()), int(x.max()) + 1, int(y.max()) + 1)
        values, valid = source.read_unscaled(bounds, 0, min_confidence)
        indices = y - bounds.top, x - bounds.left
        return Pixels(values[indices], is_inside if valid is None else is_inside & valid[indices])

    def _compute_warp_map(self, source: Scene, window: Window) -> np.ndarray:
        """Return the (2, H, W) column and row in `source` of each pixel of `window`."""
        axes, weights = [], []
        for start, end in ((window.left, window.right), (window.top, window.bottom)):
            knots = np.linspace(start, end, (end - start) // _KNOT_SPACING + 2)
            distances = np.abs(np.arange(start, end)[:, None] + 0.5 - knots) / (knots[1] - knots[0])
            axes.append(knots)
            weights.append((1 - distances).clip(min=0))
        grid = _project_points(self, source, np.stack(np.meshgrid(*axes), -1)).transpose(2, 0, 1)
        # The tolerance makes all positions on a pixel boundary round in the same direction.
        return np.floor(weights[1] @ grid @ weights[0].T + _GRID_TOLERANCE).astype(np.int32)

    def close(self) -> None:
        super().close()
        for source in self._sources:
            source.close()
