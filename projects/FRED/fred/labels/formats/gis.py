"""Parses GIS layers: GeoJSON, GeoPackage and Shapefile, in any CRS."""

import functools
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from fred.imagery.vector_layers import (
    PixelGrid,
    PolygonLayer,
    check_geojson,
    open_vector_file,
    read_features,
)
from fred.labels.report import Report
from fred.structures.features import Columns
from fred.structures.georeference import is_geographic
from fred.structures.sample import normalize_class_name
from fred.utils.errors import InputError

from . import gis_roles
from .labels import NO_AREA, Labels
from .parsing import check_count, check_size, parse_difficulty, read_json
from .shapes import Shape, make_open_shapes

_FALLBACK_FIELDS = ["type", "name"]  # These are used only if their values resemble classes.
_MAX_UNIQUE_NAMES = 4  # A field with this few values need not repeat any to hold classes.
DEFAULT_CLASS = "object"
_NO_CLASS_FIELD = "layer(s) with no class field, read as one class; --class-field can name one"


@dataclass
class LabelLayer(PolygonLayer):
    """A layer of objects, or of labeled areas. Each of its shapes is a single part."""

    name: str  # the layer's name, or the file's stem if the file has one layer
    has_classes: bool  # whether a class field, or its name among several layers, gives the classes
    is_drawn: bool  # False for an area that `fred convert` derived from ignored regions
    declares_pixels: bool  # whether the file states that it is in pixels, as FRED's outputs do
    is_area: bool  # whether it holds the labeled area, not objects
    classes: np.ndarray  # (N,) names
    source_locations: np.ndarray  # (N,) the file and feature of each shape, for messages

    @functools.cached_property
    def is_in_degrees(self) -> bool:
        """Whether it has points in longitude and latitude, which would also be valid pixels."""
        if self.crs is None or not (shapely.get_dimensions(self.shapes) < 2).any():
            return False
        points = shapely.get_coordinates(self.shapes)
        is_compact = 0 < np.ptp(points, axis=0).max() < 2
        return self.path.suffix.lower() == ".csv" or (is_compact and is_geographic(self.crs))


def _format_name(value: Any) -> str:
    if isinstance(value, float):  # pyogrio reads an integer column with nulls as floats.
        return "" if np.isnan(value) else f"{value:.15g}"
    return "" if value is None else str(value)


def _resembles_classes(values: np.ndarray) -> bool:
    """Return whether a field is mostly non-empty and has repeated values, unlike unique names."""
    names = [name for name in map(_format_name, values.tolist()) if name.strip()]
    has_repeats = len(names) <= _MAX_UNIQUE_NAMES or len(set(names)) <= 0.8 * len(names)
    return has_repeats and len(names) > len(values) / 2


def _find_class_field(path: Path, fields: Columns, requested: str | None) -> str | None:
    names = {name.lower(): name for name in fields}
    if requested and requested.lower() not in names:
        raise InputError(f"{path}: has no field {requested!r}; its fields are {list(fields)}")
    fallbacks = [n for n in _FALLBACK_FIELDS if n in names and _resembles_classes(fields[names[n]])]
    candidates = [requested.lower()] if requested else gis_roles.CLASS_FIELDS + fallbacks
    return next((names[name] for name in candidates if name in names), None)


def _extract_parts(
    shapes: np.ndarray, locations: np.ndarray, is_area: bool, report: Report
) -> tuple[np.ndarray, np.ndarray]:
    """Return the polygons, points and lines in (N,) `shapes`, and the index of each one's shape."""
    for location in locations[shapely.is_missing(shapes) | shapely.is_empty(shapes)]:
        report.warn(NO_AREA, location)
    points, indices = shapely.get_coordinates(shapes, return_index=True)
    if len(invalid := indices[~np.isfinite(points).all(1)]):
        raise InputError(f"{locations[invalid[0]]}: has a coordinate that is not a finite number")
    parts, indices = shapely.get_parts(shapes, return_index=True)
    is_valid = shapely.get_type_id(parts) == shapely.GeometryType.POLYGON
    if not is_area:  # A double click repeats a line's last point.
        others = shapely.remove_repeated_points(parts[~is_valid])
        is_valid[~is_valid] = shapely.get_num_coordinates(others) <= 2
    expected = "a polygon" if is_area else "a polygon, a point or a line of two points"
    for part, location in zip(parts[~is_valid], locations[indices[~is_valid]], strict=True):
        report.errors.append(f"{location}: is a {part.geom_type}, not {expected}")
    is_valid &= ~shapely.is_empty(parts)
    return parts[is_valid], indices[is_valid]


