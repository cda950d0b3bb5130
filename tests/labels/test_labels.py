"""Datasets in each format, malformed label files, and `fred check`."""

import math
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import shapely
from helpers import compute_corner_error, run_fred
from label_files import (
    PLANE,
    ROBNDBOX,
    SHIP,
    YOLO_LINE,
    format_coco_json,
    format_voc,
    read_label_files,
    write_dataset_directory,
)
from label_writers import WRITERS

from fred.geometry import fit_rectangles
from fred.labels.dataset import checked, read_dataset
from fred.labels.formats import parsing as limits
from fred.utils.errors import InputError


def assert_same_objects(expected, actual, exact_corners):
    assert len(expected.samples) == len(actual.samples)
    by_name = {sample.name: sample for sample in actual.samples}
    for sample in expected.samples:
        other = by_name[sample.name]
        assert list(other.classes) == list(sample.classes)
        if len(sample.classes):
            assert (
                compute_corner_error(fit_rectangles(sample.corners), fit_rectangles(other.corners))
                < 0.01
            )
            assert not exact_corners or compute_corner_error(sample.corners, other.corners) < 0.01


@pytest.fixture(scope="module")
def ssdd_subset(real_data):
    """A seeded subset of SSDD's val split."""
    dataset = read_dataset(real_data / "ssdd" / "val", labels_only=True)
    indices = np.random.default_rng(0).choice(len(dataset.samples), 16, replace=False)
    return replace(dataset, splits={"train": [dataset.samples[index] for index in indices]})


@pytest.mark.parametrize("format_name", WRITERS)
def test_ssdd_round_trips_in_each_format(format_name, ssdd_subset):
    write, exact_corners = WRITERS[format_name]
    write(ssdd_subset, Path("data"))
    assert_same_objects(ssdd_subset, checked(read_dataset("data")), exact_corners)


@pytest.mark.parametrize("format_name", sorted(set(WRITERS) - {"hrsc"}))
def test_synthetic_scenes_round_trip_in_each_format(format_name, scenes):
    original = read_dataset(scenes / "val")
    write, exact_corners = WRITERS[format_name]
    write(original, Path("data"))
    assert_same_objects(original, checked(read_dataset("data")), exact_corners)


@pytest.mark.parametrize(
    "text",
    [
        f"imagesource:GoogleEarth\ngsd:0.25\n{SHIP}\n{PLANE}\n",
        f"imagesource:GF\r\ngsd:null\r\n{SHIP}\r\n{PLANE}\r\n",
        f"\ufeff{SHIP}\n\n  \n{PLANE}",
        f"{SHIP}\r{PLANE}\r",
        f"{SHIP}\n{PLANE}\n".replace(" ", "\t"),
        f" {SHIP} \n{PLANE}\n".replace(" ", "   "),
        f"{SHIP[:-2]}\n{PLANE}\n",
        "9 28 49 30 50 12 10 10 ship 0\n90 80 60 80 60 60 90 60 plane 1.0\n",
        f"10 10 50 12 9 28 49 30 ship 0\n{PLANE}\n",
    ],
)
def test_dota_parser_accepts_formatting_variants(text):
    (sample,) = read_label_files({"labelTxt/a.txt": text}).samples
    assert list(sample.classes) == ["ship", "plane"] and sample.difficulty.tolist() == [0, 1]
    expected = np.array([line.split()[:8] for line in (SHIP, PLANE)], float).reshape(2, 4, 2)
    assert shapely.equals(shapely.polygons(sample.corners), shapely.polygons(expected)).all()
    assert np.array_equal(fit_rectangles(sample.corners), fit_rectangles(expected))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("10 nan 50 12 49 30 9 28 ship 0", "'nan' is not a finite number"),
        ("10 ten 50 12 49 30 9 28 ship 0", "'ten' is not a number"),
        ("10 10 50 12 49 30 9 ship 0", "'ship' is not a number"),
        ("10 10 50 12 49 30 9 28", "8 field"),
        ("10 10 50 12 49 30 9 28 7 ship 0", "too many fields"),
        ("10,5 10 50 12 49 30 9 28 ship 0", "decimal point"),
        ("10 10 50 12 49 30 9 28 ship 0.93", "difficulty"),
        ("10 10 50 12 49 30 9 28 caf\udce9", "UTF-8"),
    ],
)
@pytest.mark.torch
def test_invalid_line_is_reported_before_training_starts(line, cause):
    data = write_dataset_directory(
        {"labelTxt/a.txt": f"{SHIP}\n\n{line}\n".encode(errors="surrogateescape")}
    )
    result = run_fred("train", data)
    assert result.status == 1 and "a.txt:3" in result.err and cause in result.err
    assert not Path("runs").exists()


