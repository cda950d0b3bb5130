"""A scene's position and searched area, which zone counts need after the scene is closed."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import shapely

from fred.imagery.scene import Scene
from fred.imagery.vector_layers import PixelGrid, PolygonLayer
from fred.structures.georeference import (
    AffineGeoreference,
    CameraGeoreference,
    Georeference,
    SensorGeoreference,
)
from fred.utils.errors import InputError

_REGION_MARGIN = 64  # pixels; contains the full box of an object on the region's border


@dataclass
class Footprint:
    """A `PixelGrid` with its valid pixels. Geometries are in pixel coordinates."""

    name: str
    size: tuple[int, int]
    georeference: Georeference | None
    gsd: float | None
    region: shapely.Geometry  # the part of the scene in which `valid_pixels` is complete
    valid_pixels: shapely.Geometry

    @classmethod
    def compute(cls, scene: Scene, region: shapely.Geometry) -> Self:
        """Read the valid-pixel mask of `scene` in and around `region`."""
        valid_pixels = scene.compute_coverage(region.buffer(_REGION_MARGIN))
        return cls(scene.name, scene.size, scene.georeference, scene.gsd, region, valid_pixels)

    def covers(self, region: shapely.Geometry) -> bool:
        """Return whether `valid_pixels` is complete in `region`."""
        return region.is_empty or self.region.buffer(1).covers(region)

    def to_dict(self) -> dict[str, Any]:
        """Convert to JSON types."""
        return vars(self) | dict(
            georeference=self.georeference and _serialize_georeference(self.georeference),
            region=self.region.wkb_hex,
            valid_pixels=self.valid_pixels.wkb_hex,
        )

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        """Reverse `to_dict`."""
        name, georeference = values["name"], values["georeference"]
        return cls(
            name,
            tuple(values["size"]),
            georeference and _deserialize_georeference(name, georeference),
            values["gsd"],
            *shapely.from_wkb([values["region"], values["valid_pixels"]]),
        )


def compute_search_area(grid: PixelGrid, aoi: PolygonLayer | None) -> shapely.Geometry:
    """Return the part of `grid` that is inside `aoi`, in pixels."""
    extent = shapely.box(0, 0, *grid.size)
    return extent if aoi is None else extent & shapely.union_all(aoi.intersect_grid(grid)[1])


def find_zones(grid: PixelGrid, zones: PolygonLayer) -> tuple[np.ndarray, np.ndarray]:
    """Return `zones.intersect_grid(grid)`, or no zones if their CRSs are incompatible."""
    try:
        return zones.intersect_grid(grid)
    except InputError:
        return np.zeros(0, int), np.zeros(0, object)


def compute_zone_region(
    grid: PixelGrid, zones: PolygonLayer, aoi: PolygonLayer | None
) -> shapely.Geometry:
    """Return a region of `grid`, in pixels, that contains every searched part of `zones`."""
    shapes = shapely.GeometryCollection(list(find_zones(grid, zones)[1]))
    return compute_search_area(grid, aoi) & shapely.envelope(shapes)


def _serialize_georeference(georeference: Georeference) -> dict[str, Any]:
    values = {"crs": georeference.crs.to_wkt(version="WKT2_2019")}
    if isinstance(georeference, AffineGeoreference):
        return values | {"transform": georeference.transform[:6]}
    if isinstance(georeference, CameraGeoreference):
        return values | {"position": georeference.position, "homography": georeference.homography}
    assert isinstance(georeference, SensorGeoreference)
    if isinstance(georeference.model, list):
        return values | {"control_points": [point.asdict() for point in georeference.model]}
    return values | {"rpcs": georeference.model.to_dict()}


def _deserialize_georeference(name: str, values: dict[str, Any]) -> Georeference:
    from rasterio import CRS, Affine
    from rasterio.control import GroundControlPoint
    from rasterio.rpc import RPC

    crs = CRS.from_wkt(values["crs"])
    if "transform" in values:
        return AffineGeoreference(name, crs, Affine(*values["transform"]))
    if "homography" in values:
        return CameraGeoreference(name, crs, tuple(values["position"]), tuple(values["homography"]))
    if "rpcs" in values:
        return SensorGeoreference(name, crs, RPC(**values["rpcs"]))
    control_points = [GroundControlPoint(**point) for point in values["control_points"]]
    return SensorGeoreference(name, crs, control_points)
