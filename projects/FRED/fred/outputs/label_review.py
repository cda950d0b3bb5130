"""The table of model-labeled boxes that a user should check."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from fred.structures.sample import Sample

from .tables import write_table


def write_label_review(path: Path, splits: Mapping[str, Sequence[Sample]]) -> int:
    """Write a row for each label that has the extra "doubt", and return the row count."""
    rows = []
    for split, samples in splits.items():
        for sample in samples:
            for index in np.flatnonzero(reasons := sample.get_extra("doubt")):
                x, y = sample.corners[index].mean(0).round(1).tolist()
                name, location = sample.classes[index], sample.source_locations[index]
                label = index + 1, name, x, y, reasons[index], location
                rows.append((split, sample.image_name, *label))
    names = ["split", "image", "object", "class", "x", "y", "doubt", "original"]
    columns = np.array(rows, object).reshape(-1, len(names)).T
    write_table(path, dict(zip(names, columns, strict=True)))
    return len(rows)
