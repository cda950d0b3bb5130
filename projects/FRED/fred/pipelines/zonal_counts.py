"""Counts the objects of each class in each zone, and measures how much of each zone was searched.

An object is in the zone that contains its center. Each date is counted separately.
"""

import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import shapely

from fred.imagery.vector_layers import PolygonLayer
from fred.outputs.equal_area import build_projection, compute_areas, project_pixels, project_shapes
from fred.outputs.footprint import Footprint, compute_search_area, find_zones
from fred.outputs.store import Store
from fred.outputs.tables import make_unique_name, write_table
from fred.outputs.vector import convert_to_rfc7946, write_layer
from fred.structures.detections import Detections
from fred.structures.features import Columns

from .scene_overlaps import ProjectedScene, find_unique_boxes

logger = logging.getLogger(__name__)

ZONE_TABLE, ZONE_GEOJSON, ZONE_GEOPACKAGE = "zones.csv", "zones.geojson", "zones.gpkg"
# Centers are offset by this many pixels, so that one on the border of two zones counts only once.
CENTER_OFFSET = (1e-6, 1.7e-6)
_MIN_PIXEL_OVERLAP = 0.5  # A narrower overlap of a zone and a scene is coordinate rounding.
_COVERAGE_TOLERANCE = 0.01  # the fraction of a zone that may be unsearched without a warning


class ZoneCounts(NamedTuple):
    """The result for Z zones."""

    counts: dict[str, np.ndarray]  # (Z,) by class name
    coverage: np.ndarray  # (Z,) the searched fraction of each zone's area


class ZoneRows(NamedTuple):
    """The R rows of the zone table, ordered by zone and date."""

    zone_indices: np.ndarray  # (R,)
    dates: np.ndarray  # (R,) ISO 8601 text, or None
    values: ZoneCounts  # of shape (R,)


class _SceneZones(NamedTuple):
    """The K zones that a scene has searched pixels in. Shapes are in its pixels."""

    detections: Detections
    labels: np.ndarray  # (N,) each box's index in the counted classes, or -1
    footprint: Footprint
    zone_indices: np.ndarray  # (K,)
    shapes: np.ndarray  # (K,)
    searched: np.ndarray  # (K,) the searched part of each shape


