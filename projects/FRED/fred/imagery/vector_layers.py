"""GIS polygon layers, and their projection into a scene's pixel coordinates."""

import functools
import json
import os
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import shapely

from fred.structures.georeference import (
    WGS84,
    CameraGeoreference,
    Georeference,
    is_geographic,
    wrap_longitudes,
)
from fred.utils.errors import InputError

from .attributes import Attributes, read_attributes
from .kml import KML_SUFFIXES, combine_kml_layers

_SEGMENTS_PER_SIDE = 64  # A straight edge is curved in another CRS, so it is densified.
_MAX_UNWRAPPED_DEGREES = 10  # the largest polygon whose longitude jumps are unwrapped


class PixelGrid(Protocol):
    """The size and georeference of an image, without its pixels. `Scene` implements it."""

    name: str
    size: tuple[int, int]
    georeference: Georeference | None


@contextmanager
def open_vector_file(path: Path) -> Iterator[str]:
    """Yield a file name for pyogrio, and raise its failures as `InputError`.

    pyogrio parses any name as a URI, so a file with "!" or ";" in its path is read from a copy.
    """
    from pyogrio.errors import DataLayerError, DataSourceError
    from pyogrio.util import vsi_path

    if not os.path.exists(path):
        raise InputError(f"{path}: no such file")
    name = str(path.absolute())
    try:
        with warnings.catch_warnings(action="ignore"):  # GDAL also warns about valid files.
            if name.isprintable() and vsi_path(name) in (name, f"/vsizip/{name}"):
                yield name
                return
            with tempfile.TemporaryDirectory() as directory:
                for sibling in path.parent.iterdir():  # A Shapefile consists of several files.
                    if sibling.stem == path.stem and sibling.is_file():
                        shutil.copyfile(sibling, Path(directory, f"layer{sibling.suffix}"))
                yield os.path.join(directory, f"layer{path.suffix}")
    except (DataSourceError, DataLayerError, UnicodeDecodeError) as error:
        raise InputError(f"{path}: cannot be read as a GIS layer ({error})") from error


def read_features(
    file: str, layer: str | int, field_names: list[str] | None = None
) -> tuple[str | None, np.ndarray, dict[str, np.ndarray]]:
    """Return the CRS, (N,) shapes and (N,) values by field of a layer of `open_vector_file`.

    Args:
        field_names: the fields to read. By default, all.
    """
    import pyogrio

    meta, _, geometry, columns = pyogrio.raw.read(
        file, layer=layer, columns=field_names, force_2d=True, datetime_as_string=True
    )
    with np.errstate(invalid="ignore"):  # The callers report coordinates that are NaN.
        shapes = shapely.from_wkb(geometry, on_invalid="fix")
    return meta["crs"], shapes, dict(zip(meta["fields"], columns, strict=True))


def check_geojson(path: Path, document: Any, shapes: np.ndarray) -> None:
    """Reject a GeoJSON `document` with features that GDAL silently omitted from `shapes`."""
    if not isinstance(document, dict) or "features" not in document:
        return
    features = document["features"]
    if len(features) != len(shapes):
        raise InputError(f'{path}: {len(features) - len(shapes)} feature(s) lack "type": "Feature"')
    for number, (feature, shape) in enumerate(zip(features, shapes, strict=True), 1):
        geometry = feature.get("geometry")
        if geometry and geometry.get("coordinates") != [] and (shape is None or shape.is_empty):
            raise InputError(
                f"{path}, feature {number}: its geometry has an invalid type or number"
            )


def _select_intersecting(
    indices: np.ndarray, shapes: np.ndarray, scene: PixelGrid
) -> tuple[np.ndarray, np.ndarray]:
    """Return those of (N,) `indices` and `shapes` whose bounds, in pixels, intersect `scene`."""
    mask = shapely.intersects(shapely.envelope(shapes), shapely.box(0, 0, *scene.size))
    return indices[mask], shapes[mask]


