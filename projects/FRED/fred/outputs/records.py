"""The per-scene state of an output directory: the file stem, and the latest detections."""

import functools
import hashlib
import io
import itertools
import json
import os
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import shapely

from fred.imagery.scene import Scene
from fred.imagery.sources import BandFiles, RemoteSource, parse_source
from fred.imagery.vector_layers import PolygonLayer
from fred.structures.detections import Detections
from fred.structures.features import Columns, build_layer_shapes
from fred.utils.errors import InputError
from fred.utils.files import truncate_name

from .footprint import Footprint, compute_zone_region
from .store import RECORDS_DIRECTORY, Store
from .tables import format_value

STAC_KEY_PREFIX = "stac:"  # followed by the collection, "/" and the ID of an item
_NAMES_FILE = "names.json"
_BOX_ARRAYS = "corners", "scores", "labels"
_MAX_SUFFIX_BYTES = len(".boxes.png")


def get_scene_key(source: Path | RemoteSource, directory: Path) -> str:
    """Return the identifier of `source`: a relative path, so that inputs and outputs can move."""
    if isinstance(source, RemoteSource):
        return source.identity
    path, directory = Path(os.path.realpath(source)), directory.resolve()
    return os.path.relpath(path, directory) if path.anchor == directory.anchor else str(path)


def read_scene_names(directory: Path) -> dict[str, str]:
    """Return the stem of each scene's files in `directory`, by scene key."""
    path = directory / RECORDS_DIRECTORY / _NAMES_FILE
    try:
        return json.loads(path.read_bytes())
    except FileNotFoundError:
        return {}
    except ValueError as error:
        raise InputError(f"{path}: is not valid JSON; delete it, or change --output") from error


def reserve_names(
    store: Store,
    keys: Sequence[str],
    stems: Sequence[str],
    is_available: Callable[[int, str], bool],
) -> list[str]:
    """Return the stem of each scene's files: that of an earlier run, or else a new, unique one.

    Args:
        is_available: whether the existing files allow the scene at an index to use a name.
    """
    with store.acquire_lock():
        names = read_scene_names(store.directory)
        used_names = {name.casefold() for name in names.values()}
        last_numbers: dict[str, int] = {}  # Without these, many equal stems take quadratic time.
        for index, (key, stem) in enumerate(zip(keys, stems, strict=True)):
            if key in names:
                continue
            name, number = stem, last_numbers.get(stem, 1)
            while name.casefold() in used_names or not is_available(index, name):
                number += 1
                name = truncate_name(stem, f"-{number}", _MAX_SUFFIX_BYTES)
            names[key], last_numbers[stem] = name, number
            used_names.add(name.casefold())
        with store.open_replacement(store.records_directory / _NAMES_FILE) as path:
            path.write_text(json.dumps(names))
    return [names[key] for key in keys]


def compute_input_key(scene: Scene, datetime: str | None, source_keys: Sequence[str]) -> str:
    """Return the cache key of `scene`, with the time and the assets of a STAC item."""
    # Two assets of an item may have the same size and modification time.
    return scene.compute_cache_key() + (f" {datetime} {list(source_keys)}" if datetime else "")


class ResumeState(NamedTuple):
    """What `--resume` needs to skip a scene without opening it."""

    state_key: str  # from `compute_state_key`
    is_scale_automatic: bool  # whether the command had no --scales
    is_probed: bool
    scale_description: str
    default_formats: list[str]
    zones_key: str | None  # identifies the layer for which the footprint is complete


@dataclass
class SceneRecord:
    """The saved result of a finished scene."""

    cache_key: str  # a hash of the model, the options and the image
    detections: Detections
    table: Columns  # its rows of `detections.csv`
    # Records of format 2 have none of the following.
    settings: dict[str, Any] | None = None  # from `Settings.to_dict`
    sources: Sequence[str] = ()  # the keys of its input, or of the merged rasters
    footprint: Footprint | None = None  # set once the scene has been counted in zones
    scale: float = 1.0  # the scale that was chosen by probing
    video_tables: dict[str, Columns] = field(default_factory=dict)  # a video's rows, by file name
    # Records of FRED 0.4 and earlier have none of the following.
    datetime: str | None = None  # a STAC item's time, as ISO 8601 text in UTC
    wgs84_corners: np.ndarray | None = None  # (N, 4, 2) counterclockwise, if georeferenced
    resume_state: ResumeState | None = None
    file_counts: Sequence[int] = ()  # how many of `sources` form each image; by default one

    @property
    def date(self) -> str | None:
        return self.datetime and self.datetime[:10]

    @property
    def lacks_wgs84_corners(self) -> bool:
        return "longitude" in self.table and self.wgs84_corners is None

    def resolve_sources(self, key: str, directory: Path) -> list[Path | RemoteSource | BandFiles]:
        """Return the images of the scene `key`. A URL lacks its query and its credentials.

        Args:
            directory: the output directory.
        """
        sources, directory = map(parse_source, self.sources or [key]), directory.resolve()
        files = (
            Path(os.path.normpath(directory / s)) if isinstance(s, Path) else s for s in sources
        )
        counts = self.file_counts or [1] * max(len(self.sources), 1)
        groups = [tuple(itertools.islice(files, count)) for count in counts]
        return [BandFiles(group) if len(group) > 1 else group[0] for group in groups]

    def update_wgs84_corners(self, scene: Scene) -> bool:
        """Compute `wgs84_corners` if they are missing. Return whether they were."""
        if is_missing := self.lacks_wgs84_corners:
            corners = self.detections.label_corners
            rings = shapely.get_coordinates(build_layer_shapes(corners, scene.georeference, True))
            self.wgs84_corners = rings.reshape(-1, 5, 2)[:, :4]
        return is_missing

    def update_footprint(
        self, scene: Scene, zones: PolygonLayer | None, aoi: PolygonLayer | None
    ) -> bool:
        """Compute the footprint that counting in `zones` needs. Return whether it has changed."""
        if zones is None:
            return False
        region = compute_zone_region(scene, zones, aoi)
        if self.footprint is not None and self.footprint.covers(region):
            return False
        self.footprint = Footprint.compute(scene, region)
        return True


