"""Lookup of the image that a label file, or a path within one, refers to."""

import functools
import itertools
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from fred.imagery.listing import IMAGE_SUFFIXES, make_unique_names
from fred.utils.errors import InputError

_UPLOAD_PREFIX = re.compile(r"^[0-9a-f]{8}(-|__)")  # Label Studio prepends this to file names.


def parse_path(text: str) -> Path:
    """Parse a POSIX or Windows path."""
    return Path(text.replace("\\", "/"))


def get_image_stem(path: Path) -> str:
    """Return the stem of an image that is named with or without its suffix."""
    return path.stem if path.suffix.lower() in IMAGE_SUFFIXES else path.name


def _sanitize_upload_name(name: str) -> str:
    """Apply Django's rule for the names of uploaded files, which Label Studio uses."""
    return re.sub(r"[^-\w.]", "", name.strip().replace(" ", "_")).casefold()


def _compute_similarity(first: Sequence[str], second: Sequence[str]) -> tuple[int, int]:
    """Count the parts that two paths share: aligned at their ends, and at any position."""
    pairs = zip(reversed(first), reversed(second), strict=False)
    return sum(a == b for a, b in pairs), len({*first} & {*second})


def _get_directory_key(path: Path) -> tuple[str, ...]:
    return tuple(part.casefold() for part in path.parts[:-1])


class ImageIndex:
    """Images by name. Paths in label files are often stale, so directories only break ties."""

    def __init__(self, images: Iterable[Path]) -> None:
        self._paths = paths = list(dict.fromkeys(images))
        self._by_name: dict[str, dict[tuple[str, ...], list[Path]]] = defaultdict(dict)
        self._directories = {_get_directory_key(image) for image in paths}
        self._get_ranking = functools.lru_cache(maxsize=16)(self._rank_directories)
        for image, name in zip(paths, make_unique_names(paths), strict=True):
            for key in {image.name.casefold(), image.stem.casefold(), name.casefold()}:
                self._by_name[key].setdefault(_get_directory_key(image), []).append(image)

    @functools.cached_property
    def _by_upload_name(self) -> dict[str, dict[tuple[str, ...], list[Path]]]:
        """The images by the names and stems that they get when uploaded to Label Studio."""
        index: dict[str, dict[tuple[str, ...], list[Path]]] = defaultdict(dict)
        for image in self._paths:
            # Browsers on macOS may send decomposed accents, which the rule removes.
            forms = itertools.product(("NFC", "NFD"), (image.name, image.stem))
            names = itertools.starmap(unicodedata.normalize, forms)
            for key in set(map(_sanitize_upload_name, names)):
                index[key].setdefault(_get_directory_key(image), []).append(image)
        return index

    def __contains__(self, name: object) -> bool:
        return str(name).casefold() in self._by_name

    def _rank_directories(self, directory: tuple[str, ...]) -> list[list[tuple[str, ...]]]:
        """Group the images' directories by descending similarity to `directory`."""
        groups = defaultdict(list)
        for other in self._directories:
            groups[_compute_similarity(directory, other)].append(other)
        return [groups[similarity] for similarity in sorted(groups, reverse=True)]

    def find(self, path: Path) -> Path | None:
        """Return the image that `path` refers to. Raise `InputError` if it is ambiguous."""
        names = [path.name, path.stem]
        matches = [self._by_name.get(name.casefold()) for name in names]
        if not any(matches) and _UPLOAD_PREFIX.match(path.name):
            names = [_UPLOAD_PREFIX.sub("", name) for name in names]
            matches = [self._by_upload_name.get(_sanitize_upload_name(name)) for name in names]
            matches += [self._by_name.get(name.casefold()) for name in names]
        by_key = next(filter(None, matches), {})
        groups = self._get_ranking(_get_directory_key(path)) if len(by_key) > 1 else [list(by_key)]
        for keys in groups:
            images = sorted(image for key in keys for image in by_key.get(key, ()))
            if len(images) > 1:
                raise InputError(f"{path}: matches both {images[0]} and {images[1]}; rename one")
            if images:
                return images[0]
        return None