def read_single_layer(path: Path, geometry_type: str) -> tuple[str | None, np.ndarray, Attributes]:
    """Return the CRS, the (N,) shapes and the attributes of the only layer of its type.

    Args:
        geometry_type: "Polygon" or "LineString".
    """
    with open_vector_file(path) as file:
        import pyogrio

        geometry_types = dict(pyogrio.list_layers(file).tolist())
        if path.suffix.lower() in KML_SUFFIXES and geometry_types:
            # KML layers can share a name, so they are selected by index.
            layers = [
                (read_features(file, index, field_names=[])[1], read_attributes(file, index))
                for index in range(len(pyogrio.list_layers(file)))
            ]
            return WGS84, *combine_kml_layers(layers)
        names = [name for name in geometry_types if geometry_types[name] is not None]
        names = [name for name in names if geometry_type in geometry_types[name]] or names
        if len(names) != 1:
            noun = "polygons" if geometry_type == "Polygon" else "lines"
            raise InputError(f"{path}: has {len(names)} layers of {noun}; expected exactly one")
        crs, shapes, _ = read_features(file, names[0], field_names=[])
        document = None
        if path.suffix.lower().endswith("json"):
            try:
                document = json.loads(path.read_bytes(), parse_constant=lambda _: None)
            except ValueError as error:
                raise InputError(f"{path}: is not valid JSON in UTF-8 ({error})") from error
            check_geojson(path, document, shapes)
        return crs, shapes, read_attributes(file, names[0], document)


def _repair_antimeridian_crossings(shapes: np.ndarray) -> np.ndarray:
    """Unwrap those of (N,) small shapes in degrees that have an edge such as 179.9 to -179.9.

    Reprojection tools write these. Read literally, they span the globe and exclude their area.
    """
    left, _, right, _ = shapely.bounds(shapes).T
    shapes = shapes.copy()
    for index in np.flatnonzero(right - left > 360 - _MAX_UNWRAPPED_DEGREES):
        unwrapped = shapely.transform(shapes[index], lambda xy: wrap_longitudes(xy, 180))
        extent = np.ptp(shapely.get_coordinates(unwrapped), axis=0)
        if extent[0] > 0 and extent.max() < _MAX_UNWRAPPED_DEGREES:
            shapes[index] = unwrapped
    return shapes


def _compute_extents(scene: PixelGrid, crs: Any) -> np.ndarray:
    """Return (K, 4) bounds in `crs` that together contain a georeferenced scene, with a margin.

    A scene on the antimeridian, or on any other discontinuity of `crs`, has bounds on either side.
    """
    georeference = scene.georeference
    assert georeference is not None
    points = georeference.project_grid(scene.size, crs)  # (9, 9, 2)
    if is_geographic(crs):
        points = wrap_longitudes(points, wrap_longitudes(points[4, 4])[0])
    distances = [np.linalg.norm(np.diff(points, axis=axis), axis=-1) for axis in (0, 1)]
    margin = 2 * max(np.median(values) for values in distances)
    points = points.reshape(-1, 2)
    if is_geographic(crs):
        low, high = points.min(0) - margin, points.max(0) + margin
        if high[0] - low[0] > 180:  # The scene contains a pole.
            margin = np.ptp(points[:, 1])
            return np.array([[-360, points[:, 1].min() - margin, 360, points[:, 1].max() + margin]])
        return np.concatenate([low, high]) + np.outer([-360, 0, 360], [1, 0, 1, 0])
    points = points[np.argsort(points[:, 0])]
    groups = np.split(points, np.flatnonzero(np.diff(points[:, 0]) > 4 * margin) + 1)
    return np.array([[*group.min(0) - margin, *group.max(0) + margin] for group in groups])


