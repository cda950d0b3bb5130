"""Detects changes to a scene's files without opening them, which takes ten times as long."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

from .scene import READER_VERSION
from .sidecars import find_projection_file, find_world_file
from .sources import RemoteSource
from .vrt import list_dependencies

# GDAL's other sidecars. These suffixes follow the image's name and its stem, respectively.
_NAME_SUFFIXES = ".aux.xml", ".msk", ".ovr"
_STEM_SUFFIXES = ".aux", ".ige", ".rrd", ".tab", ".rpb", ".RPB", "_rpc.txt", "_RPC.TXT"


def list_scene_files(sources: Iterable[Path | RemoteSource]) -> list[Path | RemoteSource]:
    """Return `sources`, the sources of those that are VRTs, and the sidecars that exist."""
    files = [file for source in sources for file in list_dependencies(source)]
    for path in [file for file in files if isinstance(file, Path)]:
        stem = os.path.splitext(path)[0]
        names = [f"{path}{s}" for s in _NAME_SUFFIXES] + [stem + s for s in _STEM_SUFFIXES]
        files += [Path(name) for name in names if os.access(name, os.F_OK)]
        files += filter(None, (find_world_file(path), find_projection_file(path)))
    return files


def _read_state(file: Path | RemoteSource) -> object:
    if isinstance(file, Path):
        status = file.stat()
        return status.st_size, status.st_mtime_ns
    from .gdal_api import fetch_headers  # Loading GDAL would delay detection on ordinary files.
    from .gdal_files import create_gdal_env

    with create_gdal_env(file):
        headers = fetch_headers(file.gdal_path)
    validator = headers.get("etag") or headers.get("last-modified")
    return validator and (file.identity, validator)


def compute_state_key(files: Iterable[Path | RemoteSource]) -> str | None:
    """Hash each file's size and modification time, or its HTTP validator.

    Returns:
        None if a file cannot be accessed or has no validator.
    """
    try:
        states = [_read_state(file) for file in files]
    except OSError:
        return None
    digest = hashlib.sha256(repr((READER_VERSION, states)).encode()).hexdigest()[:24]
    return digest if all(states) else None
