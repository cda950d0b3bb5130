"""The combined files of an output directory: Task1 files, box tables and zone counts.

Every command rewrites all of those that the directory has, from one selection of scenes.
"""

import hashlib
import json
import logging
import os
import shutil
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fred.imagery.vector_layers import PolygonLayer
from fred.labels.formats import yolo
from fred.labels.writing import format_yaml
from fred.outputs.dota import format_task_files, list_task1
from fred.outputs.geoparquet import write_geoparquet
from fred.outputs.records import get_record_mtime, get_scene_key, read_scene_names
from fred.outputs.settings import compute_zones_key
from fred.outputs.store import FileState, Store
from fred.outputs.tables import open_table
from fred.utils.errors import InputError
from fred.utils.files import find_unused_directory

from .scene_selection import SceneSelector, Selection
from .zonal_counts import (
    ZONE_GEOJSON,
    ZONE_GEOPACKAGE,
    ZONE_TABLE,
    ZoneCounts,
    count_in_zones,
    stack_dates,
    write_zones,
)

logger = logging.getLogger(__name__)

COMBINED_FORMATS = "dota", "table", "geoparquet"
_TABLE, _GEOPARQUET = "detections.csv", "detections.parquet"
_ZONE_FILES = ZONE_TABLE, ZONE_GEOJSON, ZONE_GEOPACKAGE
# "scenes" has the cache key of each scene in the combined files, and "zones" the layer's key.
# "state" shows whether the files are up to date.
_MANIFEST = "combined.json"


def _read_manifest(store: Store) -> dict[str, Any]:
    with suppress(FileNotFoundError, ValueError):  # Earlier releases wrote no manifest.
        return json.loads((store.records_directory / _MANIFEST).read_bytes())
    return {}


def _find_files(store: Store, names: Sequence[str]) -> dict[str, Path]:
    """Return the path of each of `names` that FRED wrote and that has not been edited."""
    return {name: path for name in names if (path := store.find_unchanged(name))}


def read_previous_zones(store: Store) -> PolygonLayer | None:
    """Read the layer from which the directory's zone counts were made, if both still exist."""
    key = _read_manifest(store).get("zones")
    if key and _find_files(store, _ZONE_FILES):
        with suppress(InputError):
            return PolygonLayer.read(os.path.normpath(store.directory.resolve() / key))
    return None


