"""Merging of several datasets, which may label different regions of the same images."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from fred.structures.sample import Sample

from .area import get_labeled_area
from .classes import unify_classes
from .dataset import Dataset, checked, read_dataset
from .fingerprints import compute_fingerprint
from .report import Report


def _find_shared_objects(first: Sample, second: Sample) -> np.ndarray:
    """Return (2, P) indices of the same-class pairs in which one contains the other's center."""
    pairs = []
    for outer, inner in (first, second), (second, first):
        centers = shapely.STRtree(shapely.points(inner.corners.mean(1)))
        pairs.append(centers.query(outer.get_polygons(), "intersects"))
    indices = np.hstack([pairs[0], pairs[1][::-1]])
    return indices[:, first.classes[indices[0]] == second.classes[indices[1]]]


def merge_samples(earlier: Sample, later: Sample) -> Sample:
    """Merge the labels of one image. Inside its labeled area, `later` replaces `earlier`."""
    later_area = get_labeled_area(later)
    shapely.prepare(later_area)
    is_kept = ~shapely.contains_xy(later_area, earlier.corners.mean(1))
    is_added = shapely.contains_xy(later_area, later.corners.mean(1))
    # The two labels of one object may be centered on opposite sides of the area's boundary.
    earlier_indices, later_indices = _find_shared_objects(earlier, later)
    is_kept[earlier_indices] = ~np.isin(earlier_indices, earlier_indices[is_added[later_indices]])
    is_added[np.setdiff1d(np.arange(len(is_added)), later_indices)] = True
    is_complete = earlier.area is None or later.area is None
    return replace(
        earlier.select(is_kept).append(later.select(is_added)),
        area=None if is_complete else get_labeled_area(earlier) | later_area,
        has_drawn_area=earlier.has_drawn_area or later.has_drawn_area,
        unlabeled_classes=tuple(sorted({*earlier.unlabeled_classes, *later.unlabeled_classes})),
    )


def merge_datasets(datasets: Sequence[Dataset]) -> Dataset:
    """Merge datasets in order. An image that several contain stays in the split of the first."""
    report = Report()
    splits: dict[str, list[Sample]] = defaultdict(list)
    class_names = unify_classes(
        [sample for dataset in datasets for sample in dataset.samples],
        [name for dataset in datasets for name in dataset.class_names],
        report,
    )
    positions: dict[str, tuple[str, int]] = {}  # the split and index of each fingerprint
    used_names: set[str] = set()
    for number, dataset in enumerate(datasets, 1):
        earlier_positions, earlier_names = positions.copy(), used_names.copy()
        for split, sample in ((k, s) for k, samples in dataset.splits.items() for s in samples):
            assert sample.image is not None
            fingerprint = compute_fingerprint(sample.image)
            if position := earlier_positions.get(fingerprint):
                samples, index = splits[position[0]], position[1]
                samples[index] = merge_samples(samples[index], sample)
                continue
            name = f"{number}-{sample.name}" if sample.name in earlier_names else sample.name
            positions[fingerprint] = split, len(splits[split])
            splits[split].append(replace(sample, name=name))
            used_names.add(name)
    formats = " and ".join(dict.fromkeys(dataset.format for dataset in datasets))
    return Dataset(class_names, dict(splits), formats, report)


def read_datasets(roots: Sequence[str | Path], **options: Any) -> Dataset:
    """Read, check and merge datasets. `options` go to `read_dataset`."""
    first = checked(read_dataset(roots[0], **options))
    # The class options must name classes of the first dataset. The others may lack them.
    names = [name for key in ("classes", "ignore", "rename") for name in options.get(key) or ()]
    others = [checked(read_dataset(root, **options, other_names=names)) for root in roots[1:]]
    return merge_datasets([first, *others]) if others else first
