"""Merged datasets, in which one source does not label some classes."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import run_fred

from fred import Detections
from fred.evaluation.average_precision import score_detections
from fred.labels.dataset import checked, read_dataset


@pytest.fixture
def merged(scenes):
    """Two sources. The second has no labels of vehicles, which the first calls "small vehicle"."""
    for source, split in ("first", "train"), ("second", "val"):
        for path in Path(shutil.copytree(scenes / split, f"data/{source}")).glob("labelTxt/*"):
            lines = path.read_text().splitlines(keepends=True)
            kept = [line for line in lines if source == "first" or "vehicle" not in line]
            path.write_text("".join(kept).replace("vehicle", "small-vehicle"))
    return Path("data")


def read_lists(root, **options):
    """Return the distinct `unlabeled_classes` of each source."""
    samples = checked(read_dataset(root, **options)).samples
    return [{s.unlabeled_classes for s in samples if s.name.startswith(p)} for p in ("S11", "S12")]


@pytest.mark.parametrize(
    ("name", "text", "encoding"),
    [
        ("unlabeled-classes.txt", "small-vehicle\nplane\n", "utf-8"),
        ("unlabelled-classes.txt", "small-vehicle plane", "utf-8"),
        ("Unlabeled_Classes.txt", '# comment\r\nSmall Vehicle, "plane",\r\n\r\n', "utf-8-sig"),
        ("images/unlabeled-classes.txt", "small vehicle\nplane\n", "utf-8"),
    ],
)
def test_list_applies_to_its_source_only(merged, name, text, encoding):
    (merged / "second" / name).write_bytes(text.encode(encoding))
    assert read_lists(merged) == [{()}, {("small-vehicle", "plane")}]
    options = dict(rename={"small-vehicle": "car"}, classes=["car", "ship"])
    assert read_lists(merged, **options) == [{()}, {("car",)}]


def test_misspelled_class_is_reported_with_its_line(merged):
    (merged / "second/unlabeled-classes.txt").write_text("plane\nvehicel\n")
    assert "unlabeled-classes.txt:2: vehicel" in run_fred("check", merged).out


@pytest.mark.parametrize("command", [["convert", "--format", "yolo"], ["split"]])
def test_lists_survive_conversion_and_tiling(merged, command):
    (merged / "second/unlabeled-classes.txt").write_text("small-vehicle")
    assert run_fred(command[0], merged, "out", *command[1:]).status == 0
    assert read_lists("out") == [{()}, {("small-vehicle",)}]


def test_detections_of_an_unlabeled_class_are_not_false_positives(merged, scenes):
    complete = read_dataset(scenes, rename={"vehicle": "small-vehicle"})
    names, detections = complete.class_names, {}
    for sample in complete.samples:
        labels = np.array([names.index(name) for name in sample.classes])
        detections[sample.name] = Detections(sample.corners, np.ones(len(labels)), labels, names)

    def get_precision():
        scores = score_detections(read_dataset(merged).samples, detections, names)
        return scores.per_class["small-vehicle"]["precision"]

    assert get_precision() < 95
    (merged / "second/unlabeled-classes.txt").write_text("small-vehicle")
    assert get_precision() == 100
