"""An audit's windows as a GeoPackage, for QGIS."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import shapely

from fred.imagery.vector_layers import open_vector_file, read_features
from fred.labels.duplicates import merge_layers
from fred.labels.formats import gis
from fred.labels.report import Report
from fred.outputs.footprint import Footprint
from fred.outputs.geopackage import Layer, add_qgis_style, build_layered_geopackage
from fred.structures.georeference import WGS84, CameraGeoreference, reproject
from fred.structures.sample import Sample
from fred.utils.errors import InputError
from fred.visualization.boxes import get_class_colors

from .plan import AuditPlan

GEOPACKAGE = "windows.gpkg"
_WINDOWS, _DETECTIONS, _MISSED = "windows", "detections", "missed"
_TRUE_VALUES = {"true", "1", "1.0"}  # pyogrio reads a Boolean column with nulls as floats.
_STATUS_EXPRESSION = "if(\"reviewed\", 'reviewed', 'to review')"
_STATUS_COLORS = {"to review": "#ffd000", "reviewed": "#808080"}


def is_displayable(footprint: Footprint) -> bool:
    """Return whether QGIS draws a scene at its position on a map."""
    return not isinstance(footprint.georeference, CameraGeoreference | None)


def write_review_layers(directory: Path, plan: AuditPlan, objects: Mapping[int, Sample]) -> None:
    """Write the windows, and the `objects` of each scene index that intersect them."""
    georeferences = [grid.footprint.georeference for grid in plan.grids]
    crs = georeferences[0] and georeferences[0].crs
    crs = WGS84 if any(other and other.crs != crs for other in georeferences) else crs

    def project_shapes(shapes: np.ndarray, scene_index: int) -> np.ndarray:
        if (source := georeferences[scene_index]) is None:
            return shapely.transform(shapes, lambda xy: xy * (1, -1))
        return shapely.transform(shapes, lambda xy: reproject(source.to_map(xy), source.crs, crs))

    window_shapes, boxes, parts = np.empty(len(plan.windows), object), [], []
    for scene_index, windows in plan.group_windows().items():
        shapes, sample = np.array([window.shape for window in windows]), objects[scene_index]
        window_shapes[[w.number - 1 for w in windows]] = project_shapes(shapes, scene_index)
        rows = shapely.STRtree(sample.get_polygons()).query(shapes, "intersects")[1]
        parts.append(sample.select(np.unique(rows)))
        boxes.append(project_shapes(shapely.polygons(parts[-1].corners), scene_index))
    window_columns = {
        "number": np.array([window.number for window in plan.windows]),
        "reviewed": np.zeros(len(plan.windows), bool),
        "scene": np.array([plan.grids[w.scene_index].footprint.name for w in plan.windows], object),
    }
    box_columns = {
        "class": np.concatenate([part.classes for part in parts]),
        "score": np.concatenate([part.extras["score"] for part in parts]),
    }
    layers = {
        _MISSED: Layer(np.zeros(0, object), {"class": np.zeros(0, object)}, "Point"),
        _DETECTIONS: Layer(np.concatenate(boxes), box_columns),
        _WINDOWS: Layer(window_shapes, window_columns),
    }
    data = build_layered_geopackage(layers, crs)
    colors = dict(zip(plan.class_names, get_class_colors(len(plan.class_names)), strict=True))
    data = add_qgis_style(data, _MISSED, "class", colors, is_point=True, is_editable=True)
    data = add_qgis_style(data, _DETECTIONS, "class", colors, is_editable=True)
    data = add_qgis_style(data, _WINDOWS, _STATUS_EXPRESSION, _STATUS_COLORS, label_column="number")
    (directory / GEOPACKAGE).write_bytes(data)


def _read_marks(path: Path, window_count: int) -> np.ndarray:
    """Return the (S,) mask of the windows that are marked as reviewed."""
    with open_vector_file(path) as file:
        fields = read_features(file, _WINDOWS)[2]
    if missing := sorted({"number", "reviewed"} - fields.keys()):
        raise InputError(f"{path}: the layer {_WINDOWS} has no field {missing[0]!r}")
    is_true = [str(value).lower() in _TRUE_VALUES for value in fields["reviewed"].tolist()]
    return np.isin(np.arange(1, window_count + 1), fields["number"][is_true])


def read_review_layers(
    directory: Path, plan: AuditPlan, report: Report
) -> tuple[np.ndarray, list[Sample]]:
    """Return the (S,) mask of reviewed windows, and each one's objects in its scene's pixels.

    Every layer except that of the windows holds objects, so a user can add a layer of lines.
    """
    path = directory / GEOPACKAGE
    is_marked = _read_marks(path, len(plan.windows))
    layers = gis.read_layers(path, (), None, report, _WINDOWS)
    if _DETECTIONS not in [layer.name for layer in layers]:
        raise InputError(f"{path}: has no layer {_DETECTIONS}")
    for layer in layers if len(plan.class_names) == 1 else ():
        layer.classes[layer.classes == ""] = plan.class_names[0]
    samples = {}
    for scene_index, windows in plan.group_windows().items():
        footprint = plan.grids[scene_index].footprint
        labels = merge_layers(gis.project_labels(footprint, layers, report)[0], report)
        objects = labels.to_sample(footprint.name, None, report)
        index = shapely.STRtree(objects.get_polygons())
        for window in windows:
            samples[window.number] = objects.select(np.sort(index.query(window.shape)))
    return is_marked, [samples[window.number] for window in plan.windows]
