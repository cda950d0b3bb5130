"""Training on points, lines and boxes together."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import FIXTURE_MODEL, QUICK_OVERRIDES, compute_shapely_iou, run_fred
from PIL import Image

from fred.data.synthetic import make_scene
from fred.engine.dataset_metadata import compute_dataset_metadata
from fred.engine.point_labels import ORIGINAL_TYPE
from fred.engine.settings import resolve_new_config
from fred.labels.writing import format_dota
from fred.structures.sample import TRUNCATED, LabelType


@pytest.fixture
def ground_truth():
    """Write one scene to `data`, with two boxes, two lines, and points for the other objects."""
    pixels, sample = make_scene(np.random.default_rng(3), (320, 256))
    Path("data").mkdir()
    Image.fromarray(pixels).save("data/a.png")
    Path("data/a.txt").write_text(format_dota(replace(sample.select(np.arange(2)), gsd=None)))
    lines = sample.corners[2:4].reshape(-1, 2, 2, 2).mean(2)[:, ::-1].reshape(-1, 4)
    tables = {
        "lines": ("tail_x,tail_y,nose_x,nose_y", lines, sample.classes[2:4]),
        "points": ("x,y", sample.corners[4:].mean(1), sample.classes[4:]),
    }
    for name, (header, *columns) in tables.items():
        table = np.column_stack(columns)
        np.savetxt(f"data/{name}.csv", table, "%s", ",", header=f"{header},class", comments="")
    return sample


@pytest.mark.parametrize("requests_headings", [False, True])
def test_train_split_gets_boxes_and_val_keeps_the_points(ground_truth, requests_headings):
    overrides = {"data.root": "data", "train.init_checkpoint": str(FIXTURE_MODEL)}
    if requests_headings:
        overrides["data.heading_classes"] = sorted(set(ground_truth.classes[:4]))
    cfg, splits = resolve_new_config(None, overrides, torch.device("cpu"))
    (train,), _ = compute_dataset_metadata(cfg.data, splits)
    (val,) = splits.val.samples
    assert LabelType.POINT in val.label_types and not train.is_unsized.any()
    assert np.ptp(val.corners[val.label_types == LabelType.POINT], axis=1) == pytest.approx(1)
    assert np.median(compute_shapely_iou(train.corners[:, None], ground_truth.corners).max(1)) > 0.8
    # A point does not say which end is the front.
    heading_sources = set(train.extras[ORIGINAL_TYPE][train.label_types == LabelType.HEADING])
    assert heading_sources == {LabelType.LINE, *[LabelType.ORIENTED] * requests_headings}


def test_points_on_which_the_model_finds_nothing_are_ignored_up_to_a_limit():
    Path("data").mkdir()
    Image.new("RGB", (128, 128), "gray").save("data/a.png")
    Path("data/a.csv").write_text("x,y\n" + "".join(f"{14 * n + 9},64\n" for n in range(8)))
    overrides = {"data.root": "data", "train.init_checkpoint": str(FIXTURE_MODEL)}
    _, splits = resolve_new_config(None, overrides | {"data.val_fraction": 0}, torch.device("cpu"))
    assert sorted(splits.train.samples[0].difficulty) == [0] * 6 + [TRUNCATED] * 2


@pytest.mark.slow
def test_run_on_points_is_scored_on_points_and_resumes(ground_truth):
    command = "train", "data", "--output", "out", *QUICK_OVERRIDES, "train.refit=0"
    shutil.copyfile(FIXTURE_MODEL, "parent.safetensors")
    result = run_fred(*command, "train.max_iter=2", "--weights", "parent.safetensors")
    assert result.status == 0, result.err
    assert "points or lines" in json.loads(Path("out/scores.json").read_text())["notes"][0]
    review = Path("out/label_review.csv").read_text()
    Path("parent.safetensors").unlink()
    result = run_fred(*command, "train.max_iter=3", "--resume")
    assert result.status == 0, result.err
    assert Path("out/label_review.csv").read_text() == review