def test_empty_missing_orphan_and_degenerate_labels_are_distinguished():
    files = {
        "labelTxt/a.txt": f"{SHIP}\n5 5 5 5 5 5 5 5 ship 0\n",
        "labelTxt/b.txt": "",
        "labelTxt/d.txt": SHIP,
    }
    dataset = read_label_files(
        files, ["images/a.png", "images/b.png", "images/c.png", "images/._a.png"]
    )
    assert [(s.name, len(s.classes)) for s in dataset.samples] == [("a", 1), ("b", 0)]
    summary = dataset.report.format_summary()
    assert len(summary) == 3
    for count, location in [
        ("1 object", "a.txt:2"),
        ("1 image", "c.png"),
        ("1 label file", "d.txt"),
    ]:
        assert any(line.startswith(count) and location in line for line in summary)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (
            {"data.yaml": "names: [a]", "labels/a.txt": "0 0.5 0.5 0.2 0.2 0.7"},
            "a.txt:1: the sixth",
        ),
        (
            {"data.yaml": "names: [a]", "labels/a.txt": "3" + YOLO_LINE[1:]},
            "a.txt:1: unknown class 3.*0: a",
        ),
        ({"data.yaml": "names: [a]", "labels/a.txt": "0 10 10 50 10 50 30 10 30"}, "not pixels"),
        ({"data.yaml": "names:\n  - a\n b: [", "labels/a.txt": YOLO_LINE}, "data.yaml:3"),
        ({"labels/a.txt": YOLO_LINE}, "need a data.yaml"),
        ({"a.xml": "<annotation>\n<object>\n</annotation>"}, "a.xml:3"),
        (
            {"a.xml": "<annotation>\n<object><name>a</name></object></annotation>"},
            "a.xml:2.*neither",
        ),
        ({"x.json": '{\n"images": [,]}'}, "x.json:2"),
        ({"x.json": "[1, 2]"}, "not a COCO, labelme"),
        ({"labels/a.txt": SHIP, "labels/old/a.txt": SHIP[1:]}, "more than one file"),
        ({}, "found no label files"),
    ],
)
def test_invalid_file_error_includes_cause(files, cause):
    with pytest.raises(InputError, match=cause):
        read_label_files(files)


def make_coco_files(*annotations, **image):
    return {"x.json": format_coco_json(*annotations, **image)}


def test_coco_polygons_masks_and_rotated_boxes_become_rectangles():
    ring = [10, 10, 30, 10, 50, 10, 50, 30, 30, 25, 10, 30]
    mask = dict(size=[100, 100], counts=[1010, *[20, 80] * 39, 20, 5070])
    rotated = dict(bbox=[20, 0, 20, 40], attributes=dict(rotation=90))
    (sample,) = read_label_files(
        make_coco_files(dict(segmentation=[ring]), dict(segmentation=mask, difficult=1), rotated)
    ).samples
    assert (
        compute_corner_error(sample.corners, [[[10, 10], [50, 10], [50, 30], [10, 30]]] * 3) < 1e-6
    )
    assert sample.difficulty.tolist() == [0, 1, 0]


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (make_coco_files(dict(bbox=[1, 2, 3])), "annotation 0: has neither"),
        (make_coco_files(*(dict(bbox=[50, 50, 30, 9, n / 4]) for n in range(6))), "radians"),
        (make_coco_files(dict(bbox=[50, 50, 30, math.nan, 40])), "annotation 0: 'nan'"),
        (make_coco_files(width=640, height=480), "labels say 640 x 480"),
    ],
)
def test_ambiguous_coco_is_rejected(files, cause):
    with pytest.raises(InputError, match=cause):
        read_label_files(files)


def test_limits_are_enforced(monkeypatch):
    data = write_dataset_directory({"labelTxt/a.txt": f"{SHIP}\n" * 5})
    monkeypatch.setattr(limits, "MAX_OBJECTS", 4)
    assert "objects exceed the limit" in run_fred("check", data).out
    Path(data, "labelTxt/a.txt").write_text(SHIP)
    Path(data, "labelTxt/a.xml").write_text(format_voc(*[ROBNDBOX] * 5))
    assert f"error: {data}/labelTxt/a.xml: 5 objects exceed" in run_fred("check", data).out
    monkeypatch.setattr(limits, "MAX_FILE_BYTES", 10)
    assert "bytes exceed the limit" in str(run_fred("check", data))


def test_check_lists_counts_and_every_problem(scenes):
    result = run_fred("check", scenes, "--output", "report")
    assert result.status == 0 and "vehicle" in result.out and "long side" in result.out
    assert len(list(Path("report").glob("*.png"))) == 7

    data = shutil.copytree(scenes, "copy")
    first, second, *_ = sorted(Path(data, "train/labelTxt").iterdir())
    first.write_text("x\n" * 30)
    second.write_text(f"{SHIP}\n{SHIP}\n900 900 950 900 950 930 900 930 ship\n")
    image = next(Path(data, "val/images").iterdir())
    image.write_bytes(image.read_bytes()[:5000])
    result = run_fred("check", data)
    assert result.status == 1 and "31 error(s), 2 warning(s)" in result.out
    assert all(location in result.out for location in (f"{second}:2", f"{second}:3", str(image)))
    (line,) = [line for line in result.out.splitlines() if str(first) in line]
    assert "29 more like it" in line and f"{first}:30" not in line
    assert f"{first}:30" in Path("runs/check/problems.txt").read_text()
