"""Counts, thresholds, intervals and the review."""

import csv
import json
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import shapely
from helpers import FIXTURE_MODEL, run_fred, write_raster
from PIL import Image
from pyogrio import raw
from rasterio.transform import from_origin
from scipy.stats import binomtest

from fred.data.synthetic import make_scene
from fred.evaluation.average_precision import score_detections
from fred.evaluation.runner import evaluate_detector
from fred.evaluation.thresholds import choose_thresholds
from fred.inference.detector import Detector
from fred.labels.dataset import read_dataset
from fred.labels.fingerprints import compute_fingerprints
from fred.labels.writing import format_dota
from fred.structures.detections import Detections
from fred.structures.sample import Sample

NAMES = ["a", "b", "c", "d"]
SQUARE = np.array([[0, 0], [10, 0], [10, 10], [0, 10]], float)


def make_scored_scene(name, **classes):
    """Return labels and detections from each class's (tp_scores, fp_scores, fn_count)."""
    labels, rows, offset = [], [], 0
    for class_name, (tp_scores, fp_scores, fn_count) in classes.items():
        cases = (
            [(s, True) for s in tp_scores]
            + [(s, False) for s in fp_scores]
            + [(None, True)] * fn_count
        )
        for score, is_labeled in cases:
            offset += 100
            labels += [(offset, class_name)] if is_labeled else []
            rows += [] if score is None else [(offset, score, NAMES.index(class_name))]
    names = np.array([name for _, name in labels], object)
    corners = SQUARE + np.reshape([x for x, _ in labels], (-1, 1, 1))
    x, scores, class_ids = np.reshape(rows, (-1, 3)).T
    detections = Detections(SQUARE + x[:, None, None], scores, class_ids.astype(int), NAMES)
    return Sample(name, None, corners, names, np.zeros(len(names), int), names), detections


def replace_info(detector, **metadata):
    changed = Detector(detector.backend)
    changed.info = replace(detector.info, **metadata)
    return changed


def test_thresholds_balance_errors_and_rare_classes_stay_near_common_threshold():
    def sample_scores(threshold):  # false positives and false negatives balance here
        return (
            np.random.normal(threshold + 0.1, 0.1, 600),
            np.random.normal(threshold - 0.1, 0.1, 600),
            0,
        )

    sample, detections = make_scored_scene(
        "s", a=sample_scores(0.35), b=sample_scores(0.55), c=([0.9], [0.8, 0.8], 0)
    )
    thresholds = choose_thresholds([sample], {"s": detections}, NAMES)
    assert thresholds["a"] == pytest.approx(0.35, abs=0.02)
    assert thresholds["b"] == pytest.approx(0.55, abs=0.02)
    assert thresholds["d"] == pytest.approx(0.45, abs=0.02)  # it has no objects
    assert thresholds["c"] == pytest.approx(thresholds["d"], abs=0.02)  # 0.85 without the prior


def test_threshold_lies_in_gap_between_true_and_false_positive_scores():
    tp_scores, fp_scores = np.random.uniform(0.6, 0.9, 12), np.random.uniform(0.05, 0.42, 150)
    sample, detections = make_scored_scene("s", a=(tp_scores, fp_scores, 0))
    assert 0.42 < choose_thresholds([sample], {"s": detections}, NAMES)["a"] < 0.6


def test_interval_is_wilson_and_widens_for_correlated_errors():
    def compute_interval(*parts):
        scenes = [
            make_scored_scene(f"s{n}", a=([0.9] * h, [], m)) for n, (h, m) in enumerate(parts)
        ]
        detections = {sample.name: boxes for sample, boxes in scenes}
        return score_detections(
            [sample for sample, _ in scenes], detections, NAMES, "area"
        ).interval

    def compute_wilson_interval(tp_count, total):
        return 100 * np.array(binomtest(tp_count, total).proportion_ci(method="wilson"))

    assert compute_interval((8, 0)) == pytest.approx(compute_wilson_interval(8, 8), abs=0.01)
    assert compute_interval(*[(8, 2)] * 20) == pytest.approx(
        compute_wilson_interval(160, 200), abs=0.01
    )
    assert compute_interval(*[(10, 0)] * 16, *[(0, 10)] * 4) == pytest.approx(
        compute_wilson_interval(16, 20), abs=3
    )


@pytest.mark.parametrize("score", [[], ["--score", 0.06]])
def test_counts_match_fred_detect(scenes, score):
    options = ["--weights", FIXTURE_MODEL, *score]
    rows = json.loads(run_fred("evaluate", scenes, *options, "--json").out)["per_class"]
    run_fred("detect", scenes / "val/images", *options, "--format", "csv", "--output", "out")
    tables = [
        csv.DictReader(p.read_text("utf-8-sig").splitlines()) for p in Path("out").glob("S*.csv")
    ]
    counts = Counter(row["class"] for table in tables for row in table)
    assert counts.total() > 10
    for name, row in rows.items():
        assert row["count"] == counts[name]
        assert row["count_error"] == pytest.approx(100 * (counts[name] / row["objects"] - 1))