def _intersect_zones(
    layer: PolygonLayer, footprint: Footprint, aoi: PolygonLayer | None
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the last three fields of `_SceneZones`."""
    zone_indices, shapes = find_zones(footprint, layer)
    search_area = footprint.valid_pixels & compute_search_area(footprint, aoi)
    search_area = shapely.buffer(search_area, 0)  # This drops the lines of an intersection.
    shapely.prepare(search_area)
    searched, is_partial = shapes.copy(), ~shapely.contains(search_area, shapes)
    searched[is_partial] = shapely.buffer(shapes[is_partial] & search_area, 0)
    areas = shapely.area(searched)
    is_wide = 2 * areas > _MIN_PIXEL_OVERLAP * shapely.length(searched)
    selected = is_wide | (2 * areas > shapely.area(shapes))
    return zone_indices[selected], shapes[selected], searched[selected]


def _compute_coverage(
    parts: dict[int, list[shapely.Geometry]], zone_count: int, zone_areas: np.ndarray
) -> np.ndarray:
    """Return the (Z,) covered fractions. `zone_areas` has the area of each zone in `parts`."""
    coverage = np.zeros(zone_count)
    coverage[list(parts)] = [shapely.union_all(part).area for part in parts.values()] / zone_areas
    return coverage


def _combine_georeferenced(
    layer: PolygonLayer, scenes: Sequence[_SceneZones]
) -> tuple[list[np.ndarray], np.ndarray]:
    """Return each scene's (N,) mask of the boxes to count, and the (Z,) coverage."""
    georeferences = [s.footprint.georeference for s in scenes if s.footprint.georeference]
    projection = build_projection(*min(g.to_degrees(np.zeros(2)).tolist() for g in georeferences))
    projected, parts = [], defaultdict(list)
    for scene, georeference in zip(scenes, georeferences, strict=True):
        detections, footprint = scene.detections, scene.footprint
        shapes = np.append(scene.searched, footprint.valid_pixels)
        *searched, valid_pixels = project_shapes(shapes, georeference, projection)
        for zone_index, shape in zip(scene.zone_indices, searched, strict=True):
            parts[zone_index].append(shape)
        corners = project_pixels(detections.corners.astype(float), georeference, projection)
        gsd = footprint.gsd or 1.0
        projected.append(
            ProjectedScene(corners, scene.labels, detections.scores, valid_pixels, gsd)
        )
    zone_areas = compute_areas(layer.shapes[list(parts)], layer.crs)
    return find_unique_boxes(projected), _compute_coverage(parts, len(layer.shapes), zone_areas)


def _compute_pixel_coverage(layer: PolygonLayer, scenes: Sequence[_SceneZones]) -> np.ndarray:
    """Return the (Z,) coverage of zones in pixel coordinates, which apply to every image."""
    parts = defaultdict(list)
    for scene in scenes:
        for zone_index, shape in zip(scene.zone_indices, scene.searched, strict=True):
            parts[zone_index].append(shape)
    return _compute_coverage(parts, len(layer.shapes), shapely.area(layer.shapes[list(parts)]))


def count_in_zones(
    layer: PolygonLayer,
    results: Iterable[tuple[Detections, Footprint]],
    class_names: Sequence[str],
    aoi: PolygonLayer | None = None,
) -> ZoneCounts:
    """Count the objects of `class_names` in `results`, each once even if several scenes show it."""
    class_indices = {name: index for index, name in enumerate(class_names)}
    scenes = []
    for detections, footprint in results:
        labels = np.array([class_indices.get(name, -1) for name in detections.class_names], int)
        overlap = _intersect_zones(layer, footprint, aoi)
        if len(overlap[0]):
            scenes.append(_SceneZones(detections, labels[detections.labels], footprint, *overlap))
    pixel_scenes = [scene for scene in scenes if layer.is_in_pixels(scene.footprint)]
    georeferenced = [scene for scene in scenes if not layer.is_in_pixels(scene.footprint)]
    masks = [np.ones(len(scene.labels), bool) for scene in pixel_scenes]
    coverage = _compute_pixel_coverage(layer, pixel_scenes)
    if georeferenced:
        unique, map_coverage = _combine_georeferenced(layer, georeferenced)
        masks, coverage = masks + unique, np.maximum(coverage, map_coverage)

    counts = np.zeros((len(class_names), len(layer.shapes)), int)
    for scene, mask in zip(pixel_scenes + georeferenced, masks, strict=True):
        boxes = np.flatnonzero(mask & (scene.labels >= 0))
        centers = shapely.points(scene.detections.corners[boxes].mean(1) + CENTER_OFFSET)
        zone, box = shapely.STRtree(centers).query(scene.shapes, "contains")
        np.add.at(counts, (scene.labels[boxes[box]], scene.zone_indices[zone]), 1)
    # Rounding to significant digits keeps the coverage of a very large zone above 0.
    coverage = np.array([float(f"{fraction:.4g}") for fraction in coverage.clip(max=1)])
    return ZoneCounts(dict(zip(class_names, counts, strict=True)), coverage)


def stack_dates(results: Iterable[tuple[str | None, ZoneCounts]]) -> ZoneRows:
    """Return a row for each zone and date with coverage, and one for each zone without any.

    Args:
        results: the counts of each date, in order. Scenes without a date have the date None.
    """
    parts = []
    for date, (counts, coverage) in results:
        indices = np.flatnonzero(coverage)
        table = np.column_stack([*counts.values(), coverage])[indices]  # (R, K + 1)
        parts.append((indices, np.full(len(indices), date, object), table))
    unsearched = np.setdiff1d(np.arange(len(coverage)), np.concatenate([p[0] for p in parts]))
    zeros = np.zeros((len(unsearched), len(counts) + 1))
    parts.append((unsearched, np.full(len(unsearched), None), zeros))
    indices, dates, table = map(np.concatenate, zip(*parts, strict=True))
    order = np.argsort(indices, kind="stable")
    counts = dict(zip(counts, table[order, :-1].astype(int).T, strict=True))
    return ZoneRows(indices[order], dates[order], ZoneCounts(counts, table[order, -1]))


def _build_columns(layer: PolygonLayer, rows: ZoneRows) -> tuple[Columns, dict[str, str]]:
    """Return the zones' fields or numbers, the date, counts and coverage, and their dtypes."""
    computed: Columns = {"date": rows.dates} if any(rows.dates) else {}
    dtypes = {"coverage": "float64"} | dict.fromkeys(computed, "datetime64[D]")
    for class_name, counts in rows.values.counts.items():
        name = make_unique_name(class_name, ["coverage", *computed])
        computed[name], dtypes[name] = counts.astype(object), "int64"
        computed[name][rows.values.coverage == 0] = None
    computed["coverage"] = rows.values.coverage
    fields = layer.fields or {"zone": np.arange(1, len(layer.shapes) + 1)}
    columns: Columns = {}
    for field_name, values in fields.items():
        name = field_name
        if name.casefold() in map(str.casefold, computed):
            name = make_unique_name(f"zone_{name}", [*fields, *computed, *columns])
        columns[name] = values[rows.zone_indices]
        dtypes[name] = layer.dtypes.get(field_name, "object")
    return columns | computed, dtypes


def write_zones(
    store: Store, layer: PolygonLayer, rows: ZoneRows, file_names: Sequence[str]
) -> None:
    """Write `rows` to each of `file_names`, which are among the `ZONE_` constants."""
    columns, dtypes = _build_columns(layer, rows)
    # A feature ID is unique, so it is dropped if a zone has several rows.
    feature_ids = layer.feature_ids if len(rows.dates) == len(layer.shapes) else None
    options: dict[str, Any] = dict(name="zones", dtypes=dtypes, feature_ids=feature_ids)
    for file_name in file_names:
        with store.open_output(file_name) as path:
            if file_name == ZONE_TABLE:
                write_table(path, columns)
            else:
                is_geojson = file_name == ZONE_GEOJSON
                shapes = convert_to_rfc7946(layer.shapes, layer.crs) if is_geojson else layer.shapes
                write_layer(path, shapes[rows.zone_indices], columns, layer.crs, **options)
    if len(indices := np.unique(rows.zone_indices[rows.values.coverage < 1 - _COVERAGE_TOLERANCE])):
        logger.warning(
            f"{len(indices)} zone(s), such as number {indices[0] + 1}, lie partly or entirely "
            "outside the searched pixels; the column 'coverage' has the searched fraction"
        )
