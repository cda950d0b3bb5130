import json
import shutil
import zipfile
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
import shapely
import torch
from detectron2.data import DatasetCatalog, MetadataCatalog
from detectron2.structures import Instances, RotatedBoxes
from helpers import (
    FIXTURE_MODEL,
    TRAIN_NET,
    compute_match_fraction,
    make_image,
    run_fred,
    run_python,
    write_raster,
)
from rasterio.transform import from_origin

import fred as package
from fred.config import load_config
from fred.data.catalog import register_dataset
from fred.data.synthetic import write_scenes
from fred.engine.run import evaluate
from fred.engine.scoring import run_evaluators
from fred.evaluation.average_precision import score_detections
from fred.evaluation.devkit_iou import compute_devkit_iou
from fred.evaluation.evaluator import DOTAEvaluator
from fred.evaluation.plots import compute_confusion_matrix
from fred.evaluation.rotation import rotate_points, rotate_sample
from fred.evaluation.runner import evaluate_detector
from fred.labels.dataset import read_dataset
from fred.structures.detections import Detections
from fred.structures.sample import LabelType, Sample

NAMES = ["a", "b", "c"]


def make_squares(*lefts):
    return np.array([shapely.box(x, 0, x + 10, 10).exterior.coords[:4] for x in lefts])


def score_squares(label_lefts, classes, difficulty, lefts, labels, **options):
    names = np.array(classes, object)
    sample = Sample("s", None, make_squares(*label_lefts), names, np.array(difficulty), names)
    detections = Detections(
        make_squares(*lefts), np.linspace(0.9, 0.5, len(lefts)), np.array(labels), NAMES
    )
    return score_detections([sample], {"s": detections}, NAMES, "area", **options)


@pytest.mark.parametrize(("metric", "keys"), [("voc07", ["AP50", "AP75"]), ("area", ["AP50"])])
def test_ap_matches_dota_devkit(real_data, metric, keys):
    directory = real_data / "dota-eval"
    scores = run_evaluate(directory, "--detections", directory / "detections", "--metric", metric)
    rows = scores["per_class"] | {"mean": scores}
    devkit_scores = json.loads((directory / "expected.json").read_text())
    for key in keys:
        for name, expected in devkit_scores[f"{key}_{metric}"].items():
            assert rows[name][key] == pytest.approx(expected, abs=0.01)


def test_ap_of_duplicate_and_difficult_matches():
    # TP, duplicate, difficult match, TP: precision 1 at recall 1/2, and 2/3 at recall 1.
    case = [0, 100, 200], ["a"] * 3, [0, 0, 1], [0, 1, 200, 100], [0] * 4
    assert score_squares(*case).means["AP50"] == pytest.approx(100 * (1 / 2 + 1 / 3))
    assert score_squares(*case, score_difficult=True).means["AP50"] == pytest.approx(
        100 * (1 + 3 / 4 + 3 / 4) / 3
    )


def test_mean_is_over_classes_with_ground_truth():
    scores = score_squares([0, 100], ["a", "b"], [0, 0], [0, 100, 300], [0, 2, 2])
    assert {name: row["AP50"] for name, row in scores.per_class.items()} == {"a": 100, "b": 0}
    assert (
        scores.means["AP50"] == 50
        and scores.absent == ["c"]
        and "ground truth: c" in scores.table()
    )
    assert compute_confusion_matrix(scores).tolist() == [
        [1, 0, 0, 0],
        [0, 0, 1, 0],
        [0, 0, 0, 0],
        [0, 0, 1, 0],
    ]


def write_labels_and_detections(labels, **lefts_by_class):
    """Write one scene's labels from (left, class) pairs, and its detections from lefts by class."""

    def format_box(left):
        return " ".join(map(str, make_squares(left).ravel()))

    Path("data/labelTxt").mkdir(parents=True), Path("predictions").mkdir()
    Path("data/labelTxt/s.txt").write_text(
        "".join(f"{format_box(x)} {name}\n" for x, name in labels)
    )
    for name, lefts in lefts_by_class.items():
        Path(f"predictions/Task1_{name}.txt").write_text(
            "".join(f"s 0.9 {format_box(x)}\n" for x in lefts)
        )


def run_evaluate(*args):
    result = run_fred("evaluate", *args, "--json")
    assert result.status == 0, result.err
    return json.loads(result.out)


