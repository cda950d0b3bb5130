"""Selects the scenes of an output directory that its combined files describe.

These are the scenes of the running command, and the earlier scenes that were detected with the
same settings and whose inputs are unchanged.
"""

import os
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fred.imagery.file_states import compute_state_key, list_scene_files
from fred.imagery.scene import Scene
from fred.imagery.sources import list_source_files
from fred.imagery.vector_layers import PolygonLayer
from fred.outputs.footprint import compute_zone_region
from fred.outputs.legacy import get_legacy_record_path
from fred.outputs.migration import migrate_record
from fred.outputs.records import (
    SceneRecord,
    compute_input_key,
    get_record_mtime,
    load_record,
    read_scene_names,
    save_record,
)
from fred.outputs.settings import Settings, compute_zones_key
from fred.outputs.store import Store
from fred.utils.errors import InputError

_OUTDATED = "it is from an earlier release, and this command may give a different result"


class _StaleError(Exception):
    """The scene is not current. The message is the reason."""


@dataclass
class Selection:
    """The scenes of an output directory, by name."""

    directory: Path
    cache_keys: dict[str, str] = field(default_factory=dict)  # of the selected scenes
    names_by_date: dict[str | None, list[str]] = field(default_factory=dict)
    header: dict[str, None] = field(default_factory=dict)  # the columns of their tables
    excluded: dict[str, str] = field(default_factory=dict)  # the reason for each other scene

    def load_records(self, names: Iterable[str] | None = None) -> Iterator[tuple[str, SceneRecord]]:
        """Yield the records of `names`, by default all, so that memory holds only one."""
        for name in self.cache_keys if names is None else names:
            if record := load_record(self.directory, name):
                yield name, record


@dataclass
class SceneSelector:
    """Checks the records in `store` against `settings` and against their inputs.

    Args:
        open_sources: opens the images of `SceneRecord.resolve_sources` as one scene.
        zones: also update each selected record's footprint for this layer.
    """

    store: Store
    settings: Settings
    open_sources: Callable[[Sequence[Any]], Scene]
    zones: PolygonLayer | None

    def select(
        self, succeeded: Mapping[str, bool], previous: Container[str], needs_wgs84: bool = False
    ) -> Selection:
        """Select scenes. Of two that share an input, the more recently used one is selected.

        Args:
            succeeded: the outcome of each input of the running command, by name.
            previous: the names of the previous selection.
            needs_wgs84: whether the records must have their `wgs84_corners`.
        """
        directory, selection = self.store.directory, Selection(self.store.directory)
        keys = {name: key for key, name in read_scene_names(directory).items()}
        zones_key = compute_zones_key(self.zones)
        headers: set[tuple[str, ...]] = set()
        users: dict[str, str] = {}  # the selected scene that uses each input

        def get_sort_key(name: str) -> tuple[bool, bool, int]:
            return name in succeeded, name in previous, get_record_mtime(directory, name)

        def is_superseded(name: str, other: str) -> bool:
            """STAC items of one command, or of one selection, may share a raster."""
            return not any(name in group and other in group for group in (succeeded, previous))

        for name in sorted(keys, key=get_sort_key, reverse=True):
            record = load_record(directory, name)
            if record is None and os.path.exists(get_legacy_record_path(directory, name)):
                selection.excluded[name] = _OUTDATED
            if record is None or not record.detections.class_names:  # A video has no classes.
                continue
            sources = record.sources or [keys[name]]
            try:
                if not succeeded.get(name, True):
                    raise _StaleError("its input failed")
                if any(is_superseded(name, users[key]) for key in sources if key in users):
                    raise _StaleError("a later command used its input, with or without --merge")
                # Format 2 stored the settings only in the cache key, which `_check_input` compares.
                if record.settings and (options := self.settings.find_differences(record.settings)):
                    raise _StaleError(f"it was detected with a different {', '.join(options)}")
                lacks_corners = needs_wgs84 and record.lacks_wgs84_corners
                has_same_zones = record.resume_state and record.resume_state.zones_key == zones_key
                is_complete = (has_same_zones or self._has_footprint(record)) and not lacks_corners
                if name not in succeeded or not is_complete:
                    self._check_input(name, record, keys[name], is_complete)
            except _StaleError as reason:
                selection.excluded[name] = str(reason)
                continue
            users.update(dict.fromkeys(sources, name))
            headers.add(tuple(record.table))
            selection.cache_keys[name] = record.cache_key
            selection.names_by_date.setdefault(record.date, []).append(name)
        # The order in which the scenes finished must not affect the order of the columns.
        for header in sorted(headers, key=lambda header: (-len(header), header)):
            selection.header |= dict.fromkeys(header)
        selection.cache_keys = dict(sorted(selection.cache_keys.items()))
        return selection

    def _check_input(self, name: str, record: SceneRecord, key: str, is_complete: bool) -> None:
        """Check that the input of the scene `key` is unchanged, and complete `record` from it."""
        sources = record.resolve_sources(key, self.store.directory)
        files = [file for source in sources for file in list_source_files(source)]
        paths = [file for file in files if isinstance(file, Path)]
        is_remote = len(paths) < len(files)
        if record.settings is None and (is_remote or key.startswith("merged/")):
            raise _StaleError(_OUTDATED)
        if not all(map(os.path.isfile, paths)):
            raise _StaleError("its input was renamed or deleted")
        if is_remote:  # The credentials of a URL are not stored, so it is not opened.
            if not self._has_footprint(record):
                raise _StaleError("it is remote, and its coverage of these zones is unknown")
            if not is_complete:
                raise _StaleError("it is remote, and an earlier release stored no map coordinates")
            return
        state = record.resume_state
        if is_complete and state and state.state_key == compute_state_key(list_scene_files(paths)):
            return
        try:
            with self.open_sources(sources) as scene:
                is_updated = migrate_record(record, scene, self.settings)
                input_key = compute_input_key(scene, record.datetime, record.sources)
                cache_key = self.settings.compute_cache_key(input_key, record.scale)
                if record.cache_key != cache_key:
                    raise _StaleError("its input has changed" if record.settings else _OUTDATED)
                is_updated |= record.update_wgs84_corners(scene)
                is_updated |= record.update_footprint(scene, self.zones, self.settings.aoi)
        except InputError as error:
            raise _StaleError(f"its input cannot be read ({error})") from error
        if is_updated:
            save_record(self.store, name, record)

    def _has_footprint(self, record: SceneRecord) -> bool:
        """Return whether `record` can be counted in `zones` without opening its input."""
        footprint = record.footprint
        if self.zones is None or footprint is None:
            return self.zones is None
        return footprint.covers(compute_zone_region(footprint, self.zones, self.settings.aoi))
