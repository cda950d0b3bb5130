"""Directory listing, and unique output names for input files."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .sources import RemoteSource, parse_source

IMAGE_SUFFIXES = {".bmp", ".img", ".jp2", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".vrt", ".webp"}
MAX_INPUTS = 1_000_000  # of one command


def is_listed(relative_path: str, suffixes: set[str]) -> bool:
    """Return whether `list_files` would return a file at this POSIX path."""
    is_hidden = any(name[:1] == "." or name == "__MACOSX" for name in relative_path.split("/"))
    return not is_hidden and os.path.splitext(relative_path)[1].lower() in suffixes


def list_files(directory: Path, suffixes: set[str], recursive: bool = True) -> list[Path]:
    """Return the sorted, non-hidden files that have one of `suffixes`, in any letter case."""
    paths = []
    ancestors_by_path = {str(directory): {directory.resolve(), *directory.resolve().parents}}
    for parent, children, names in os.walk(directory, followlinks=True):
        # Following a symbolic link to an ancestor would cause an infinite loop.
        ancestors = ancestors_by_path.pop(parent)
        visible = [name for name in children if recursive and name[0] != "." and name != "__MACOSX"]
        targets = {name: Path(parent, name).resolve() for name in visible}
        children[:] = [name for name in visible if targets[name] not in ancestors]
        for name in children:
            ancestors_by_path[os.path.join(parent, name)] = ancestors | {targets[name]}
        for name in names:
            if is_listed(name, suffixes):
                paths.append(Path(parent, name))
    return sorted(paths)


def expand_directories(sources: Any) -> Iterator[Any]:
    """Yield the images of one source or an iterable of them. A directory gives its image files.

    Local files are yielded as `Path`.
    """
    is_single_array = isinstance(sources, np.ndarray) and sources.ndim < 4
    is_single = is_single_array or isinstance(sources, str | bytes | bytearray)
    for source in [sources] if is_single or not isinstance(sources, Iterable) else sources:
        source = parse_source(source) if isinstance(source, str | Path) else source
        if isinstance(source, Path) and os.path.isdir(source):
            yield from list_files(source, IMAGE_SUFFIXES)
        else:
            yield source


def make_unique_names(sources: Sequence[Path | RemoteSource]) -> list[str]:
    """Return a unique name for each source, which is normally its stem.

    If stems collide, the name is the path from the sources' common directory, joined by "_". If
    that collides too, the suffix is appended.
    """
    paths = [Path(item.path) if isinstance(item, RemoteSource) else item for item in sources]
    counts = Counter(path.stem.casefold() for path in paths)
    if len(counts) == len(paths):
        return [path.stem for path in paths]
    root = os.path.commonpath([path.absolute().parent for path in paths])
    names = []
    for path in paths:
        parts = path.absolute().relative_to(root).with_suffix("").parts
        names.append("_".join(parts) if counts[path.stem.casefold()] > 1 else path.stem)
    counts = Counter(name.casefold() for name in names)
    return [
        f"{name}_{path.suffix[1:]}" if counts[name.casefold()] > 1 else name
        for path, name in zip(paths, names, strict=True)
    ]
