"""The files and URLs that a VRT reads."""

from contextlib import suppress
from pathlib import Path
from xml.etree import ElementTree

from fred.utils.errors import InputError

from .sources import RemoteSource, parse_source


def _list_sources(path: Path) -> list[Path | RemoteSource]:
    """Return the direct sources of a VRT, without opening them. Any other file has none."""
    sources = []
    with suppress(OSError, ElementTree.ParseError), path.open("rb") as file:
        if b"<VRTDataset" not in file.read(1024):
            return []
        file.seek(0)
        for element in ElementTree.parse(file).iter():
            if element.tag in ("SourceFilename", "SourceDataset") and element.text:
                with suppress(InputError):  # GDAL supports more URL forms than FRED does.
                    source = parse_source(element.text)
                    if isinstance(source, Path) and element.get("relativeToVRT") == "1":
                        source = (path.resolve().parent / source).resolve()
                    sources.append(source)
    return sources


def list_dependencies(source: Path | RemoteSource) -> list[Path | RemoteSource]:
    """Return `source` and, if it is a local VRT, its sources and those of nested VRTs."""
    dependencies: dict[Path | RemoteSource, None] = {}
    pending = [source]
    while pending:
        if (current := pending.pop()) not in dependencies:
            dependencies[current] = None
            pending += _list_sources(current) if isinstance(current, Path) else []
    return list(dependencies)
