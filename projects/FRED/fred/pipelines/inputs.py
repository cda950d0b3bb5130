"""Finds the scenes and videos of a command, and gives each a key and a file stem."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fred.imagery.listing import MAX_INPUTS, make_unique_names
from fred.imagery.sources import BandFiles, RemoteSource, list_source_files
from fred.imagery.video import VIDEO_SUFFIXES
from fred.outputs.dota import UNSAFE_IN_FILE_NAMES
from fred.outputs.records import STAC_KEY_PREFIX, get_scene_key
from fred.utils.errors import InputError

from .input_expansion import InputExpander, ListedScene
from .input_lists import Failure, format_reference

type Source = Path | RemoteSource
type SceneSource = Source | BandFiles


class Input(NamedTuple):
    """One scene or video."""

    source: SceneSource  # the first of `merged_sources`, if there are any
    key: str  # its identifier in the output directory, which is stable across runs
    stem: str  # the preferred stem of its output files
    merged_sources: Sequence[SceneSource] = ()
    datetime: str | None = None  # a STAC item's time, as ISO 8601 text in UTC
    reference: str | None = None  # as in `ListedScene`
    source_location: str | None = None  # the "file:line" of a list that names it

    @property
    def sources(self) -> Sequence[SceneSource]:
        return self.merged_sources or [self.source]

    @property
    def files(self) -> list[Source]:
        return [file for source in self.sources for file in list_source_files(source)]

    @property
    def is_video(self) -> bool:
        is_one_file = not (self.merged_sources or self.datetime)
        return is_one_file and self.files[0].suffix.lower() in VIDEO_SUFFIXES

    def make_failure(self, message: str) -> Failure:
        """Return a failure whose message names this input."""
        if not any(str(file) in message for file in self.files):
            message = f"{self.source}: {message}"
        origins = self.source_location, self.datetime and f"item {self.stem}"
        message = ": ".join([*filter(None, origins), message])
        return Failure(message, self.reference or format_reference(self.files[0]), self.key)


def _identify_files(source: SceneSource, output_directory: Path) -> list[str]:
    return [get_scene_key(file, output_directory) for file in list_source_files(source)]


def _build_input(scene: ListedScene, output_directory: Path) -> Input:
    """Return the input of `scene`. Only a STAC item gets its stem here."""
    assert scene.source is not None
    key, stem, time = _identify_files(scene.source, output_directory)[0], "", None
    if (item := scene.item) is not None:
        # An ID is unique only within its collection.
        key = f"{STAC_KEY_PREFIX}{item.collection or os.path.dirname(key)}/{item.id}"
        stem, time = _sanitize_stem(str(item.id).lstrip(".")), item.datetime
    return Input(scene.source, key, stem, (), time, scene.reference, scene.source_location)


def _sanitize_stem(name: str) -> str:
    return UNSAFE_IN_FILE_NAMES.sub("_", name) or "image"


def _is_same_scene(first: Input, second: Input, output_directory: Path) -> bool:
    """Return whether two inputs with one key are the same scene."""
    if first.datetime is None:  # Within one command, another token may select another object.
        return isinstance(first.source, Path) or first.source == second.source
    keys = (_identify_files(item.source, output_directory) for item in (first, second))
    return first.datetime == second.datetime and next(keys) == next(keys)


def _merge_by_date(inputs: Iterable[Input]) -> list[Input]:
    groups = defaultdict(list)
    for item in inputs:
        groups[item.datetime and item.datetime[:10]].append(item)
    merged = []
    for date, items in groups.items():
        digest = hashlib.sha256(os.fsencode("\0".join(sorted(i.key for i in items)))).hexdigest()
        stem, sources = f"merged-{date}" if date else "merged", [item.source for item in items]
        time = min((item.datetime for item in items if item.datetime), default=None)
        lines = "\n".join(item.reference or format_reference(item.files[0]) for item in items)
        merged.append(Input(sources[0], f"merged/{digest}", stem, sources, time, lines))
    return merged


def find_inputs(
    arguments: Iterable[Any], output_directory: Path, merge: bool, expander: InputExpander
) -> tuple[list[Input], list[Failure]]:
    """Return the scenes and videos of `arguments`, each once, and what could not be listed.

    With `merge`, the inputs of each date form one scene, and so do those without a date.
    """
    by_key: dict[str, Input] = {}
    failures, names = [], []
    for argument in arguments:
        names.append(str(argument))
        for scene in expander.expand_argument(argument):
            if scene.error is not None:
                message = ": ".join(filter(None, (scene.source_location, scene.error)))
                failures.append(Failure(message, scene.reference or ""))
            else:
                item = _build_input(scene, output_directory)
                while not _is_same_scene(by_key.setdefault(item.key, item), item, output_directory):
                    item = item._replace(key=f"{item.key}'")
            if len(by_key) + len(failures) > MAX_INPUTS:
                raise InputError(f"{argument}: exceeds the limit of {MAX_INPUTS:,} inputs")
    # A mosaic without some of its rasters would look complete.
    if failures and (merge or not by_key):
        others = f" (and {len(failures) - 1} more errors)" if len(failures) > 1 else ""
        raise InputError(failures[0].message + others)
    if (expander.assets or expander.datetime) and not expander.has_read_stac:
        raise InputError("--asset and --datetime require a STAC input, but no input is one")
    if not by_key:
        noun = "matching STAC items" if expander.has_read_stac else "images"
        raise InputError(f"found no {noun} in {', '.join(names[:10]) or 'the inputs'}")
    if merge:
        return _merge_by_date(by_key.values()), failures
    unnamed = [item for item in by_key.values() if not item.stem]
    for item, stem in zip(unnamed, make_unique_names([i.files[0] for i in unnamed]), strict=True):
        is_local = isinstance(item.source, Path)
        by_key[item.key] = item._replace(stem=stem if is_local else _sanitize_stem(stem))
    return list(by_key.values()), failures
