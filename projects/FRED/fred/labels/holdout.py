"""Creation of a val split for a dataset that has none."""

import functools
import hashlib
import math
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import shapely

from fred.imagery.images import open_scene
from fred.structures.georeference import WGS84, Georeference
from fred.structures.sample import Sample

from .area import get_labeled_area, remove_region
from .classes import count_classes
from .dataset import Dataset
from .fingerprints import TRAINED_DIFFICULTY, exclude_trained_area

# The suffixes that the DOTA devkit, MMRotate and Roboflow append to a scene's name.
_TILE_SUFFIX = re.compile(r"(__[\d.]+__\d+___\d+)?(_[a-zA-Z]+\.rf\.\w+)?$")
_MIN_SCENES = 5  # With fewer labeled scenes, none is representative, so blocks are held out.
_MIN_OBJECTS = 5  # With fewer objects, all are needed for training.
_BLOCK_COUNTS = 25, 100, 400, 1600  # Grids with these numbers of blocks are tried in order.
_MIN_OCCUPIED_BLOCKS = 15  # This many non-empty blocks spread the val split over the scene.
_MIN_BLOCK_TO_OBJECT_RATIO = 3  # block size / median object length
_MARGIN = 1.0  # Training also excludes this many pixels around each held-out object.

type _Block = tuple[int, int, int]  # sample index, column, row


def get_scene_name(sample: Sample) -> str:
    """Return the name that the tiles and augmented copies of one scene share."""
    return _TILE_SUFFIX.sub("", sample.name, count=1)


def _hash_name(name: str) -> bytes:
    """Return a pseudorandom sort key that is the same on every machine and run."""
    return hashlib.sha256(os.fsencode(name)).digest()


def _hold_out_scenes(
    scenes: dict[str, list[Sample]], fraction: float
) -> tuple[list[Sample], list[Sample]]:
    """Split into train and val by scene. Train keeps every class and half of the objects."""
    remaining = count_classes(sample for scene in scenes.values() for sample in scene)
    val_scene_count = max(round(fraction * len(scenes)), 1)
    min_train_objects = remaining.total() / 2
    held_out: set[str] = set()
    for name in sorted(scenes, key=_hash_name):
        counts = count_classes(scenes[name])
        if not counts and not held_out:
            continue  # The first held-out scene must have objects to score.
        keeps_classes = all(remaining[c] > n for c, n in counts.items())
        if keeps_classes and remaining.total() - counts.total() >= min_train_objects:
            remaining -= counts
            held_out.add(name)
        if len(held_out) == val_scene_count:
            break
    train = [sample for name in scenes if name not in held_out for sample in scenes[name]]
    return train, [sample for name in sorted(held_out) for sample in scenes[name]]