def _get_record_path(directory: Path, name: str) -> Path:
    digest = hashlib.sha256(os.fsencode(name)).hexdigest()[:32]
    return directory / RECORDS_DIRECTORY / "scenes" / f"{digest}.npz"


def get_record_mtime(directory: Path, name: str) -> int:
    """Return when the record of scene `name` was saved, in nanoseconds, or 0 if there is none."""
    path = _get_record_path(directory, name)
    return path.stat().st_mtime_ns if path.exists() else 0


def save_record(store: Store, name: str, record: SceneRecord) -> None:
    detections = record.detections
    groups = {"columns": detections.columns, "table": record.table}
    lists = {key: {n: v.tolist() for n, v in group.items()} for key, group in groups.items()}
    metadata = dict(
        stamp=record.cache_key,
        class_names=detections.class_names,
        settings=record.settings,
        sources=record.sources,
        footprint=record.footprint and record.footprint.to_dict(),
        scale=record.scale,
        datetime=record.datetime,
        wgs84_corners=None if record.wgs84_corners is None else record.wgs84_corners.tolist(),
        resume_state=record.resume_state,
        file_counts=record.file_counts,
        video_tables={
            file_name: {key: list(map(format_value, v.tolist())) for key, v in table.items()}
            for file_name, table in record.video_tables.items()
        },
    )
    with store.open_replacement(_get_record_path(store.directory, name)) as path:
        np.savez(
            path,
            corners=detections.corners,
            scores=detections.scores,
            labels=detections.labels,
            facts=np.bytes_(json.dumps(metadata | lists)),
        )


@functools.lru_cache(4096)
def _parse_array_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype]:
    return np.lib.format.read_array_header_1_0(io.BytesIO(header))


def _read_array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    """Read an array as `np.load` does, which spends most of its time on parsing the header."""
    data = archive.read(f"{name}.npy")
    offset = data.index(b"\n", np.lib.format.MAGIC_LEN + 2) + 1
    shape, is_fortran, dtype = _parse_array_header(data[np.lib.format.MAGIC_LEN : offset])
    values = np.frombuffer(data, dtype, offset=offset)
    return values.reshape(shape, order="F" if is_fortran else "C").copy()


def load_record(directory: Path, name: str) -> SceneRecord | None:
    """Return the record of scene `name`, or None if it is missing or corrupt."""
    try:
        with zipfile.ZipFile(io.BytesIO(_get_record_path(directory, name).read_bytes())) as archive:
            metadata = json.loads(_read_array(archive, "facts").item())
            corners, scores, labels = (_read_array(archive, key) for key in _BOX_ARRAYS)
    except (FileNotFoundError, EOFError, ValueError, zipfile.BadZipFile):
        return None
    groups = metadata["columns"], metadata["table"]
    columns, table = ({key: np.array(values) for key, values in group.items()} for group in groups)
    wgs84_corners, resume_state = metadata.get("wgs84_corners"), metadata.get("resume_state")
    return SceneRecord(
        metadata["stamp"],
        Detections(corners, scores, labels, metadata["class_names"], None, columns),
        table,
        metadata.get("settings"),
        metadata.get("sources", ()),
        Footprint.from_dict(metadata["footprint"]) if metadata.get("footprint") else None,
        metadata.get("scale", 1.0),
        {
            file_name: {key: np.array(values, object) for key, values in table.items()}
            for file_name, table in metadata.get("video_tables", {}).items()
        },
        metadata.get("datetime"),
        None if wgs84_corners is None else np.reshape(wgs84_corners, (-1, 4, 2)),
        resume_state and ResumeState(*resume_state),
        metadata.get("file_counts", ()),
    )
