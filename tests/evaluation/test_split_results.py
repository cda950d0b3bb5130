"""`fred evaluate --detections` on results of split tiles."""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import FIXTURE_MODEL, run_fred

from fred.labels.dataset import read_dataset


def evaluate_files(data, path):
    result = run_fred("evaluate", data, "--detections", path, "--metric", "area", "--json")
    assert result.status == 0, result.err
    return json.loads(result.out)


def write_task1(samples):
    """Write the untruncated labels of `samples` as detections."""
    Path("task1").mkdir()
    for sample in samples:
        for corners, name, difficulty in zip(
            sample.corners, sample.classes, sample.difficulty, strict=True
        ):
            with Path(f"task1/Task1_{name}.txt").open("a") as file:
                if not difficulty:
                    print(sample.name, 0.9, *np.ravel(corners), file=file)


@pytest.mark.parametrize("scales", ["1", "0.7,1.5"])
def test_labels_of_tiles_merge_into_the_labels_of_their_scenes(scenes, scales):
    options = "--tile-size", 192, "--overlap", 128, "--scales", scales
    assert run_fred("split", scenes / "val", "tiles", *options).status == 0
    write_task1(read_dataset("tiles").samples)
    scores = evaluate_files(scenes / "val", "task1")
    assert scores["AP"] == 100
    assert all(row["count_error"] == 0 for row in scores["per_class"].values())
    assert evaluate_files("tiles", "task1")["AP"] == 100  # Labeled tiles are not merged.


def test_mmrotate_window_size_is_not_a_scale(scenes):
    samples = read_dataset(scenes / "val").samples
    for sample in samples:
        sample.name, sample.corners = f"{sample.name}__1024__30___7", sample.corners - (30, 7)
    write_task1(samples)
    assert evaluate_files(scenes / "val", "task1")["AP"] == 100
    with Path("task1/Task1_ship.txt").open("a") as file:
        print(samples[0].name.partition("__")[0], "0.5 0 0 9 0 9 9 0 9", file=file)
    assert "and its tiles" in run_fred("evaluate", scenes / "val", "--detections", "task1").err


def test_detect_output_on_tiles_is_merged_unless_it_is_normalized(scenes):
    assert (
        run_fred("split", scenes / "val", "tiles", "--tile-size", 200, "--overlap", 100).status == 0
    )
    for name in "csv", "yolo":
        options = "--weights", FIXTURE_MODEL, "--format", name, "--output", name
        assert run_fred("detect", "tiles/images", *options).status == 0
    assert evaluate_files(scenes / "val", "csv")["AP50"] > 90
    assert "normalized" in run_fred("evaluate", scenes / "val", "--detections", "yolo").err
