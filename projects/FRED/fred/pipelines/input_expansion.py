"""Expands directories, lists, S3 prefixes and STAC documents into the scenes that they name."""

import functools
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import shapely

from fred.imagery.listing import IMAGE_SUFFIXES, list_files
from fred.imagery.sources import BandFiles, RemoteSource, parse_source
from fred.imagery.vector_layers import PolygonLayer
from fred.imagery.video import VIDEO_SUFFIXES
from fred.outputs.equal_area import densify_shapes
from fred.outputs.legacy import is_legacy_visualization
from fred.outputs.vector import convert_to_rfc7946
from fred.utils.errors import InputError
from fred.visualization.png import is_fred_visualization

from .input_lists import (
    LIST_SUFFIXES,
    ListLine,
    add_selector,
    format_line_reference,
    format_reference,
    has_secrets,
    read_list,
    resolve_line,
)

if TYPE_CHECKING:
    from fred.imagery.stac import StacEntry, StacReader

type Source = Path | RemoteSource

_STAC_SUFFIXES = {".geojson", ".json"}
_STAC_API_PATH = re.compile(r"/(search|collections/[^/]+(/items(/[^/]+)?)?)/?$")


class ListedScene(NamedTuple):
    """A scene, or the error that prevented listing one or more scenes."""

    source: Source | BandFiles | None
    reference: str | None = None  # its line in a list, unless that is `format_reference(source)`
    item: "StacEntry | None" = None
    error: str | None = None
    source_location: str | None = None  # the "file:line" that names it

    @property
    def selector(self) -> str | None:
        """The scene's name within a list or a STAC document."""
        if self.item is not None:
            return self.item.id
        return self.source.identity if isinstance(self.source, RemoteSource) else None


def _is_visualization(path: Path) -> bool:
    try:
        is_png = path.suffix == ".png"
        return is_png and (is_fred_visualization(path) or is_legacy_visualization(path))
    except OSError:  # The failure is reported when the file is opened as an image.
        return False