@dataclass
class PolygonLayer:
    """The polygons of one layer of a GeoJSON, GeoPackage or Shapefile, or of a KML file."""

    path: Path
    crs: str | None  # None if the layer has no CRS, or is in pixel coordinates
    shapes: np.ndarray  # (N,) Shapely shapes
    fields: dict[str, np.ndarray]  # (N,) values by name
    # These two are described in `Attributes`.
    dtypes: dict[str, str] = field(default_factory=dict, kw_only=True)
    feature_ids: list[Any] | None = field(default=None, kw_only=True)

    @classmethod
    def read(cls, path: str | Path) -> "PolygonLayer":
        """Read an area of interest or zones. Each feature becomes one valid shape."""
        path = Path(path)
        crs, shapes, (fields, dtypes, feature_ids) = read_single_layer(path, "Polygon")
        points = shapely.get_coordinates(shapes)
        if not len(shapes) or not np.isfinite(points).all():
            raise InputError(f"{path}: has no polygons, or coordinates that are not finite")
        # GDAL reports EPSG:4326 for GeoJSON, even if the coordinates are out of range.
        if crs == "EPSG:4326" and (np.abs(points).max(0) > (360, 90)).any():
            crs = None
        if crs is not None and is_geographic(crs):
            shapes = _repair_antimeridian_crossings(shapes)
        shapes = shapely.make_valid(shapes, method="structure", keep_collapsed=False)
        if len(degenerate := np.flatnonzero(~(shapely.area(shapes) > 0))):
            raise InputError(f"{path}: feature {degenerate[0] + 1} is not a polygon with an area")
        return cls(path, crs, shapes, fields, dtypes=dtypes, feature_ids=feature_ids)

    @functools.cached_property
    def _index(self) -> shapely.STRtree:
        return shapely.STRtree(self.shapes)

    def intersect_grid(self, scene: PixelGrid) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of the features that intersect `scene`, and their shapes in pixels."""
        if scene.georeference is None and self._has_map_coordinates(scene.size):
            raise InputError(
                f"{scene.name}: has no georeference, but {self.path} has map coordinates"
            )
        indices, shapes = self.project_to_pixels(scene, clip=True)
        # The parts of a shape that was split at the antimeridian share an edge in pixels.
        return indices, shapely.make_valid(shapes, method="structure", keep_collapsed=False)

    def project_to_pixels(self, scene: PixelGrid, clip: bool) -> tuple[np.ndarray, np.ndarray]:
        """Project like `intersect_grid`, without repairing shapes, so vertices keep their order.

        Args:
            clip: clip the shapes to the scene and a margin. A shape as large as a country cannot
                be projected otherwise.
        """
        georeference = scene.georeference
        if georeference is None or not len(self.shapes) or self.is_in_pixels(scene):
            return self.select_in_pixel_coordinates(scene)
        if self.crs is None:
            raise InputError(f"{self.path}: has no coordinate system; a Shapefile needs its .prj")
        try:
            extents = shapely.box(*_compute_extents(scene, self.crs).T)
            extent_indices, indices = self._index.query(extents)
            indices, extents = np.unique(indices), extents[np.unique(extent_indices)]
            shapes = self.shapes[indices]
            if clip and len(indices):
                left, bottom, right, top = shapely.bounds(extents).T
                step = max((right - left).max(), (top - bottom).max()) / _SEGMENTS_PER_SIDE
                shapes = shapely.segmentize(shapes & shapely.union_all(extents), step)
            shapes = shapely.transform(shapes, lambda xy: georeference.to_pixels(xy, self.crs))
        except InputError as error:
            message = f"{self.path}: its coordinate system does not fit {scene.name}"
            raise InputError(message) from error
        return _select_intersecting(indices, shapes, scene)

    def select_in_pixel_coordinates(self, scene: PixelGrid) -> tuple[np.ndarray, np.ndarray]:
        """Return the result of `project_to_pixels` for a layer already in pixel coordinates."""
        return _select_intersecting(np.arange(len(self.shapes)), self._flip_negated_y(), scene)

    def get_pixel_shapes(self, size: tuple[int, int]) -> np.ndarray:
        """Return all (N,) shapes in the pixels of a video's first frame, which has this `size`."""
        if self._has_map_coordinates(size):
            raise InputError(
                f"{self.path}: has map coordinates, but a video requires the pixel coordinates of "
                f"its first frame, which is {size[0]} x {size[1]} px"
            )
        return self._flip_negated_y()

    def _flip_negated_y(self) -> np.ndarray:
        shapes = self.shapes
        # QGIS displays an image with no georeference below the x axis, so y may be negated.
        if len(shapes) and np.sign(shapely.get_coordinates(shapes)[:, 1]).sum() < 0:
            shapes = shapely.transform(shapes, lambda xy: xy * (1, -1))
        return shapes

    def is_in_pixels(self, scene: PixelGrid) -> bool:
        """Return whether the layer is read in pixels. For a drone photo, it can be either."""
        if isinstance(scene.georeference, CameraGeoreference):
            return not self._has_map_coordinates(scene.size)
        return scene.georeference is None

    def _has_map_coordinates(self, size: tuple[int, int]) -> bool:
        """Decide by extent, since QGIS also assigns a CRS to a layer drawn in pixel coordinates."""
        left, bottom, right, top = shapely.total_bounds(self.shapes)
        width, height = size
        is_outside = left > width or right < 0 or bottom > height or top < -height
        may_be_degrees = max(right - left, top - bottom) < 2 and right <= 360 and abs(top) <= 90
        return self.crs is not None and (is_outside or may_be_degrees)