@pytest.mark.parametrize(
    ("x", "y", "devkit_iou"),
    [
        (1000, 700, 0.7500000000006366),
        (1000, 2300, 0.7499999999991511),
        (1001, 700, 0.7499999999997878),
        (1001, 2300, 0.7500000000008489),
        (1004, 2300, 0.75),
    ],
)
def test_iou_equal_to_threshold_is_rounded_as_in_devkit(x, y, devkit_iou):
    """The last column is what the devkit's compiled `iou_poly` returns for these two boxes."""
    label, box = (
        np.array([[n, y], [x + 40, y], [x + 40, y + 12], [n, y + 12]]) for n in (x, x + 10)
    )
    assert compute_devkit_iou(label, box) == devkit_iou
    Path("labelTxt").mkdir()
    Path("labelTxt/s.txt").write_text(" ".join(map(str, label.ravel())) + " ship")
    Path("Task1_ship.txt").write_text("s 0.9 " + " ".join(map(str, box.ravel())))
    assert run_evaluate(".", "--detections", ".")["AP75"] == (100 if devkit_iou > 0.75 else 0)


def test_unselected_classes_are_excluded_from_mean(scenes):
    all_classes = run_evaluate(scenes, "--weights", FIXTURE_MODEL)
    planes = run_evaluate(scenes, "--weights", FIXTURE_MODEL, "--classes", "Plane")
    assert list(planes["per_class"]) == ["plane"] and not planes["without_ground_truth"]
    assert planes["AP50"] == all_classes["per_class"]["plane"]["AP50"] > 80
    assert planes["per_class"]["plane"]["count"] == all_classes["per_class"]["plane"]["count"]
    assert package.evaluate(scenes, FIXTURE_MODEL, classes=["plane"]).to_dict() == planes


def test_evaluate_scores_the_boxes_that_detect_writes(scenes):
    """The fixture model gives some objects a low-scoring second class, which is labeled here."""
    shutil.copytree(scenes / "val", "data")
    for path in Path("data/labelTxt").iterdir():
        swap = {"ship": "vehicle", "vehicle": "ship", "plane": "ship"}
        path.write_text(" ".join(swap.get(word, word) for word in path.read_text().split(" ")))
    results = []
    for number, extra in enumerate(([], ["--every-class"])):
        options = "--weights", FIXTURE_MODEL, *extra
        run_fred(
            "detect", "data/images", *options, "--score=0.05", "--format=dota", "--output", number
        )
        results.append(run_evaluate("data", *options)["AP50"])
        assert results[-1] == pytest.approx(run_evaluate("data", "--detections", number)["AP50"])
    assert results[0] < results[1]


def test_merged_classes_count_once_and_ignored_regions_are_excluded():
    write_labels_and_detections(
        [(0, "car"), (50, "van"), (100, "DontCare")], car=[0, 50, 102], bus=[50]
    )
    options = ["--rename", "van=car,bus=car", "--ignore", "DontCare"]
    rows = run_evaluate("data", "--detections", "predictions", "--output", "out", *options)[
        "per_class"
    ]
    assert Path("out/confusion.png").exists()  # although there are no images
    assert list(rows) == ["car"] and (rows["car"]["count"], rows["car"]["F1"]) == (2, 100)
    assert run_evaluate("data", "--detections", "predictions")["per_class"]["car"]["count"] == 3


def test_class_missing_from_model_is_reported_and_can_be_renamed(scenes):
    shutil.copytree(scenes / "val", "data")
    for path in Path("data/labelTxt").iterdir():
        path.write_text(path.read_text().replace("plane", "jet"))
    assert (
        "no class of their name: jet."
        in run_fred("evaluate", "data", "--weights", FIXTURE_MODEL).out
    )
    for rename, name in (("jet=plane", "plane"), ("plane=jet", "jet")):
        scores = run_evaluate("data", "--weights", FIXTURE_MODEL, "--rename", rename)
        assert scores["per_class"][name]["AP50"] > 80


def test_split_option_selects_test_split(scenes):
    for name, source in dict(train="train", val="train", test="val").items():
        shutil.copytree(scenes / source, f"data/{name}")
    expected = run_evaluate(scenes, "--weights", FIXTURE_MODEL)
    assert run_evaluate("data", "--weights", FIXTURE_MODEL, "--split", "test") == expected


