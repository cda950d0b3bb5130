"""Reading and validation of a raster's georeference, from the file or its sidecars."""

from pathlib import Path
from typing import Any

import numpy as np
from rasterio import Affine
from rasterio.control import GroundControlPoint
from rasterio.crs import CRS
from rasterio.errors import CRSError

from fred.structures.georeference import (
    WGS84,
    AffineGeoreference,
    Georeference,
    SensorGeoreference,
    wrap_longitudes,
)
from fred.utils.errors import InputError

from .sidecars import find_projection_file, find_world_file, read_sidecar, read_world_file

_MIN_GSD, _MAX_GSD = 1e-4, 2000.0  # meters; a value outside this range indicates wrong units
_MIN_EARTH_RADIUS, _MAX_EARTH_RADIUS = 6.3e6, 6.4e6  # meters


class UnusableGeoreferenceError(Exception):
    """The georeference is incomplete or not terrestrial, but the pixels can still be read."""


def _read_crs(path: Path) -> CRS:
    text = read_sidecar(path)
    try:
        # Anything else could name a file or a URL for GDAL to open.
        if text.upper().startswith(("EPSG:", "+PROJ=")):
            return CRS.from_string(text)
        return CRS.from_wkt(text)
    except (CRSError, ValueError) as error:
        raise InputError(f"{path}: is not a coordinate system in WKT") from error


def _is_terrestrial(crs: CRS) -> bool:
    import pyproj  # A raster with no georeference does not need it.

    if not (crs.is_projected or crs.is_geographic):
        return False
    ellipsoid = pyproj.CRS(crs.to_wkt(version="WKT2_2019")).ellipsoid
    return not ellipsoid or _MIN_EARTH_RADIUS < ellipsoid.semi_major_metre < _MAX_EARTH_RADIUS


def _normalize_gcps(gcps: list[GroundControlPoint], crs: CRS) -> list[GroundControlPoint]:
    """Drop duplicate control points, and move all of them to one side of the antimeridian."""
    gcps = list({(gcp.row, gcp.col): gcp for gcp in gcps}.values())
    points = np.array([(gcp.x, gcp.y) for gcp in gcps])
    points = wrap_longitudes(points, points[0, 0]) if crs.is_geographic else points
    return [GroundControlPoint(gcp.row, gcp.col, *xy) for gcp, xy in zip(gcps, points, strict=True)]


def _read_georeference(dataset: Any, name: str, path: Path | None) -> Georeference | None:
    transform, crs = dataset.transform, dataset.crs
    if path is not None and dataset.driver != "VRT":
        if transform.is_identity and (world_path := find_world_file(path)):
            transform = Affine(*read_world_file(world_path))
        if not crs and not transform.is_identity and (prj_path := find_projection_file(path)):
            crs = _read_crs(prj_path)
    if not transform.is_identity and crs:
        if not np.isfinite(transform[:6]).all() or transform.is_degenerate:
            raise InputError(f"{name}: its geotransform {transform[:6]} is not invertible")
        return AffineGeoreference(name, crs, transform)
    if dataset.rpcs:
        return SensorGeoreference(name, CRS.from_string(WGS84), dataset.rpcs)
    gcps, crs = dataset.gcps
    if len(gcps) >= 3 and crs:
        return SensorGeoreference(name, crs, _normalize_gcps(gcps, crs))
    if gcps:
        raise UnusableGeoreferenceError("it has under 3 ground control points, or no CRS for them")
    if not transform.is_identity:
        raise UnusableGeoreferenceError("it has no coordinate system, such as a .prj file")
    return None


def find_georeference(dataset: Any, name: str, path: Path | None) -> Georeference | None:
    """Return the georeference of an open rasterio dataset, or None if it has none.

    An incomplete one raises `UnusableGeoreferenceError`, and an invalid one raises `InputError`.
    """
    if (georeference := _read_georeference(dataset, name, path)) is None:
        return None
    if not _is_terrestrial(georeference.crs):
        raise UnusableGeoreferenceError("its coordinate system is not tied to the Earth")
    center = np.array([dataset.width, dataset.height]) / 2
    x, y = georeference.to_map(center)
    if georeference.crs.is_geographic and not (abs(x) <= 360 and abs(y) <= 90):
        raise InputError(
            f"{name}: its coordinate system is in degrees, but its center is ({x:.7g}, {y:.7g}); "
            "if these are meters, assign their projected coordinate system"
        )
    gsd = georeference.compute_pixel_shape(*center)[0]
    if not _MIN_GSD < gsd < _MAX_GSD:
        raise InputError(
            f"{name}: its pixel size is {gsd:.3g} m, outside {_MIN_GSD:g} to {_MAX_GSD:g} m; "
            "its coordinate system may declare degrees for meters, or the reverse"
        )
    return georeference
