"""Lists of the classes that some images may show without a label, as in merged datasets."""

import functools
import re
from collections.abc import Sequence
from pathlib import Path

from fred.structures.sample import Sample, normalize_class_name

from .classes import ClassRules
from .discovery import UNLABELED_LIST, is_image_directory
from .formats.parsing import read_lines
from .report import Report

_SEPARATOR = re.compile(r"\s*[,;\t]\s*")


def _list_search_directories(directory: Path) -> list[Path]:
    """Return a directory of images, and its ancestors up to the one that holds `images/`."""
    paths = [directory.absolute(), *directory.absolute().parents[:2]]
    depth = next((n + 1 for n, path in enumerate(paths[:2]) if is_image_directory(path)), 0)
    return paths[: depth + 1]


def _read_class_list(path: Path, names_by_key: dict[str, str | None], report: Report) -> list[str]:
    """Read names that are separated by lines, commas or, if they have none themselves, spaces."""
    names = []
    for location, line in read_lines(path, comment="#"):
        for part in _SEPARATOR.split(line.strip()):
            is_name = normalize_class_name(part.strip("\"'")) in names_by_key
            for word in [part] if is_name else part.split():
                if (key := normalize_class_name(word.strip("\"'"))) not in names_by_key:
                    report.warn("unlabeled class(es) that no label has", f"{location}: {word}")
                elif name := names_by_key[key]:
                    names.append(name)
    return names


def read_unlabeled_classes(
    samples: Sequence[Sample],
    original_names: Sequence[str],
    class_names: Sequence[str],
    rules: ClassRules,
    report: Report,
) -> None:
    """Set each sample's `unlabeled_classes`, from the lists of its image and of its directories.

    Args:
        original_names, class_names: the dataset's classes before and after `rules`.
    """
    final_names = {normalize_class_name(name): name for name in class_names}
    names_by_key = {  # None for a class that `rules` drop
        normalize_class_name(name): final_names.get(normalize_class_name(rules.rename_class(name)))
        for name in (*class_names, *original_names)
    }

    @functools.cache
    def read_directory(directory: Path) -> dict[str, list[str]]:
        """Return the classes by image stem. Those of "" apply to every image."""
        lists: dict[str, list[str]] = {}
        for path in directory.glob("*"):
            if match := UNLABELED_LIST.fullmatch(path.name):
                with report.collect():
                    names = _read_class_list(path, names_by_key, report)
                    lists.setdefault(match["stem"] or "", []).extend(names)
        return lists

    @functools.cache
    def read_directories(image_directory: Path) -> list[dict[str, list[str]]]:
        return [read_directory(path) for path in _list_search_directories(image_directory)]

    for sample in samples:
        if sample.image is not None:
            directories, stems = read_directories(sample.image.parent), ("", sample.image.stem)
            names = (n for lists in directories for stem in stems for n in lists.get(stem, ()))
            sample.unlabeled_classes = tuple(dict.fromkeys(names))
