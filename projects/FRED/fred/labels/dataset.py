"""Reading and validation of a dataset: its classes, splits, errors and warnings."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fred.structures.sample import Sample
from fred.utils.errors import InputError

from .area import filter_to_labeled_area, infer_areas
from .classes import ClassRules, count_classes, unify_classes
from .discovery import SplitFiles
from .label_types import infer_label_types
from .reading import SplitReader
from .report import Report
from .splits import find_splits
from .unlabeled_classes import read_unlabeled_classes
from .validation import inspect_images, report_suspect_labels

logger = logging.getLogger(__name__)


@dataclass
class Dataset:
    class_names: list[str]
    splits: dict[str, list[Sample]]  # keyed by a subset of "train", "val" and "test"
    format: str
    report: Report

    @property
    def samples(self) -> list[Sample]:
        return [sample for split in self.splits.values() for sample in split]


def _remove_training_images(splits: dict[str, list[Sample]], report: Report) -> None:
    """Remove from val and test the image files that are also in train."""
    if "train" not in splits or len(splits) == 1:
        return
    train_images = {sample.image.resolve() for sample in splits["train"] if sample.image}
    for split in splits.keys() - {"train"}:
        samples, splits[split] = splits[split], []
        for sample in samples:
            if sample.image is not None and sample.image.resolve() in train_images:
                report.warn(f"{split} image(s) also in train, removed from {split}", sample.image)
            else:
                splits[split].append(sample)


def _apply_class_rules(
    dataset: Dataset, rules: ClassRules, declared: Sequence[str] | None, other_names: Sequence[str]
) -> None:
    names = sorted({*count_classes(dataset.samples), *(declared or ()), *other_names})
    for option in rules.find_unmatched_names(names):
        if "train" in dataset.splits:
            message = f"{option}: the labels have no such class, only {', '.join(names)}"
            dataset.report.errors.append(message)
        else:  # The class may be in a split that was not read.
            dataset.report.warn("option(s) naming a class that this split lacks", option)
    unsized_names = {name for s in dataset.samples for name in s.classes[s.is_unsized]}
    for name in sorted(filter(rules.is_ignored, unsized_names)):
        dataset.report.errors.append(
            f"--ignore {name}: points and lines mark no region; mark them as difficult instead"
        )
    for samples in dataset.splits.values():
        samples[:] = map(rules.apply, samples)
    if declared is not None:
        declared = [rules.rename_class(name) for name in declared if rules.is_kept(name)]
    dataset.class_names = unify_classes(dataset.samples, declared, dataset.report)
    read_unlabeled_classes(dataset.samples, names, dataset.class_names, rules, dataset.report)


def read_splits(
    sources: dict[str, SplitFiles],
    *,
    class_names: Sequence[str] | None = None,
    class_field: str | None = None,
    classes: Sequence[str] | None = None,
    ignore: Sequence[str] | None = None,
    rename: Mapping[str, str] | None = None,
    other_names: Sequence[str] = (),
    labels_only: bool = False,
    decode_all: bool = False,
    infer_area: bool = True,
    image_count: int | None = None,
) -> Dataset:
    """Read and validate labels and images. Pass the result to `checked` before using it.

    Args:
        class_names: the only classes allowed. By default, those listed or used by the data.
        class_field: the field of a GIS layer, or the XML tag, that holds the class.
        classes: the classes to keep, by their new names. Other objects become background.
        ignore: classes that mark regions which are neither object nor background. These regions
            are subtracted from `Sample.area`.
        rename: new class names by old name. Classes that get the same name merge.
        other_names: extra names that `classes`, `ignore` and `rename` may use, such as a model's.
        labels_only: keep labels whose image is missing, and read only the headers of images.
        decode_all: decode every image, regardless of its size.
        infer_area: restrict `Sample.area` where a raster appears to be partially labeled.
        image_count: the number of images in all splits, including those not in `sources`.
    """
    report = Report()
    readers = [SplitReader(source, report, class_field, labels_only) for source in sources.values()]
    splits = {
        split: [filter_to_labeled_area(sample, report) for sample in reader.read()]
        for split, reader in zip(sources, readers, strict=True)
    }
    _remove_training_images(splits, report)
    infer_label_types(splits, report)
    formats = dict.fromkeys(name for reader in readers for name in reader.formats)
    dataset = Dataset([], splits, " and ".join(formats), report)

    georeferenced = inspect_images(splits, decode_all, labels_only, report)
    if infer_area:
        for samples, reader in zip(splits.values(), readers, strict=True):
            samples = [sample for sample in samples if sample.image]
            rasters = {s.image for s in samples} if "GIS" in reader.formats else georeferenced
            infer_areas(samples, rasters, image_count or len(samples), report)
    dataset.splits = {split: samples for split, samples in splits.items() if samples}
    if dataset.samples:
        rules = ClassRules(rename or {}, ignore or (), classes or ())
        _apply_class_rules(dataset, rules, class_names or readers[0].class_names, other_names)
        report_suspect_labels(dataset.samples, report)
    elif not report.errors:
        report.errors.append("\n".join(["no image has labels", *report.format_summary()]))
    return dataset


def _report_unused_images(dataset: Dataset, sources: dict[str, SplitFiles]) -> None:
    """Warn about images that no split labels or lists."""
    if dataset.report.errors:  # An unreadable file may contain their labels.
        return
    used = {sample.image for sample in dataset.samples}
    used |= {image for source in sources.values() for image in source.images}
    stems = {image.stem for image in used if image}
    unused = [source.candidate_images + source.other_split_images for source in sources.values()]
    for image in sorted(set().union(*unused) - used):
        if image.stem not in stems:
            dataset.report.warn("image(s) in no labeled split, skipped", image)


def read_dataset(root: str | Path, split: str | None = None, **options: Any) -> Dataset:
    """Read a dataset in any supported format and layout. `options` go to `read_splits`.

    Args:
        split: "train", "val" or "test" for that split alone, or "all". By default the result has
            "train", and "val" if there is one with objects to score. A test split serves as val
            where there is no other.
    """
    sources = find_splits(Path(root))
    if len(sources) > 1:
        options["image_count"] = len(set().union(*(s.all_images for s in sources.values())))
    test_is_val = "test" in sources and sources["test"] is sources["val"]
    skips_test = split is None and "test" in sources and not test_is_val
    if split is None:
        sources.pop("test", None)
    elif split in sources:
        sources = {split: sources[split]}
    elif split != "all":
        raise InputError(f"{root}: has no labeled {split} split, only {' and '.join(sources)}")
    elif test_is_val:
        del sources["val"]
    dataset = read_splits(sources, **options)
    if split in (None, "all") and not skips_test:
        _report_unused_images(dataset, sources)
    if test_is_val and split != "test" and dataset.splits.keys() - {"train"}:
        dataset.report.notes.append("There is no val split, so the test split is used as val")
    val = dataset.splits.get("val")
    if val and "train" in dataset.splits and all(sample.difficulty.all() for sample in val):
        dataset.report.warn("val split(s) with no object to score, not used in training", root)
        if split is None:
            del dataset.splits["val"]
    return dataset


def require_boxes(samples: Sequence[Sample], consumer: str) -> None:
    """Raise `InputError` if `samples` have points or lines, which `consumer` cannot use."""
    for sample in samples:
        for location in sample.source_locations[sample.is_unsized][:1]:
            raise InputError(
                f"{location}: is a point or a line, but {consumer} requires boxes; "
                "`fred convert --weights starter` estimates them, and --classes drops other classes"
            )


def checked(dataset: Dataset) -> Dataset:
    """Raise a dataset's errors, and log its warnings and notes."""
    dataset.report.raise_errors()
    for line in dataset.report.format_summary():
        logger.warning(line)
    for line in dataset.report.notes:
        logger.info(line)
    return dataset
