"""Selection, renaming and merging of classes."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import shapely

from fred.structures.sample import Sample, normalize_class_name
from fred.utils.errors import InputError

from .report import Report

MAX_CLASSES = 5000


def count_classes(samples: Iterable[Sample]) -> Counter[str]:
    return Counter(name for sample in samples for name in sample.classes)


@dataclass
class ClassRules:
    """The options `--rename`, `--ignore` and `--classes`, which apply in that order."""

    rename: Mapping[str, str]
    ignore: Sequence[str]
    keep: Sequence[str]

    def __post_init__(self) -> None:
        self._renamed = {normalize_class_name(old): new for old, new in self.rename.items()}
        self._ignored = set(map(normalize_class_name, self.ignore))
        self._kept = set(map(normalize_class_name, self.keep))

    def rename_class(self, name: str) -> str:
        return self._renamed.get(normalize_class_name(name), name)

    def is_ignored(self, name: str) -> bool:
        keys = map(normalize_class_name, (name, self.rename_class(name)))
        return not self._ignored.isdisjoint(keys)

    def is_kept(self, name: str) -> bool:
        is_selected = not self._kept or normalize_class_name(self.rename_class(name)) in self._kept
        return is_selected and not self.is_ignored(name)

    def find_unmatched_names(self, names: Sequence[str]) -> list[str]:
        """Return the option values that match none of `names`, such as "--classes shp"."""
        old = set(map(normalize_class_name, names))
        new = {normalize_class_name(self.rename_class(name)) for name in names}
        options = [
            ("--rename", self.rename, old),
            ("--ignore", self.ignore, old | new),
            ("--classes", self.keep, new),
        ]
        return [
            f"{option} {name}"
            for option, requested, known in options
            for name in requested
            if normalize_class_name(name) not in known
        ]

    def apply(self, sample: Sample) -> Sample:
        """Filter and rename a sample's objects, and subtract the ignored ones from its area."""
        if not (self.rename or self.ignore or self.keep):
            return sample
        names, index = np.unique(sample.classes.astype(str), return_inverse=True)
        ignored = np.array([self.is_ignored(name) for name in names], bool)[index]
        kept = np.array([self.is_kept(name) for name in names], bool)[index]
        result = sample.select(kept)
        result.classes = np.array([self.rename_class(name) for name in result.classes], object)
        result.exclude_regions(shapely.polygons(sample.corners[ignored]))
        return result


def unify_classes(samples: list[Sample], known: Sequence[str] | None, report: Report) -> list[str]:
    """Replace each class name in place with its canonical name, and return those names.

    Args:
        known: the canonical names of the only classes allowed. By default every class is allowed,
            and its most frequent variant is canonical.
    """
    counts = count_classes(samples)
    canonical: dict[str, str] = {}
    for name in known if known is not None else [name for name, _ in counts.most_common()]:
        canonical.setdefault(normalize_class_name(name), name)
    if len(canonical) > MAX_CLASSES:
        raise InputError(f"{len(canonical):,} classes exceed the limit of {MAX_CLASSES:,}")
    names = sorted(canonical.values()) if known is None else list(canonical.values())
    choices = ", ".join(names)
    mapping = {name: canonical.get(normalize_class_name(name)) for name in counts}
    for sample in samples:
        for name, location in zip(sample.classes, sample.source_locations, strict=True):
            if mapping[name] is None:
                report.errors.append(f"{location}: unknown class {name!r}; known: {choices}")
        sample.classes = np.array([mapping[name] or name for name in sample.classes], object)
    return names
