"""Validation of samples against their images, and detection of probable labeling errors."""

import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image

from fred.imagery.images import open_scene
from fred.imagery.memory_scenes import PillowScene
from fred.structures.sample import Sample
from fred.utils.errors import InputError
from fred.utils.resources import get_thread_count

from .classes import count_classes
from .report import Report

_MAX_VERIFIED_PIXELS = 1100**2  # Larger Pillow images are only decoded during tiling.
# Public benchmarks have a few images whose labels state another size. Up to this fraction of such
# images is skipped with a warning. More are an error.
_MAX_MISMATCH_FRACTION = 0.02
_EXIF_APPLIED = "image(s) whose EXIF orientation was applied; labels must fit the displayed image"
_EXIF_TRANSFORMS = {
    2: "mirrored horizontally",
    3: "rotated 180 degrees",
    4: "mirrored vertically",
    5: "transposed",
    6: "rotated 90 degrees clockwise",
    7: "transposed and rotated 180 degrees",
    8: "rotated 90 degrees counterclockwise",
}


class _ImageHeader(NamedTuple):
    size: tuple[int, int]
    is_georeferenced: bool
    exif_orientation: int  # 1 if the pixels are read as they are stored


def _read_exif_orientation(path: Path) -> int:
    with Image.open(path) as image:
        return image.getexif().get(ExifTags.Base.Orientation, 1) if "exif" in image.info else 1


def _inspect_image(
    sample: Sample, decode_all: bool, header_only: bool
) -> _ImageHeader | InputError:
    """Set a sample's resolution, and return its image's header or the error from reading it."""
    assert sample.image is not None
    try:
        with open_scene(sample.image) as scene:
            width, height = scene.size
            uses_pillow = isinstance(scene, PillowScene)
            should_decode = decode_all or not uses_pillow or width * height <= _MAX_VERIFIED_PIXELS
            if should_decode and not header_only:
                scene.verify()
            sample.gsd, sample.aspect = scene.gsd or sample.gsd, scene.aspect
            orientation = _read_exif_orientation(sample.image) if uses_pillow else 1
            return _ImageHeader(scene.size, scene.georeference is not None, orientation)
    except InputError as error:
        return InputError(str(error))  # The original's traceback would keep the pixels in memory.


def inspect_images(
    splits: dict[str, list[Sample]], decode_all: bool, header_only: bool, report: Report
) -> set[Path | None]:
    """Set each sample's image size and resolution, and return the georeferenced images.

    A sample whose labels state another size is removed from its split. One without an image stays.

    Args:
        decode_all: decode every image, regardless of its size.
        header_only: decode no image.
    """
    samples = [sample for split in splits.values() for sample in split if sample.image]
    # Pillow warns of large sizes and of malformed EXIF data.
    with warnings.catch_warnings(action="ignore"), ThreadPoolExecutor(get_thread_count()) as pool:
        results = list(pool.map(lambda s: _inspect_image(s, decode_all, header_only), samples))
    georeferenced, size_mismatches = set(), {}
    for sample, result in zip(samples, results, strict=True):
        if isinstance(result, InputError):
            report.errors.append(str(result))
            continue
        size, is_georeferenced, orientation = result
        if orientation in _EXIF_TRANSFORMS:
            report.warn(_EXIF_APPLIED, f"{sample.image} ({_EXIF_TRANSFORMS[orientation]})")
        if sample.size not in ((0, 0), size):
            text = "is {} x {} px, but its labels say {} x {}".format(*size, *sample.size)
            size_mismatches[sample.image] = text
            continue
        sample.size = size
        if is_georeferenced:
            georeferenced.add(sample.image)
        if sample.area is not None:
            sample.area &= sample.get_image_box()
        outside = (sample.corners.min(1) >= size) | (sample.corners.max(1) <= 0)
        if sample.is_unsized.any() and outside.any(1)[sample.is_unsized].all() and len(outside) > 1:
            report.errors.append(
                f"{sample.source_locations[sample.is_unsized][0]}: no point lies in "
                f"{sample.image}, which is {size[0]} x {size[1]} px; expected pixel coordinates"
            )
        for location in sample.source_locations[outside.any(1)]:
            report.warn("object(s) entirely outside their image", location)

    for image, text in size_mismatches.items():
        if len(size_mismatches) <= _MAX_MISMATCH_FRACTION * len(samples):
            report.warn("image(s) whose size differs from that in their labels, skipped", image)
        else:
            report.errors.append(f"{image}: {text}")
    for split in splits.values():
        split[:] = [sample for sample in split if sample.image not in size_mismatches]
    return georeferenced


def report_suspect_labels(samples: Sequence[Sample], report: Report) -> None:
    """Warn about duplicate objects, and about classes that can never be scored."""
    for sample in samples:
        seen = set()
        for index, corners in enumerate(np.sort(sample.corners.round(2), axis=1)):
            if (key := (corners.tobytes(), sample.classes[index])) in seen:
                report.warn("object(s) labeled twice", sample.source_locations[index])
            seen.add(key)
    difficult = {name for sample in samples for name in sample.classes[sample.difficulty == 1]}
    scored = {name for sample in samples for name in sample.classes[sample.difficulty == 0]}
    for name, count in count_classes(samples).items():
        if count > 1 and name in difficult and name not in scored:
            message = "class(es) of only difficult objects (in DOTA's format, a line's last number)"
            report.warn(message, name)