@dataclass
class CombinedFiles:
    """Writes the combined files that a command requests, and updates those of earlier commands.

    Args:
        formats: the command's formats.
        class_names: the model's classes.
        counted_classes: the classes that get a column in the zone counts.
    """

    selector: SceneSelector
    formats: Sequence[str]
    class_names: list[str]
    counted_classes: list[str]

    @property
    def store(self) -> Store:
        return self.selector.store

    def update(self, succeeded: Mapping[str, bool], has_new_results: bool) -> None:
        """Write the files. `succeeded` has the outcome of each input of the command, by name."""
        zones_requested = self.selector.zones is not None
        with self.store.acquire_lock("combined.lock"):
            existing, task_names = self._find_existing_files()
            if not (existing or zones_requested or {*COMBINED_FORMATS} & {*self.formats}):
                return
            if not zones_requested:  # A concurrent command may have counted other zones.
                self.selector.zones = read_previous_zones(self.store)
            manifest = _read_manifest(self.store)
            records_key = self._compute_records_key(succeeded)
            if (
                records_key
                and not has_new_results
                and manifest.get("state") == [records_key, *existing]
            ):
                return
            has_geoparquet = _GEOPARQUET in existing or "geoparquet" in self.formats
            selection = self.selector.select(succeeded, manifest.get("scenes", ()), has_geoparquet)
            cache_keys = selection.cache_keys
            previous = manifest.get("scenes", cache_keys | selection.excluded)
            removed = {k: reason for k, reason in selection.excluded.items() if k in previous}
            self._report_removed_scenes(removed)

            zone_names = [name for name in _ZONE_FILES if name in existing]
            is_changed = cache_keys != previous or (has_new_results and not manifest)
            zones_are_stale = bool(zone_names) and self.selector.zones is None and is_changed
            if existing and (removed or zones_are_stale):
                self._back_up_files(list(existing.values()))
            if zones_are_stale:
                logger.warning("The zone counts were removed; pass --zones to count these scenes")
                for name in zone_names:
                    self.store.remove(existing[name].name)
            zones_key = manifest.get("zones")
            if zones_requested:
                layer_name = ZONE_GEOPACKAGE if "gpkg" in self.formats else ZONE_GEOJSON
                zone_names = list(dict.fromkeys([ZONE_TABLE, layer_name, *zone_names]))
            if (zones := self.selector.zones) is not None:
                self._write_zones(zones, selection, zone_names)
                zones_key = get_scene_key(zones.path, self.store.directory)
            if task_names or "dota" in self.formats:
                self._write_task1(selection)
            if _TABLE in existing or "table" in self.formats:
                self._write_table(selection)
            if has_geoparquet:
                self._write_geoparquet(selection)
            state = [records_key, *self._find_existing_files()[0]]
            with self.store.open_replacement(self.store.records_directory / _MANIFEST) as path:
                path.write_text(json.dumps(dict(scenes=cache_keys, zones=zones_key, state=state)))

    def _find_existing_files(self) -> tuple[dict[str, Path], list[str]]:
        """Return the unedited combined files by name, and the names of the Task1 files."""
        entries = (self.store.get_entry(path.name) for path in list_task1(self.store.directory))
        task_names = [e.path.name for e in entries if e.state == FileState.UNCHANGED]
        return _find_files(self.store, [_TABLE, _GEOPARQUET, *_ZONE_FILES, *task_names]), task_names

    def _compute_records_key(self, succeeded: Mapping[str, bool]) -> str | None:
        """Hash all that the files depend on, or return None if inputs must be checked for that."""
        directory, zones = self.store.directory, self.selector.zones
        names = sorted(read_scene_names(directory).values())
        if not all(name in succeeded for name in names):
            return None
        scenes = [(name, succeeded[name], get_record_mtime(directory, name)) for name in names]
        zones_state = zones and (compute_zones_key(zones), get_scene_key(zones.path, directory))
        state = scenes, self.formats, zones_state, self.selector.settings.to_dict()
        return hashlib.sha256(json.dumps(state).encode()).hexdigest()

    def _report_removed_scenes(self, reasons: Mapping[str, str]) -> None:
        names_by_reason = defaultdict(list)
        for name, reason in reasons.items():
            names_by_reason[reason].append(name)
        for reason, names in names_by_reason.items():
            logger.warning(
                f"The combined files omit {len(names)} scene(s), such as {names[0]}: {reason}"
            )

    def _back_up_files(self, paths: Sequence[Path]) -> None:
        """Copy files before they lose rows, which may be the only result of a deleted input."""
        directory = find_unused_directory(self.store.records_directory / "backup")
        directory.mkdir()
        for path in paths:
            shutil.copy2(path, directory)
        logger.warning(f"The previous combined files are in {directory}")

    def _write_zones(self, zones: PolygonLayer, selection: Selection, names: Sequence[str]) -> None:
        def count_scenes(scene_names: Sequence[str]) -> ZoneCounts:
            records = (record for _, record in selection.load_records(sorted(scene_names)))
            results = ((r.detections, r.footprint) for r in records if r.footprint)
            return count_in_zones(zones, results, self.counted_classes, self.selector.settings.aoi)

        dates = sorted(selection.names_by_date, key=lambda date: date or "") or [None]
        counts = ((date, count_scenes(selection.names_by_date.get(date, ()))) for date in dates)
        write_zones(self.store, zones, stack_dates(counts), names)

    def _write_task1(self, selection: Selection) -> None:
        detections = {n: record.detections for n, record in selection.load_records()}
        texts = format_task_files(detections, self.class_names)
        for name, text in texts.items():
            # Under a numbered name, the file would be read as another class.
            if self.store.get_entry(name).is_writable:
                self.store.write_text(name, text)
            else:
                logger.warning(f"{self.store.directory / name} was edited, so it is not updated")
        for path in list_task1(self.store.directory):
            if path.name not in texts:  # Only an earlier model had this class.
                self.store.remove(path.name)

    def _write_table(self, selection: Selection) -> None:
        with self.store.open_output(_TABLE) as path, open_table(path, selection.header) as add_rows:
            for _, record in selection.load_records():
                add_rows(record.table)

    def _write_geoparquet(self, selection: Selection) -> None:
        header = selection.header
        with self.store.open_output(_GEOPARQUET) as path:
            write_geoparquet(path, selection.load_records(), header, "longitude" in header)


def write_class_names(store: Store, class_names: list[str]) -> None:
    """Write `data.yaml`. It is never replaced, because earlier YOLO files depend on its IDs."""
    path = store.directory / "data.yaml"
    if not path.exists():
        store.write_text(path.name, format_yaml(class_names))
    elif yolo.read_class_names(path) != dict(enumerate(class_names)):
        raise InputError(f"{path}: expected the model's classes {class_names}; change --output")
