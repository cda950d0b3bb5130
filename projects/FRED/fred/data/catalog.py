"""Datasets in Detectron2's catalogs. Importing this module registers DOTA.

The names are `dota_v1.0_train` and so on, for v1.0, v1.5 and v2.0 and for train, val, trainval and
test. datasets/README.md shows the layout. A name that the user has registered is not replaced.
"""

import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from detectron2.data import DatasetCatalog, MetadataCatalog

from fred.imagery.images import open_scene
from fred.labels.dataset import checked, read_dataset, read_splits
from fred.labels.discovery import list_dataset_files
from fred.structures.sample import Sample
from fred.utils.errors import InputError

from .records import from_records, to_record

_V1_CLASSES = (
    "plane baseball-diamond bridge ground-track-field small-vehicle large-vehicle ship "
    "tennis-court basketball-court storage-tank soccer-ball-field roundabout harbor swimming-pool "
    "helicopter"
)
DOTA_CLASSES = {
    "v1.0": _V1_CLASSES.split(),
    "v1.5": f"{_V1_CLASSES} container-crane".split(),
    "v2.0": f"{_V1_CLASSES} container-crane airport helipad".split(),
}
DOTA_HEADING_CLASSES = ["plane", "small-vehicle", "large-vehicle", "ship", "helicopter"]


@dataclass
class _CatalogEntry:
    """A catalog entry: Detectron2 calls it for dataset dicts, and FRED loads its samples."""

    load_samples: Callable[[], list[Sample]]
    class_names: list[str]

    def __call__(self) -> list[dict[str, Any]]:
        return [to_record(sample, self.class_names) for sample in self.load_samples()]


def get_samples(name: str) -> tuple[list[Sample], list[str]]:
    """Return the samples and class names of any registered dataset."""
    if name not in DatasetCatalog:
        raise InputError(f"no dataset is registered as {name!r}; to use a directory, set data.root")
    entry = DatasetCatalog[name]
    if isinstance(entry, _CatalogEntry):
        return list(entry.load_samples()), list(entry.class_names)
    records = entry()  # Some loaders fill in the metadata, so this comes first.
    class_names = MetadataCatalog.get(name).get("thing_classes")
    if not class_names:
        raise InputError(f"dataset {name!r} requires thing_classes in MetadataCatalog")
    return from_records(records, class_names), list(class_names)


def _register_entry(name: str, entry: _CatalogEntry, **metadata: Any) -> None:
    """Register a dataset. It replaces one that FRED registered, but never the user's."""
    if name in DatasetCatalog and not isinstance(DatasetCatalog[name], _CatalogEntry):
        raise InputError(f"dataset {name!r} is already registered outside FRED; use another name")
    for catalog in (DatasetCatalog, MetadataCatalog):
        catalog.pop(name, None)
    DatasetCatalog.register(name, entry)
    MetadataCatalog.get(name).set(
        evaluator_type="dota", thing_classes=entry.class_names, **metadata
    )


def register_samples(name: str, samples: Sequence[Sample], class_names: list[str]) -> None:
    _register_entry(name, _CatalogEntry(functools.partial(list, samples), class_names))


def register_dataset(
    name: str, directory: str | Path, class_names: Sequence[str] | None = None
) -> list[str]:
    """Read, validate and register a directory in any supported format, and return the names.

    A directory with splits gives `<name>_train` and `<name>_val`; one without gives `name`.
    """
    dataset = checked(read_dataset(directory, class_names=class_names))
    splits = {f"{name}_{split}": samples for split, samples in dataset.splits.items()}
    splits = splits if len(splits) > 1 else {name: dataset.samples}
    for split_name, samples in splits.items():
        register_samples(split_name, samples, dataset.class_names)
    return list(splits)


def _load_dota(version: str, split: str) -> list[Sample]:
    root = Path(os.environ.get("DETECTRON2_DATASETS", "datasets")).expanduser() / f"dota_{version}"
    if not root.exists():  # One download holds the labels of several versions.
        root = next(root.parent.glob("[Dd][Oo][Tt][Aa]"), root)
    if split == "trainval":
        return _load_dota(version, "train") + _load_dota(version, "val")
    source = list_dataset_files(root / split, version)
    if not source.images or not (source.labels or split == "test"):
        raise InputError(
            f"DOTA {version} {split} is missing. Expected, with the scenes unsplit:\n"
            f"  {root}/train/images/P0000.png, ...\n  {root}/train/labelTxt/P0000.txt, ...\n"
            f"  {root}/val/images/, {root}/val/labelTxt/\n  {root}/test/images/\n"
            "Set DETECTRON2_DATASETS to look elsewhere, or data.root=DIR for another dataset."
        )
    if split != "test":
        return checked(read_splits({split: source}, class_names=DOTA_CLASSES[version])).samples
    samples = []
    for image in source.images:
        with open_scene(image) as scene:
            samples.append(Sample(image.stem, image, size=scene.size))
    return samples


for _version, _classes in DOTA_CLASSES.items():
    for _split in ("train", "val", "trainval", "test"):
        if (_name := f"dota_{_version}_{_split}") not in DatasetCatalog:
            _register_entry(
                _name,
                _CatalogEntry(functools.partial(_load_dota, _version, _split), _classes),
                heading_classes=DOTA_HEADING_CLASSES,
                score_difficult=_version == "v1.5",  # Its official scripts score all objects.
            )