@dataclass
class InputExpander:
    """Lists scenes. The fields are the options that select STAC items and their assets."""

    assets: Sequence[str] = ()
    datetime: str | None = None
    aoi: PolygonLayer | None = None
    has_read_stac: bool = field(default=False, init=False)
    references: list[str] = field(default_factory=list, init=False)  # of the arguments so far

    @functools.cached_property
    def _stac_reader(self) -> "StacReader":
        from fred.imagery.stac import StacReader  # Other inputs do not wait for pystac's import.
        from fred.imagery.stac_items import ItemQuery, parse_time_range

        area = None
        if (aoi := self.aoi) is not None and aoi.crs is not None:
            shapes = convert_to_rfc7946(densify_shapes(aoi.shapes), aoi.crs)
            shapely.prepare(area := shapely.union_all(shapely.make_valid(shapes)))
        time_range = parse_time_range(self.datetime) if self.datetime else None
        return StacReader(ItemQuery(self.assets, time_range, area))

    def expand_argument(self, argument: Any) -> Iterator[ListedScene]:
        """Yield the scenes of a path, a URL or a `pystac.Item`."""
        if self.datetime:
            _ = self._stac_reader  # An invalid range fails the command, not each input.
        if isinstance(argument, str | os.PathLike | RemoteSource):
            self.references.append(format_reference(source := parse_source(argument)))
            yield from self._expand_source(source, ())
            return
        self.has_read_stac = True
        self.references.append(str(argument))
        for entry in self._stac_reader.read_item(argument):
            reference = format_reference(entry.document) if entry.document else f"# {entry.id!r}"
            yield ListedScene(entry.source, reference, entry, entry.error)

    def _expand_source(self, source: Source, lists: tuple[Path, ...]) -> Iterator[ListedScene]:
        """Yield the scenes of `source`, which the last of the nested `lists` names."""
        # The list keeps the credentials of `source`, so the failed scenes refer to the list.
        container = lists[-1] if lists and has_secrets(source) else source
        try:
            if isinstance(source, Path) and os.path.isdir(source):
                paths = list_files(source, IMAGE_SUFFIXES)
                yield from (ListedScene(path) for path in paths if not _is_visualization(path))
            elif source.suffix.lower() in LIST_SUFFIXES:
                yield from self._expand_list(source, lists)
            elif objects := _list_prefix(source):
                yield from map(ListedScene, objects)
            elif self._is_stac(source):
                yield from self._expand_stac(source, format_reference(container))
            elif container is source:
                yield ListedScene(source)
            else:
                selector = ListedScene(source).selector
                yield ListedScene(source, add_selector(format_reference(container), selector))
        except InputError as error:
            yield ListedScene(None, format_reference(container), error=str(error))

    def _is_stac(self, source: Source) -> bool:
        if (suffix := source.suffix.lower()) in _STAC_SUFFIXES:
            return True
        if isinstance(source, Path) or source.is_s3 or suffix in IMAGE_SUFFIXES | VIDEO_SUFFIXES:
            return False
        return bool(_STAC_API_PATH.search(str(source))) or self._stac_reader.serves_json(source)

    def _expand_stac(self, source: Source, container: str) -> Iterator[ListedScene]:
        self.has_read_stac = True
        for entry in self._stac_reader.read_items(source):
            if entry.document is not None and not has_secrets(entry.document):
                reference = format_reference(entry.document)
            else:
                reference = add_selector(container, entry.id)
            yield ListedScene(entry.source, reference, entry, entry.error)

    def _expand_list(self, path: Source, lists: tuple[Path, ...]) -> Iterator[ListedScene]:
        if isinstance(path, RemoteSource):
            raise InputError(f"{path}: a list of inputs must be a local file; download it first")
        if any(other.resolve() == path.resolve() for other in lists):
            raise InputError(f"{path}: the list includes itself")
        selections = defaultdict(list)
        for line in read_list(path):
            if line.selector is None:
                yield from self._expand_line(line, (*lists, path))
            else:
                selections[line.text].append(line)
        for lines in selections.values():
            yield from self._select_scenes(lines, (*lists, path))

    def _expand_line(self, line: ListLine, lists: tuple[Path, ...]) -> Iterator[ListedScene]:
        try:
            scenes = self._expand_source(resolve_line(line.text, lists[-1].parent), lists)
        except InputError as error:
            reference = format_line_reference(line, lists[-1])
            scenes = iter([ListedScene(None, reference, error=str(error))])
        for scene in scenes:
            yield scene._replace(source_location=scene.source_location or line.source_location)

    def _select_scenes(
        self, lines: Sequence[ListLine], lists: tuple[Path, ...]
    ) -> Iterator[ListedScene]:
        """Yield the scenes that `lines` select from one list or STAC document."""
        selected = {line.selector: line for line in lines}
        missing, cause = dict(selected), None
        for scene in self._expand_line(lines[0], lists):
            if scene.selector in selected:
                missing.pop(scene.selector, None)
                yield scene
            elif scene.selector is None:
                cause = cause or scene.error
        for selector, line in missing.items():
            error = cause or f"{line.text}: has no scene {selector} that matches the options"
            reference = format_line_reference(line, lists[-1])
            yield ListedScene(None, reference, None, error, line.source_location)


def _list_prefix(source: Source) -> list[RemoteSource]:
    """Return the images under `source` if it is an S3 prefix, or else an empty list."""
    if isinstance(source, Path) or not source.is_s3:
        return []
    is_prefix = str(source).endswith("/") or len(source.path.parts) == 1
    if not is_prefix and source.suffix[1:2].isalpha():
        return []
    from fred.imagery.s3_listing import list_s3_prefix

    try:
        objects = list_s3_prefix(source, IMAGE_SUFFIXES)
    except InputError:
        if is_prefix:
            raise
        return []  # It may be an object without a suffix, in a bucket that denies listing.
    if is_prefix and not objects:
        raise InputError(f"found no images in {source}")
    return objects
