"""Conversion between pixel coordinates, map coordinates and ground distances.

rasterio and pyproj are imported on first use, so images with no georeference load neither.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from fred.utils.errors import InputError

from .homography import apply_homography

WGS84 = "EPSG:4326"
_SEMI_MAJOR_AXIS, _ECCENTRICITY_SQUARED = 6378137.0, 6.69437999014e-3  # of WGS 84, in meters
_MAX_SPLINE_POINTS = 1000  # More control points than this are fitted by a polynomial.


def wrap_longitudes(points: np.ndarray, center: float = 0) -> np.ndarray:
    """Shift the longitudes of (..., 2) `points` by multiples of 360 to within 180 of `center`."""
    return points - np.round((points[..., :1] - center) / 360) * [360, 0]


def is_geographic(crs: Any) -> bool:
    """Return whether the coordinates of `crs` are longitude and latitude."""
    from rasterio.crs import CRS

    return crs == WGS84 or CRS.from_user_input(crs).is_geographic


@contextmanager
def _translate_gdal_errors(name: str) -> Iterator[None]:
    import rasterio
    from rasterio._err import CPLE_BaseError
    from rasterio.errors import CRSError, TransformError

    try:
        # Outside an Env, GDAL also prints its errors. The default session may start boto3.
        with rasterio.Env(rasterio.session.DummySession()):
            yield
    except (CPLE_BaseError, CRSError, TransformError, FloatingPointError) as error:
        raise InputError(f"{name}: coordinates do not fit their CRS ({error})") from error


def reproject(points: np.ndarray, source: Any, target: Any, name: str = "a layer") -> np.ndarray:
    """Transform (..., 2) `points` between two CRSs. An `InputError` starts with `name`."""
    from rasterio.warp import transform

    if not points.size:
        return points
    with _translate_gdal_errors(name):
        projected = np.stack(transform(source, target, *points.reshape(-1, 2).T), -1)
        if not np.isfinite(projected).all():
            raise FloatingPointError("the result is not finite")
    return projected.reshape(points.shape)


@dataclass(frozen=True)
class Georeference(ABC):
    """The mapping from a raster's pixels to its coordinate reference system. Points are (..., 2).

    Coordinates that cannot be converted raise `InputError`.
    """

    name: str  # of the raster, for error messages
    crs: Any

    @abstractmethod
    def to_map(self, pixels: np.ndarray) -> np.ndarray:
        """Convert pixel coordinates to coordinates in `crs`."""

    @abstractmethod
    def _from_map(self, points: np.ndarray) -> np.ndarray: ...

    def to_degrees(self, pixels: np.ndarray) -> np.ndarray:
        """Convert pixel coordinates to WGS 84 longitude, from -180 to 180, and latitude."""
        return wrap_longitudes(reproject(self.to_map(pixels), self.crs, WGS84, self.name))

    def to_pixels(self, points: np.ndarray, crs: Any) -> np.ndarray:
        """Convert `points` in any `crs` to pixel coordinates."""
        points = points if crs is self.crs else reproject(points, crs, self.crs, self.name)
        if self.crs.is_geographic:  # The raster's longitudes may run from 0 to 360.
            points = wrap_longitudes(points, self.to_map(np.zeros(2))[0])
        return self._from_map(points)

    def project_grid(self, size: tuple[int, int], crs: Any) -> np.ndarray:
        """Return (9, 9, 2) points in `crs` that span a raster whose width and height are `size`."""
        steps = np.linspace(0, 1, 9)
        grid = np.stack(np.meshgrid(steps, steps), -1) * size
        return reproject(self.to_map(grid), self.crs, crs, self.name)

    def compute_bounds(self, size: tuple[int, int], crs: Any) -> tuple[float, float, float, float]:
        """Return the extent in `crs` of a raster whose width and height are `size`."""
        points = self.project_grid(size, crs)
        (left, bottom), (right, top) = points.min((0, 1)), points.max((0, 1))
        if is_geographic(crs) and (right > 180 or right - left > 180):
            # Longitudes in `crs` may run from -180 or from 0, so all of them are included.
            return -360, bottom, 360, top
        return left, bottom, right, top

    def compute_ground_steps(self, path: np.ndarray) -> np.ndarray:
        """Return (..., K - 1, 2) meters east and north between successive (..., K, 2) pixels.

        Steps are short geodesics on the ellipsoid, so the CRS's unit and distortion do not matter.
        """
        from pyproj import Geod

        x, y = np.moveaxis(self.to_degrees(path), -1, 0)
        endpoints = x[..., :-1], y[..., :-1], x[..., 1:], y[..., 1:]
        *azimuths, lengths = Geod(ellps="WGS84").inv(*endpoints, return_back_azimuth=False)
        angles = np.radians(azimuths)  # at the start and the end of each step
        return np.stack([np.sin(angles), np.cos(angles)], -1).mean(0) * lengths[..., None]

    def compute_pixel_shape(self, x: float, y: float) -> tuple[float, float]:
        """Return the shorter side in meters of the pixel at (x, y), and its width / height."""
        steps = self.compute_ground_steps(np.array([[x, y], [x + 1, y], [x + 1, y + 1]]))
        width, height = np.linalg.norm(steps, axis=1).tolist()
        return min(width, height), width / height if height else 1.0


@dataclass(frozen=True)
class AffineGeoreference(Georeference):
    """A rectified raster, which an affine transform maps to its CRS."""

    transform: Any  # an `affine.Affine`

    def to_map(self, pixels: np.ndarray) -> np.ndarray:
        return _apply_affine(self.transform, pixels)

    def _from_map(self, points: np.ndarray) -> np.ndarray:
        return _apply_affine(~self.transform, points)


def _apply_affine(affine: Any, points: np.ndarray) -> np.ndarray:
    matrix = np.reshape(affine[:6], (2, 3))
    return points @ matrix[:, :2].T + matrix[:, 2]


@dataclass(frozen=True)
class CameraGeoreference(Georeference):
    """A photo of flat ground. Its `crs` is WGS 84."""

    position: tuple[float, float]  # the camera's longitude and latitude
    homography: tuple[float, ...]  # (9,) from pixels to meters east and north of `position`

    def rescale(self, factor: float) -> "CameraGeoreference":
        """Return the georeference for a camera that is `factor` times as high above the ground."""
        matrix = np.reshape(self.homography, (3, 3)) * [[factor], [factor], [1]]
        return replace(self, homography=tuple(matrix.ravel().tolist()))

    def _compute_meters_per_degree(self) -> np.ndarray:
        latitude = math.radians(self.position[1])
        factor = 1 - _ECCENTRICITY_SQUARED * math.sin(latitude) ** 2
        relative_radii = math.cos(latitude), (1 - _ECCENTRICITY_SQUARED) / factor
        return np.radians(relative_radii) * _SEMI_MAJOR_AXIS / math.sqrt(factor)

    def to_map(self, pixels: np.ndarray) -> np.ndarray:
        meters = apply_homography(np.reshape(self.homography, (3, 3)), pixels)
        return self.position + meters / self._compute_meters_per_degree()

    def _from_map(self, points: np.ndarray) -> np.ndarray:
        meters = (points - self.position) * self._compute_meters_per_degree()
        return apply_homography(np.linalg.inv(np.reshape(self.homography, (3, 3))), meters)


@dataclass(frozen=True)
class SensorGeoreference(Georeference):
    """An unrectified image. With RPCs, the terrain is assumed to be at their height offset."""

    model: Any  # a list of ground control points, or RPCs

    def _create_transformer(self) -> Any:
        from rasterio.transform import GCPTransformer, RPCTransformer

        if isinstance(self.model, list):
            return GCPTransformer(self.model, tps=len(self.model) <= _MAX_SPLINE_POINTS)
        return RPCTransformer(
            self.model, RPC_HEIGHT=self.model.height_off, RPC_PIXEL_ERROR_THRESHOLD=1e-4
        )

    def to_map(self, pixels: np.ndarray) -> np.ndarray:
        if not pixels.size:
            return pixels
        x, y = pixels.reshape(-1, 2).T
        with _translate_gdal_errors(self.name), self._create_transformer() as transformer:
            return np.stack(transformer.xy(y, x, offset="ul"), -1).reshape(pixels.shape)

    def _from_map(self, points: np.ndarray) -> np.ndarray:
        if not points.size:
            return points
        with _translate_gdal_errors(self.name), self._create_transformer() as transformer:
            y, x = transformer.rowcol(*points.reshape(-1, 2).T, op=np.positive)
        return np.stack([x, y], -1).reshape(points.shape)
