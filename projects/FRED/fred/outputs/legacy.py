"""Reads the output directories of FRED 0.1.

That release stored each scene's boxes, but no hashes of its files, so `Store` never replaces them.
"""

import functools
import os
from pathlib import Path

import numpy as np

from fred.structures.detections import Detections

from .records import read_scene_names
from .store import RECORDS_DIRECTORY

_MAX_RECORD_DELAY = 60  # seconds between writing a scene's files and its record
_read_cached_scene_names = functools.lru_cache(1)(read_scene_names)  # Every PNG needs them.


def get_legacy_record_path(directory: Path, name: str) -> Path:
    return directory / RECORDS_DIRECTORY / f"{name}.npz"


def load_legacy_detections(directory: Path, name: str) -> Detections | None:
    """Return the detections of scene `name`, without class names, or None if it has no record."""
    if not os.path.exists(path := get_legacy_record_path(directory, name)):
        return None
    with np.load(path) as arrays:
        return Detections(arrays["corners"], arrays["scores"], arrays["labels"], [])


def is_legacy_visualization(path: Path) -> bool:
    """Return whether the name, mtime and header of a PNG are those of a visualization of 0.1."""
    if path.name.endswith(".boxes.png"):
        return True
    record_path = get_legacy_record_path(path.parent, path.stem)
    if not os.path.exists(record_path) or os.path.exists(path.with_suffix(".boxes.png")):
        return False
    if abs(record_path.stat().st_mtime - path.stat().st_mtime) > _MAX_RECORD_DELAY:
        return False
    with path.open("rb") as file:
        header = file.read(43)
    # OpenCV writes the IDAT chunk directly after IHDR, at the fastest compression level.
    is_from_opencv = header[37:41] == b"IDAT" and header[42] < 0x40
    return is_from_opencv and path.name not in _read_cached_scene_names(path.parent.resolve())