def read_layers(
    path: Path,
    stems: Container[str],
    class_field: str | None,
    report: Report,
    skipped_layer: str | None = None,
) -> list[LabelLayer]:
    """Return the layers of a file. Reports that FRED wrote are skipped.

    Args:
        stems: the stems of the dataset's images.
        skipped_layer: the name of a layer that holds no labels.
    """
    check_size(path)
    document = read_json(path) if path.suffix.lower().endswith("json") else {}
    document = document if isinstance(document, dict) else {}
    with open_vector_file(path) as file:
        import pyogrio

        names = [name for name, geometry in pyogrio.list_layers(file) if geometry is not None]
        for name in names:
            check_count(pyogrio.read_info(file, layer=name)["features"], path)
        tables = [read_features(file, name) for name in names]

    layers = []
    for name, (crs, shapes, fields) in zip(names, tables, strict=True):
        if name == skipped_layer:
            continue
        source = f"{path}, layer {name}" if len(names) > 1 else str(path)
        layer_name = name if len(names) > 1 else path.stem
        if any(gis_roles.is_report_layer(n, fields, stems) for n in {name, layer_name}):
            report.warn("layer(s) of FRED's zone counts or review, not read as labels", source)
            continue
        declares_pixels = str(document.get("coordinates_in")).startswith("pixels")
        is_converted_area = declares_pixels and path.stem.endswith(".area") and not fields
        if is_converted_area and gis_roles.strip_area_suffix(path.stem) not in stems:
            report.warn("labeled area(s) without an image, left out", source)
            continue
        check_geojson(path, document, shapes)
        locations = np.array([f"{source}, feature {n + 1}" for n in range(len(shapes))], object)
        is_area = gis_roles.is_area_layer(layer_name, fields, stems)
        parts, indices = _extract_parts(shapes, locations, is_area, report)

        has_classes = len(names) > 1
        classes = np.full(len(shapes), name if len(names) > 1 else DEFAULT_CLASS, object)
        if len(shapes) and not is_area:
            if key := _find_class_field(path, fields, class_field):
                classes[:] = [_format_name(value) for value in fields.pop(key).tolist()]
                has_classes |= bool(class_field) or key.lower() in gis_roles.CLASS_FIELDS
            elif other_fields := [key for key in fields if key.lower() not in ("id", "fid")]:
                report.warn(_NO_CLASS_FIELD, f"{source} ({', '.join(other_fields)})")
        layers.append(
            LabelLayer(
                path,
                crs,
                shapes=parts,
                fields={key: values[indices].astype(object) for key, values in fields.items()},
                name=layer_name,
                has_classes=has_classes,
                is_drawn=document.get("drawn") is not False,
                declares_pixels=declares_pixels,
                is_area=is_area,
                classes=classes[indices],
                source_locations=locations[indices],
            )
        )
    return layers


def find_ambiguous_layers(
    layers: Sequence[LabelLayer], stems: Container[str], has_other_labels: bool
) -> Iterator[str]:
    """Yield an error for each file without classes that may hold zones or an area, not objects.

    Args:
        stems: the stems of the dataset's images.
        has_other_labels: whether files in other formats label some images.
    """
    layers = [layer for layer in layers if not layer.is_area and len(layer.shapes)]
    classified = [layer for layer in layers if layer.has_classes]
    known_classes = {normalize_class_name(name) for layer in classified for name in layer.classes}
    for layer in layers:
        if layer.has_classes or layer.name in stems:
            continue
        # The `name` field of a few zones resembles a class field, but its values are unique.
        names = set(map(normalize_class_name, layer.classes))
        is_repeated = len(names) < len(set(layer.source_locations)) and names != {DEFAULT_CLASS}
        if is_repeated or names & known_classes:
            continue
        may_be_area = gis_roles.has_area_suffix(layer.name) and len(layers) > 1
        if known_classes or has_other_labels or may_be_area:
            yield (
                f"{layer.path}: has no class field, so it may hold objects, zones or the labeled "
                f"area; add a field `class`, move it out of the dataset, or name it "
                f"area{layer.path.suffix}"
            )


def _convert_shape(shape: shapely.Geometry) -> Shape:
    if isinstance(shape, shapely.Polygon):
        return Shape(shapely.get_coordinates(shape.exterior))
    return make_open_shapes(shapely.get_coordinates(shape), is_line=True)[0]


def project_labels(
    scene: PixelGrid, layers: list[LabelLayer], report: Report
) -> tuple[list[Labels], shapely.Geometry | None]:
    """Return the objects of each object layer, and the labeled area, in the pixels of `scene`."""
    labels_by_layer, areas = [], []
    for layer in layers:
        if layer.declares_pixels:
            indices, shapes = layer.select_in_pixel_coordinates(scene)
        elif scene.georeference is None and layer.is_in_degrees:
            continue
        else:
            indices, shapes = layer.project_to_pixels(scene, clip=layer.is_area)
        if layer.is_area:
            areas.append(shapely.union_all(shapely.make_valid(shapes)))
            continue
        labels_by_layer.append(labels := Labels(layer.path, "GIS", size=scene.size))
        for index, shape in zip(indices, shapes, strict=True):
            extras = {key: values[index] for key, values in layer.fields.items()}
            difficult = parse_difficulty(_format_name(extras.pop("difficult", None)))
            with report.collect(location := layer.source_locations[index]):
                labels.add(location, _convert_shape(shape), layer.classes[index], difficult, extras)
    area = shapely.union_all(areas) & shapely.box(0, 0, *scene.size) if areas else None
    return labels_by_layer, area
