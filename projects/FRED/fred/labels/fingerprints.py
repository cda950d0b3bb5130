"""Content hashes that identify a model's training images, so that evaluation excludes them.

A model keeps one fingerprint for each training image. It is the image's hash. If training used
only a region of the image, a space and that region's WKT geometry in pixels follow.
"""

import hashlib
import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

import shapely

from fred.structures.sample import Sample

from .area import remove_region

logger = logging.getLogger(__name__)

TRAINED_DIFFICULTY = -1  # Marks an object that overlaps the training area, so it is not scored.
_BLOCK_COUNT, _BLOCK_BYTES = 64, 4096


def compute_fingerprint(path: Path) -> str:
    """Compute a short hash of a small file, or of evenly spaced blocks of a large one."""
    size = path.stat().st_size
    digest = hashlib.sha256(str(size).encode())
    with path.open("rb") as file:
        for start in range(0, size, max(size // _BLOCK_COUNT, _BLOCK_BYTES)):
            file.seek(start)
            digest.update(file.read(_BLOCK_BYTES))
    return digest.hexdigest()[:12]


def compute_fingerprints(samples: Iterable[Sample]) -> tuple[str, ...]:
    """Compute the fingerprints of `samples`, for `ModelInfo.trained_on`."""
    records = set()
    for sample in samples:
        if sample.image is not None:
            area = "" if sample.area is None else " " + shapely.to_wkt(sample.area, -1)
            records.add(compute_fingerprint(sample.image) + area)
    return tuple(sorted(records))


def exclude_trained_area(sample: Sample, trained: shapely.Geometry) -> Sample:
    """Subtract `trained` from the labeled area, and mark the objects that intersect it."""
    shapely.prepare(trained)
    remainder = remove_region(sample, trained)
    remainder.difficulty[shapely.intersects(trained, remainder.get_polygons())] = TRAINED_DIFFICULTY
    return remainder


def exclude_training_samples(samples: Sequence[Sample], trained_on: Iterable[str]) -> list[Sample]:
    """Return the images and regions that the fingerprints in `trained_on` do not cover."""
    areas = defaultdict(list)
    for record in trained_on:
        digest, _, area = record.partition(" ")
        areas[digest].append(area)
    unseen = []
    for sample in samples:
        wkts = areas.get(compute_fingerprint(sample.image)) if areas and sample.image else None
        if not wkts:
            unseen.append(sample)
        elif all(wkts):  # A fingerprint without an area covers the full image.
            remainder = exclude_trained_area(sample, shapely.union_all(shapely.from_wkt(wkts)))
            if remainder.area:
                unseen.append(remainder)
    if 0 < len(unseen) < len(samples):
        logger.warning(
            f"{len(samples) - len(unseen)} image(s) that the model was trained on are skipped; "
            f"{len(unseen)} are scored"
        )
    return unseen
