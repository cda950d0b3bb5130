"""`fred convert`: a dataset in another label format, with its images and splits."""

import logging
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fred.imagery.images import open_scene
from fred.labels import writing
from fred.labels.dataset import Dataset, require_boxes
from fred.outputs.label_review import write_label_review
from fred.structures.sample import LabelType, Sample
from fred.utils.files import create_atomic_directory, encode_text, write_text

logger = logging.getLogger(__name__)

_MODEL_NOTE = """\
These labels are model-labeled in part. `fred convert` replaced {count:,} points, lines or
axis-aligned boxes with oriented boxes from the model {model}. Their classes are those of the
original labels. review.csv lists the {review_count:,} that should be checked.
"""
FORMATS = "dota", "yolo", "coco", "labelme"


def _format_split(
    samples: list[Sample], class_names: list[str], format: str
) -> Iterator[tuple[str, str]]:
    """Yield each label file's path, relative to the split's directory, and its text."""
    image_names = [sample.image_name for sample in samples]
    if format == "dota":
        yield "classes.txt", "".join(f"{name}\n" for name in class_names)
    elif format == "coco":
        yield "annotations.json", writing.format_coco(samples, class_names, image_names)
    for sample, image_name in zip(samples, image_names, strict=True):
        if format == "dota":
            yield f"labelTxt/{sample.name}.txt", writing.format_dota(sample)
        elif format == "yolo":
            yield f"labels/{sample.name}.txt", writing.format_yolo(sample, class_names)
        elif format == "labelme":  # X-AnyLabeling expects labels beside each image.
            yield f"images/{sample.name}.json", writing.format_labelme(sample, image_name)
        if sample.area is not None:
            area = writing.format_area(sample.area, sample.has_drawn_area)
            yield f"images/{sample.name}.area.geojson", area
        if sample.unlabeled_classes:
            yield writing.format_unlabeled_list(sample)


def _link_image(sample: Sample, directory: Path) -> None:
    """Hard-link a sample's image and sidecars into `directory`, or copy them if that fails."""
    assert sample.image is not None
    if sample.image.suffix.lower() == ".vrt":  # A VRT's sources are relative to the original.
        (directory / sample.image_name).symlink_to(sample.image.resolve())
        return
    with open_scene(sample.image) as scene:
        files_by_suffix = {file.name[len(sample.image.stem) :]: file for file in scene.files}
    for suffix, file in files_by_suffix.items():
        target = directory / (sample.name + suffix)
        try:
            os.link(file.resolve(), target)
        except OSError:  # The file system is a different one, or has no hard links.
            with file.open("rb") as original, target.open("xb") as copy:
                shutil.copyfileobj(original, copy)


def _warn_about_lost_information(dataset: Dataset, format: str) -> None:
    samples = dataset.samples
    difficult_count = sum(np.count_nonzero(sample.difficulty) for sample in samples)
    if difficult_count and format == "yolo":
        logger.warning(f"YOLO cannot mark the {difficult_count:,} difficult or truncated object(s)")
    hbb_count = sum(np.count_nonzero(sample.label_types == LabelType.HBB) for sample in samples)
    if hbb_count and format == "dota":
        logger.warning(
            f"DOTA's format cannot mark the {hbb_count:,} axis-aligned label(s), so they look "
            "like oriented ones; --weights converts them to oriented boxes"
        )


def _write_review(dataset: Dataset, directory: Path, model: str) -> None:
    count = sum(np.count_nonzero(s.get_extra("model_labelled")) for s in dataset.samples)
    review_count = write_label_review(directory / "review.csv", dataset.splits)
    note = _MODEL_NOTE.format(count=count, model=model, review_count=review_count)
    write_text(directory / "README.txt", note)
    logger.info(f"Oriented {count:,} labels; review.csv lists {review_count:,} to check")


def _write_files(dataset: Dataset, root: Path, format: str) -> None:
    has_splits = list(dataset.splits) != ["train"]
    prefixes = {split: f"{split}/" if has_splits else "" for split in dataset.splits}
    for split, samples in dataset.splits.items():
        directory = root / prefixes[split]
        (directory / "images").mkdir(parents=True)
        for sample in samples:
            _link_image(sample, directory / "images")
        for name, text in _format_split(samples, dataset.class_names, format):
            (directory / name).parent.mkdir(exist_ok=True)
            (directory / name).write_bytes(encode_text(text))
    if format == "yolo":
        images = {split: f"{prefix}images" for split, prefix in prefixes.items()}
        write_text(root / "data.yaml", writing.format_yaml(dataset.class_names, images))


def write_dataset(dataset: Dataset, directory: Path, format: str, model: str | None = None) -> None:
    """Write a dataset atomically into a new or empty `directory`, in one of `FORMATS`.

    Args:
        model: the name of the model that generated some of the labels, if any.
    """
    if format != "labelme":
        require_boxes(dataset.samples, f"--format {format}")
    with create_atomic_directory(directory) as staging_directory:
        _warn_about_lost_information(dataset, format)
        _write_files(dataset, staging_directory, format)
        if model is not None:
            _write_review(dataset, staging_directory, model)
