"""Classifies GIS layers: objects, a labeled area, or a report that FRED wrote."""

import re
from collections.abc import Container, Mapping
from pathlib import Path

import numpy as np

GIS_SUFFIXES = {".geojson", ".gpkg", ".shp"}
CLASS_FIELDS = ["class", "class_name", "classname", "label", "category"]
_AREA_SUFFIX = re.compile(r"(^|[\W_])(area|aoi)$", re.IGNORECASE)
# With these prefixes, a name such as "study_area" is not a class, as "parking_area" is.
_AREA_PREFIX = re.compile(
    r"(.*[\W_])?(study|label(l?ed|l?ing|s)?|annotat(ed|ion)|train(ing)?|val(id(ation)?)?|test"
    r"|survey(ed)?|work(ing)?|project|site|mapped|digiti[sz]ed|my)",
    re.IGNORECASE,
)
_ZONES_NAME = re.compile(r"zones([\W_].*)?", re.IGNORECASE)
_REVIEW_FIELDS = {"outcome", "score", "class", "iou", "cause"}


def is_area_file(path: Path) -> bool:
    """Return whether `path` has the name of a labeled area, such as `area.gpkg` or `a_aoi.shp`."""
    return path.suffix.lower() in GIS_SUFFIXES and has_area_suffix(path.stem)


def has_area_suffix(name: str) -> bool:
    return bool(_AREA_SUFFIX.search(name))


def strip_area_suffix(name: str) -> str:
    """Return the raster stem in a name such as `a_area`, or "" for `area`."""
    return _AREA_SUFFIX.sub("", name)


def is_area_layer(name: str, fields: Mapping[str, np.ndarray], stems: Container[str]) -> bool:
    """Return whether a layer holds the labeled area.

    Args:
        name: the layer's name, or the file's stem if the file has one layer.
        stems: the stems of the dataset's images.
    """
    if not has_area_suffix(name) or name in stems:
        return False
    prefix = strip_area_suffix(name)
    if not prefix or prefix in stems:
        return True
    has_class_field = any(key.lower() in CLASS_FIELDS for key in fields)
    is_conventional = name.lower().endswith("aoi") or bool(_AREA_PREFIX.fullmatch(prefix))
    return is_conventional and not has_class_field


def is_report_layer(name: str, fields: Mapping[str, np.ndarray], stems: Container[str]) -> bool:
    """Return whether a layer holds the counts of `fred detect --zones`, or an evaluation review.

    The zone layer's fields come first and may have any name, such as `class`. Counts follow them.
    """
    if fields.keys() >= _REVIEW_FIELDS:
        return True
    if not _ZONES_NAME.fullmatch(name) or name in stems or len(fields) < 2:
        return False
    if fields.keys() >= {"class", "score", "bearing"}:  # detections in a raster of this name
        return False
    last_field = list(fields)[-1]
    values = fields[last_field]
    is_numeric = values.dtype.kind in "iuf" or all(value is None for value in values)
    return is_numeric and last_field.lower() not in (*CLASS_FIELDS, "id", "fid", "difficult")