def _get_cells(sample: Sample, size: int) -> list[tuple[int, int]]:
    """Return the column and row of the block that contains each object's center."""
    return list(map(tuple, (sample.corners.mean(1) // size).astype(int).tolist()))


def _choose_block_size(samples: Sequence[Sample]) -> int:
    """Return the largest block size, in pixels, that yields enough non-empty blocks."""
    area = sum(get_labeled_area(sample).area for sample in samples)
    corners = np.concatenate([sample.corners for sample in samples])
    length = np.median(np.linalg.norm(corners - np.roll(corners, 1, 1), axis=-1).max(1))
    for count in _BLOCK_COUNTS:
        size = math.ceil(max(math.sqrt(area / count), _MIN_BLOCK_TO_OBJECT_RATIO * length, 1))
        if sum(len(set(_get_cells(s, size))) for s in samples) >= _MIN_OCCUPIED_BLOCKS:
            break
    return size


def _make_block(column: int, row: int, size: int) -> shapely.Geometry:
    return shapely.box(column * size, row * size, (column + 1) * size, (row + 1) * size)


def _count_block_objects(samples: Sequence[Sample], size: int) -> dict[_Block, Counter[str]]:
    """Count the objects per class in every block that intersects the labeled area."""
    blocks: dict[_Block, Counter[str]] = defaultdict(Counter)
    for index, sample in enumerate(samples):
        for part in shapely.get_parts(get_labeled_area(sample)):
            shapely.prepare(part)
            left, top, right, bottom = np.divide(part.bounds, size)
            for column in range(int(left), math.ceil(right)):
                for row in range(int(top), math.ceil(bottom)):
                    if part.intersects(_make_block(column, row, size)):
                        blocks[index, column, row] = Counter()
        for cell, name in zip(_get_cells(sample, size), sample.classes, strict=True):
            blocks[index, *cell][name] += 1
    return blocks


def _choose_blocks(blocks: dict[_Block, Counter[str]], fraction: float) -> set[_Block]:
    """Select blocks with about `fraction` of each class and of the empty blocks."""
    order = sorted(blocks, key=lambda block: _hash_name(str(block)))
    totals: Counter[str] = sum(blocks.values(), Counter())

    def compute_cost(counts: Counter[str]) -> float:
        return sum((counts[c] - fraction * total) ** 2 / total for c, total in totals.items())

    held_out: Counter[str] = Counter()
    selected = set()
    for block in order:
        counts = held_out + blocks[block]
        keeps_classes = all(counts[c] < totals[c] for c in counts)
        if keeps_classes and compute_cost(counts) < compute_cost(held_out):
            held_out = counts
            selected.add(block)
    empty = [block for block in order if not blocks[block]]
    return selected | set(empty[: round(fraction * len(empty))]) if selected else set()


def _buffer_objects(objects: Sample) -> list[shapely.Geometry]:
    return list(shapely.buffer(objects.get_polygons(), _MARGIN, join_style="mitre"))


def _hold_out_blocks(
    samples: Sequence[Sample], fraction: float
) -> tuple[list[Sample], list[Sample]]:
    """Split each image into train and val blocks. Objects are assigned by their centers."""
    max_size = _choose_block_size(samples)
    for size in (max_size, math.ceil(max_size / 3)):  # A tight cluster may lie in one large block.
        if selected := _choose_blocks(_count_block_objects(samples, size), fraction):
            break
    train, val = [], []
    for index, sample in enumerate(samples):
        squares = [_make_block(x, y, size) for i, x, y in sorted(selected) if i == index]
        if not squares:
            train.append(sample)
            continue
        held_out = np.array([(index, *cell) in selected for cell in _get_cells(sample, size)], bool)
        region = shapely.union_all([*squares, *_buffer_objects(sample.select(held_out))])
        train.append(remove_region(sample, region))
        val.append(exclude_trained_area(sample, train[-1].area))
    return train, val


def _read_georeference(sample: Sample) -> Georeference | None:
    if sample.image is None or sample.gsd is None:
        return None
    with open_scene(sample.image) as scene:
        return scene.georeference


def _remove_val_overlaps(train: Sequence[Sample], val: Sequence[Sample]) -> Iterator[Sample]:
    """Yield the train samples without the regions that overlapping val rasters cover."""
    names, val_regions = [], []
    for sample in val:
        if georeference := _read_georeference(sample):
            objects = _buffer_objects(sample.select(sample.difficulty != TRAINED_DIFFICULTY))
            region = shapely.union_all([get_labeled_area(sample), *objects])
            names.append(sample.name)
            val_regions.append(shapely.transform(region, georeference.to_degrees))
    index = shapely.STRtree(val_regions)
    for sample in train:
        overlaps = []
        if val_regions and (georeference := _read_georeference(sample)):
            footprint = shapely.transform(sample.get_image_box(), georeference.to_degrees)
            to_pixels = functools.partial(georeference.to_pixels, crs=WGS84)
            others = [val_regions[n] for n in index.query(footprint) if names[n] != sample.name]
            overlaps = [shapely.make_valid(shapely.transform(shape, to_pixels)) for shape in others]
        yield remove_region(sample, shapely.union_all(overlaps)) if overlaps else sample


def hold_out_validation(dataset: Dataset, fraction: float) -> Dataset:
    """Hold out `fraction` of train as val, if there is no val. Every class stays in train.

    Entire scenes are held out if there are enough of them. Otherwise, square blocks are held out of
    each image. The image is then in both splits with labeled areas that do not overlap, and no
    object that is scored is trained on.
    """
    if "val" in dataset.splits or "train" not in dataset.splits or not fraction:
        return dataset
    samples, scenes = dataset.splits["train"], defaultdict(list)
    for sample in samples:
        scenes[get_scene_name(sample)].append(sample)
    train, val = _hold_out_scenes(scenes, fraction)
    labeled_scenes = {get_scene_name(sample) for sample in samples if len(sample.classes)}
    # The tiles of one scene overlap, so a block held out of one could be trained on in another.
    divisible = len(scenes) == len(samples) and count_classes(samples).total() >= _MIN_OBJECTS
    if divisible and (len(labeled_scenes) < _MIN_SCENES or not val):
        blocks = _hold_out_blocks(samples, fraction)
        train, val = blocks if blocks[1] else (train, val)
    train = [s for s in _remove_val_overlaps(train, val) if s.area is None or s.area]
    if set(count_classes(train)) != set(count_classes(samples)):
        return dataset
    splits = dataset.splits | {"train": train, "val": val}
    return replace(dataset, splits={name: split for name, split in splits.items() if split})
