"""The partition of a run's searched region into windows, and their sampling weights."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import shapely

from fred.evaluation.count_estimation import (
    compute_error_variances,
    compute_sampling_weights,
    spread_to_neighbors,
)
from fred.geometry import compute_side_vectors
from fred.labels.area import extract_polygons
from fred.outputs.footprint import Footprint
from fred.structures.detections import Detections
from fred.utils.errors import InputError

MAX_GRID_WINDOWS = 20_000_000
_TARGET_WINDOW_COUNT = 200
_MIN_WINDOW_SIZE, _MAX_WINDOW_SIZE = 64, 512
_MIN_WINDOW_LENGTHS = 2  # a window's side, in median object lengths


@dataclass
class WindowGrid:
    """The equal cells of one scene. A window is the part of a cell inside `footprint.region`.

    An object is in the window that contains its center. Indices run on across a run's scenes.
    """

    footprint: Footprint
    window_size: int
    first_index: int

    @functools.cached_property
    def shape(self) -> tuple[int, int]:
        """The number of rows and of columns."""
        width, height = self.footprint.size
        return max(round(height / self.window_size), 1), max(round(width / self.window_size), 1)

    @property
    def indices(self) -> range:
        return range(self.first_index, self.first_index + math.prod(self.shape))

    @functools.cached_property
    def _edges(self) -> list[np.ndarray]:
        """The x and the y coordinates of the cells' boundaries."""
        axes = zip(self.footprint.size, self.shape[::-1], strict=True)
        return [np.linspace(0, length, count + 1).round() for length, count in axes]

    def get_cells(self, indices: np.ndarray) -> np.ndarray:
        """Return the (N,) Shapely boxes of (N,) window `indices`."""
        (rows, columns), (x, y) = np.divmod(indices - self.first_index, self.shape[1]), self._edges
        return shapely.box(x[columns], y[rows], x[columns + 1], y[rows + 1])

    def get_window(self, index: int) -> shapely.Geometry:
        return extract_polygons(self.get_cells(np.array([index]))[0] & self.footprint.region)

    def compute_areas(self) -> np.ndarray:
        """Return the area of each window, in pixels."""
        cells, region = self.get_cells(np.array(self.indices)), self.footprint.region
        shapely.prepare(region)
        is_inside = shapely.contains(region, cells)
        areas = shapely.area(cells) * is_inside
        for index in np.flatnonzero(~is_inside & shapely.intersects(region, cells)):
            areas[index] = self.get_window(self.indices[index]).area
        return areas

    def locate_points(self, points: np.ndarray) -> np.ndarray:
        """Return the (N,) window index of (N, 2) points, or -1 outside the region."""
        columns, rows = (np.digitize(points[:, n], self._edges[n][1:-1]) for n in (0, 1))
        shapely.prepare(self.footprint.region)
        is_inside = shapely.intersects_xy(self.footprint.region, points)
        return np.where(is_inside, self.first_index + rows * self.shape[1] + columns, -1)


def build_grids(footprints: Sequence[Footprint], window_size: int) -> list[WindowGrid]:
    grids, window_count = [], 0
    for footprint in footprints:
        grids.append(WindowGrid(footprint, window_size, window_count))
        window_count = grids[-1].indices.stop
    if window_count > MAX_GRID_WINDOWS:
        raise InputError(
            f"window_size={window_size} gives {window_count:,} windows, over the limit of "
            f"{MAX_GRID_WINDOWS:,}; choose a larger --window-size"
        )
    return grids


def choose_window_size(footprints: Sequence[Footprint], detections: Sequence[Detections]) -> int:
    """Return a side in pixels that gives enough windows, each larger than the objects."""
    area = sum(footprint.region.area for footprint in footprints)
    size = np.clip(math.sqrt(area / _TARGET_WINDOW_COUNT), _MIN_WINDOW_SIZE, _MAX_WINDOW_SIZE)
    corners = np.concatenate([part.corners for part in detections])
    lengths = np.linalg.norm(compute_side_vectors(corners), axis=-1).max(1)
    return round(max(size, _MIN_WINDOW_LENGTHS * np.median(lengths) if len(lengths) else 0))


def compute_window_weights(
    grids: Sequence[WindowGrid], detections: Sequence[Detections]
) -> np.ndarray:
    """Return the (N,) sampling weights, from each scene's detections inside its region."""
    class_counts = np.bincount(np.concatenate([part.labels for part in detections]))
    variances = []
    for grid, part in zip(grids, detections, strict=True):
        indices = grid.locate_points(part.corners.mean(1)) - grid.first_index
        values = compute_error_variances(part.scores, part.labels, class_counts)
        sums = np.bincount(indices, values, len(grid.indices)).reshape(grid.shape)
        variances.append(spread_to_neighbors(sums).ravel())
    areas = np.concatenate([grid.compute_areas() for grid in grids])
    return compute_sampling_weights(np.concatenate(variances), areas)
