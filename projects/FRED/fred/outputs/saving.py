"""`Detections.save`, which writes one file in the format of its suffix."""

import os
from pathlib import Path

from PIL import Image

from fred.structures.detections import Detections
from fred.utils.errors import InputError
from fred.utils.files import create_atomic_path
from fred.visualization.png import encode_png

from .formats import write_detection_layer
from .tables import build_box_table, write_table

_IMAGE_SUFFIXES = ".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff"
_SUFFIXES = *_IMAGE_SUFFIXES, ".csv", ".geojson", ".gpkg"


def save_detections(detections: Detections, path: Path) -> None:
    """Write a visualization, a table or a GIS layer atomically."""
    suffix, info = path.suffix, detections.source_info
    suffix = suffix.lower() if suffix.lower() in _IMAGE_SUFFIXES else suffix
    if suffix not in _SUFFIXES:
        raise InputError(f"{path}: the suffix must be one of {', '.join(_SUFFIXES)}")
    if info.file and path.exists() and info.file.exists() and os.path.samefile(path, info.file):
        raise InputError(f"{path}: is the source image, and will not be replaced")
    with create_atomic_path(path) as partial:
        if suffix == ".png":
            partial.write_bytes(encode_png(detections.plot()))
        elif suffix in _IMAGE_SUFFIXES:
            Image.fromarray(detections.plot()).save(partial)
        elif suffix == ".csv":
            constants = {"image": info.file.name} if info.file else {}
            write_table(partial, build_box_table(detections, **constants))
        else:
            write_detection_layer(partial, detections)