def test_val_split_with_only_difficult_labels_has_no_scores(scenes, detector):
    shutil.copytree(scenes, "data")
    for path in Path("data/val/labelTxt").iterdir():
        path.write_text("0 0 9 0 9 9 0 9 ship 1\n")
    assert "no labeled object" in run_fred("evaluate", "data", "--weights", FIXTURE_MODEL).err
    dataset = read_dataset("data", split="val")
    result = evaluate_detector(detector, dataset.samples, dataset.class_names, tune=True)
    assert result.scores is None and result.info == detector.info and len(result.detections) == 2


def test_headings_are_compared_with_first_label_edge():
    up = np.array([[0, 0], [10, 0], [10, 10], [0, 10]], float)  # its first edge is at the top
    corners = np.array([np.roll(up, -n, 0) + 50 * n for n in range(5)])  # up, right, down...
    names = np.array(["a"] * 4 + ["b"], object)
    sample = Sample("s", None, corners, names, np.zeros(5, int), names)
    headings = {"heading": np.array([350, 130, 0, 220, np.nan, 0])}
    labels = np.array([0, 0, 0, 0, 1, 0])
    detections = Detections(
        np.vstack([corners, [up + 999]]), np.ones(6), labels, NAMES, None, headings
    )
    rows = score_detections([sample], {"s": detections}, NAMES).per_class
    assert rows["a"]["front"] == 50 and "front" not in rows["b"]


def test_model_headings_are_scored(scenes):
    rows = run_evaluate(scenes, "--weights", FIXTURE_MODEL)["per_class"]
    assert rows["plane"]["front"] > 80


def test_hbb_labels_are_compared_with_bounds_in_mixed_datasets():
    thin = np.array([[0, 4], [4, 0], [40, 36], [36, 40]], float)  # its IoU with its bounds is 0.18
    bounds = np.array([[0, 0], [40, 0], [40, 40], [0, 40]], float)
    names = np.array(["a", "b", "c"], object)
    label_types = np.array([LabelType.HBB, LabelType.ORIENTED, LabelType.ORIENTED])
    corners = np.array([bounds, bounds, thin])
    sample = Sample(
        "s", None, corners, names, np.zeros(3, int), names, (40, 40), label_types=label_types
    )
    detections = Detections(np.array([thin] * 3), np.ones(3), np.arange(3), NAMES)
    for degrees in (0, 30):
        rotated = replace(detections, corners=rotate_points(detections.corners, (40, 40), degrees))
        scores = score_detections([rotate_sample(sample, degrees)], {"s": rotated}, NAMES)
        assert [row["AP"] for row in scores.per_class.values()] == [100, 0, 100]
    assert "1 of 3 labels are axis-aligned" in scores.table()


def test_hbb_label_is_compared_with_point_set():
    box = np.array([[20, -10], [50, 20], [20, 50], [-10, 20]], float)
    points = np.array([[5, 5], [35, 5], [35, 35], [5, 35]], float)
    names, label_types = np.array(["a"], object), np.array([LabelType.HBB])
    sample = Sample(
        "s", None, points[None], names, np.zeros(1, int), names, label_types=label_types
    )
    detections = Detections(box[None], np.ones(1), np.zeros(1, int), NAMES, 0.9 * points[None] + 3)
    assert score_detections([sample], {"s": detections}, NAMES).means["AP"] == 100
    assert (
        score_detections([sample], {"s": replace(detections, points=None)}, NAMES).means["AP"] == 0
    )


def test_empty_missing_and_invalid_result_files():
    Path("labelTxt").mkdir(), Path("predictions").mkdir()
    box = "0 0 9 0 9 9 0 9"
    Path("labelTxt/a b.c__d.txt").write_text(
        "".join(f"{box} {name}\n" for name in ("ship", "plane", "car"))
    )
    Path("predictions/Task1_Ship.txt").write_text(f"a b.c__d 0.9 {box}\r\n")
    Path("predictions/Task1_plane.txt").write_text("")
    rows = json.loads(run_fred("evaluate", ".", "--detections", "predictions", "--json").out)[
        "per_class"
    ]
    assert {name: round(row["AP50"]) for name, row in rows.items()} == {
        "car": 0,
        "plane": 0,
        "ship": 100,
    }
    Path("predictions/Task1_plane.txt").write_text(f"\na b.c__d nan {box}\n")
    assert "Task1_plane.txt:2" in run_fred("evaluate", ".", "--detections", "predictions").err