def test_every_output_format_gets_the_same_f1():
    pixels, labels = make_scene(np.random.default_rng(4), (256, 224))
    Path("data/images").mkdir(parents=True), Path("data/labelTxt").mkdir()
    georeference = dict(crs="EPSG:32633", transform=from_origin(500_000, 5e6, 0.5, 0.5))
    write_raster("data/images/s.tif", pixels, **georeference)
    Path("data/labelTxt/s.txt").write_text(format_dota(labels))
    expected = json.loads(run_fred("evaluate", "data", "--weights", FIXTURE_MODEL, "--json").out)
    assert expected["F1"] > 70
    for output_format in ("geojson", "gpkg", "csv", "dota", "yolo", "coco", "labelme"):
        run_fred(
            "detect",
            "data/images",
            "--weights",
            FIXTURE_MODEL,
            "--format",
            output_format,
            "--output",
            output_format,
        )
        result = run_fred("evaluate", "data", "--detections", output_format, "--json")
        assert result.status == 0, (output_format, result.err)
        assert json.loads(result.out)["F1"] == expected["F1"], output_format


def test_evaluate_uses_model_thresholds_and_warns_when_tuned_on_val(scenes, detector):
    dataset = read_dataset(scenes, split="val")
    samples, names = dataset.samples, dataset.class_names
    strict = evaluate_detector(replace_info(detector, thresholds={"plane": 0.999}), samples, names)
    rows = strict.scores.per_class
    assert rows["plane"]["count"] == 0 and rows["plane"]["AP50"] > 80 and rows["vehicle"]["F1"] > 70
    assert "chosen on" not in strict.scores.table()

    tuned = evaluate_detector(detector, samples[:1], names, tune=True)
    assert (
        list(tuned.info.thresholds) == detector.class_names and "chosen on" in tuned.scores.table()
    )
    held_out = evaluate_detector(replace_info(detector, **vars(tuned.info)), samples[1:], names)
    assert "chosen on" not in held_out.scores.table()

    trained = replace_info(detector, trained_on=compute_fingerprints(samples), thresholds={})
    seen = evaluate_detector(trained, samples, names, tune=True)
    assert not seen.info.thresholds and "too high" in seen.scores.table()


def test_review_layer_gives_outcome_and_cause_of_each_box():
    def format_box(x):
        return " ".join(map(str, (SQUARE + (x, 20)).ravel()))

    for directory in ("data/images", "data/labelTxt", "predictions", "out"):
        Path(directory).mkdir(parents=True)
    georeference = dict(crs="EPSG:32633", transform=from_origin(500_000, 5e6, 1, 1))
    write_raster("data/images/s.tif", np.full((64, 256, 3), 90, np.uint8), **georeference)
    labels = [(0, "a 0"), (40, "a 0"), (80, "船 0"), (120, "a 1")]
    Path("data/labelTxt/s.txt").write_text(
        "".join(f"{format_box(x)} {n}\n" for x, n in labels), "utf-8"
    )
    detections = [(0.9, 0), (0.8, 1), (0.7, 46), (0.6, 80), (0.5, 120), (0.4, 250), (0.1, 160)]
    Path("predictions/Task1_a.txt").write_text(
        "".join(f"s {s} {format_box(x)}\n" for s, x in detections)
    )
    Path("out/scores.json").write_text("user data")
    options = ["--detections", "predictions", "--score", 0.2, "--output", "out", "--json"]
    row = json.loads(run_fred("evaluate", "data", *options).out)["per_class"]["a"]
    metrics = [row[key] for key in ("count", "count_error", "precision", "recall", "F1")]
    assert metrics == pytest.approx([5, 150, 20, 50, 200 / 7])

    meta, _, shapes, columns = raw.read("out/review.gpkg", layer="review")
    layer = dict(zip(meta["fields"], columns, strict=True))
    lefts = shapely.bounds(shapely.from_wkb(shapes))[:, 0] - 500_000
    assert list(zip(lefts, layer["outcome"], layer["class"], layer["cause"], strict=True)) == [
        (0, "hit", "a", ""),
        (1, "false", "a", "duplicate"),
        (46, "false", "a", "loose"),
        (80, "false", "a", "wrong class"),
        (250, "false", "a", "no label"),
        (40, "miss", "a", ""),
        (80, "miss", "船", ""),
    ]
    montage, overlay = (np.array(Image.open(f"out/{n}.png")) for n in ("mistakes", "review/s"))
    assert round(montage.shape[1] / 232) == 4 and (np.ptp(overlay, axis=2) > 100).any()
    assert Path("out/scores.json").read_text() == "user data"
    assert json.loads(Path("out/scores-2.json").read_text())["per_class"]["a"] == row