def test_evaluator_accepts_full_images_and_scores_difficult_objects(scenes):
    (name,) = register_dataset("full_images", scenes / "val")
    MetadataCatalog.get(name).score_difficult = True
    evaluator = DOTAEvaluator(name, "out")
    for record, sample in zip(DatasetCatalog.get(name), evaluator.samples, strict=True):
        sample.difficulty[:] = 1
        objects = record["annotations"]
        instances = Instances(
            (record["height"], record["width"]),
            pred_boxes=RotatedBoxes(torch.tensor([entry["bbox"] for entry in objects])),
            pred_classes=torch.tensor([entry["category_id"] for entry in objects]),
            scores=torch.rand(len(objects)),
        )
        evaluator.process([record], [{"instances": instances}])
    assert evaluator.evaluate()["obb"]["AP"] == pytest.approx(100)
    for task, fields in ((1, 10), (2, 6)):
        with zipfile.ZipFile(f"out/Task{task}.zip") as archive:
            assert archive.namelist() == [
                f"Task{task}_{name}.txt" for name in ("plane", "ship", "vehicle")
            ]
            assert len(archive.read(f"Task{task}_ship.txt").splitlines()[0].split()) == fields


def test_evaluator_matches_detector_on_non_square_pixels(detector, trained_model):
    Path("data/images").mkdir(parents=True), Path("data/labelTxt").mkdir()
    grid = dict(crs="EPSG:32633", transform=from_origin(4e5, 5e6, 0.45, 0.3))
    image = write_raster(
        "data/images/s.tif", cv2.resize(make_image((384, 256)), (256, 256)), **grid
    )
    Path("data/labelTxt/s.txt").write_text("0 0 9 0 9 9 0 9 ship 0\n")
    (name,) = register_dataset("non_square", "data")
    evaluator = DOTAEvaluator(name, class_names=detector.class_names)
    run_evaluators(trained_model, detector.info, name, evaluator)
    assert compute_match_fraction(evaluator.detections["s"], detector(image, score=0.05)) == 1


@pytest.mark.slow
def test_two_rank_evaluation_matches_detector_and_submission(tmp_path):
    write_scenes(tmp_path / "data" / "val", 3, (700, 256), seed=13)  # several tiles each
    options = [
        "data.root=data",
        f"train.init_checkpoint={FIXTURE_MODEL}",
        "train.output_dir=out",
        "train.amp.enabled=False",  # or a CPU with bf16 would score in another precision than below
        "test.pictures=0",
    ]
    result = run_python(TRAIN_NET, "--config-file", "nano", "--eval-only", *options, ranks=2)
    assert result.status == 0, result.err
    trainer = json.loads(Path("out/scores.json").read_text())
    shutil.unpack_archive("out/submission/Task1.zip", "predictions")
    assert trainer["AP50"] > 85
    for source in (
        ["--weights", FIXTURE_MODEL, "--precision", "fp32"],
        ["--detections", "predictions"],
    ):
        other = json.loads(run_fred("evaluate", "data", *source, "--json").out)
        assert other["AP"] == pytest.approx(trainer["AP"], abs=0.3)


def test_unlabeled_test_split_gets_a_submission(scenes, monkeypatch):
    monkeypatch.setenv("DETECTRON2_DATASETS", "store")
    shutil.copytree(scenes / "val/images", "store/dota_v1.0/test/images")
    options = [
        "data.val=dota_v1.0_test",
        f"train.init_checkpoint={FIXTURE_MODEL}",
        "train.output_dir=out",
    ]
    assert evaluate(load_config("nano", options)) == {}
    with zipfile.ZipFile("out/submission/Task1.zip") as archive:
        assert archive.read("Task1_ship.txt").startswith(b"S12000")


def test_angles_option_scores_rotated_images(scenes):
    options = "--weights", FIXTURE_MODEL, "--angles", "45,90", "--json", "--output", "out"
    result = run_fred("evaluate", scenes, *options)
    angles = json.loads(result.out)["angles"]
    assert angles["90"] == pytest.approx(angles["0"], abs=0.01) and angles["45"]["AP50"] > 70
    assert Path("out/angles.png").exists()
