"""`fred convert`: conversion between label formats, and from HBBs to oriented boxes."""

import csv
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from helpers import FIXTURE_MODEL, compute_shapely_iou, make_image, run_fred, write_raster
from label_files import (
    BNDBOX,
    BOUNDS,
    CORNERS,
    DOTA_LINE,
    PLANE,
    RADIANS,
    ROBNDBOX,
    SIZE,
    format_voc,
    write_dataset_directory,
)
from PIL import Image
from pycocotools.coco import COCO
from rasterio.transform import from_origin

from fred.data.synthetic import make_scene
from fred.geometry import compute_heading_vectors
from fred.inference.labeling.hbb_to_obb import fit_to_extents
from fred.labels.dataset import checked, read_dataset
from fred.labels.writing import format_yolo
from fred.structures.sample import LabelType

FORMATS = ["dota", "yolo", "coco", "labelme"]


def run_convert(data, format, *options):
    result = run_fred("convert", data, "out", "--format", format, *options)
    assert result.status == 0, result.err
    return checked(read_dataset("out", "all"))


@pytest.mark.parametrize("format", FORMATS)
def test_round_trip_preserves_splits_and_corner_order(format, scenes):
    original, converted = read_dataset(scenes), run_convert(scenes, format)
    assert converted.format.lower() == format and not converted.report.warnings
    assert {k: len(v) for k, v in converted.splits.items()} == dict(train=6, val=2)
    for expected, actual in zip(original.samples, converted.samples, strict=True):
        assert expected.name == actual.name and list(expected.classes) == list(actual.classes)
        assert actual.corners == pytest.approx(expected.corners, abs=0.006)


@pytest.mark.parametrize("format", FORMATS)
def test_round_trip_preserves_names_ignored_regions_and_georeferences(format):
    text = f"{DOTA_LINE}\n{PLANE}\n0 70 30 70 30 100 0 100 DontCare 0"
    names = ["x/a", "y/a", "test"]
    data = write_dataset_directory(
        {f"labels/{n}.txt": text for n in names}, ["images/x/a.png", "images/y/a.png"]
    )
    Path(data, "images/x/a.pgw").write_text("2\n0\n0\n-2\n500000\n5000000\n")
    georeference = dict(crs="EPSG:32633", transform=from_origin(5e5, 5e6, 2, 2))
    write_raster(data / "images/test.tif", make_image((100, 100)), **georeference)
    converted = run_convert(data, format, "--ignore", "DontCare", "--rename", "ship=#1 Type 2")
    assert [sample.name for sample in converted.splits["train"]] == ["test", "x_a", "y_a"]
    assert Path("out/images/x_a.pgw").exists() and round(converted.samples[0].gsd) == 2
    for sample in converted.samples:
        assert list(sample.classes) == ["#1 Type 2", "plane"] and sample.area.area == 100**2 - 900
        assert sample.difficulty.tolist() == [0, 0 if format == "yolo" else 1]


@pytest.mark.parametrize("format", ["yolo", "coco", "labelme"])
def test_round_trip_preserves_hbbs(format):
    (sample,) = run_convert(
        write_dataset_directory({"labels/a.xml": format_voc(ROBNDBOX, BNDBOX)}, size=SIZE), format
    ).samples
    assert list(sample.label_types) == [LabelType.ORIENTED, LabelType.HBB]
    assert sample.corners == pytest.approx(np.stack([CORNERS, BOUNDS]), abs=1e-3)


def test_output_conforms_to_labelme_and_coco():
    data = write_dataset_directory(
        {"labels/a.xml": format_voc(ROBNDBOX + "<flag>NO</flag>")}, size=SIZE
    )
    run_fred("convert", data, "one", "--format", "labelme")
    document = json.loads(Path("one/images/a.json").read_text())
    (shape,) = document["shapes"]
    assert Path("one/images", document["imagePath"]).exists()
    assert shape["shape_type"] == "rotation" and shape["direction"] == pytest.approx(RADIANS)
    assert shape["attributes"] == {"flag": "NO"}
    run_fred("convert", data, "two", "--format", "coco")
    coco = COCO("two/annotations.json")
    (annotation,) = coco.loadAnns(coco.getAnnIds())
    assert annotation["bbox"] == [57, 21, 46, 38] and annotation["area"] == 500


def test_convert_is_atomic_and_never_overwrites(monkeypatch):
    data = write_dataset_directory({"labels/a.txt": DOTA_LINE})
    before = sorted(data.rglob("*"))
    result = run_fred("convert", data, data, "--format", "dota")
    assert result.status == 1 and "not an empty directory" in result.err
    assert sorted(data.rglob("*")) == before

    def raise_disk_full(*_):
        raise OSError("the disk is full")

    monkeypatch.setattr("fred.labels.writing.format_dota", raise_disk_full)
    assert run_fred("convert", data, "out", "--format", "dota").status == 1
    assert [path.name for path in Path().iterdir()] == ["data"]


def test_hbb_extents_refine_inaccurate_detection():
    inaccurate = (CORNERS - (80, 40)) * 1.2 + (83, 38)
    assert compute_shapely_iou([inaccurate], [CORNERS]) < 0.5
    assert compute_shapely_iou(fit_to_extents(inaccurate[None], BOUNDS[None]), [CORNERS]) > 0.93


@pytest.mark.parametrize(("tight_on", "min_iou"), [("box", 0.8), ("object", 0.65)])
def test_model_converts_hbbs_to_oriented_boxes(tight_on, min_iou):
    pixels, ground_truth = make_scene(np.random.default_rng(3), (320, 256))
    _, hbb_sample = make_scene(np.random.default_rng(3), (320, 256), hbb_source=tight_on)
    pixels = np.pad(pixels, ((0, 100), (0, 0), (0, 0)), mode="constant", constant_values=90)
    names = sorted(set(ground_truth.classes))
    text = format_yolo(replace(hbb_sample, size=(320, 356)), names) + "0 0.5 0.92 0.1 0.05\n"
    data = write_dataset_directory({"labels/a.txt": text, "classes.txt": "\n".join(names)})
    Image.fromarray(pixels).save(data / "images/a.png")

    (sample,) = run_convert(data, "labelme", "--weights", FIXTURE_MODEL).samples
    assert list(sample.classes) == [*ground_truth.classes, names[0]]
    assert np.median(compute_shapely_iou(sample.corners[:-1], ground_truth.corners)) > min_iou
    heading_matches = (
        compute_heading_vectors(sample.corners[:-1]) * compute_heading_vectors(ground_truth.corners)
    ).sum(1) > 0
    assert heading_matches.mean() > 0.7
    assert sample.extras["model_labelled"][:-1].all() and not sample.extras["model_labelled"][-1]
    assert "model-labeled" in Path("out/README.txt").read_text()
    review_rows = list(csv.DictReader(Path("out/review.csv").read_text().splitlines()))
    assert (
        len(review_rows) < len(ground_truth.classes) / 3
        and "found nothing" in review_rows[-1]["doubt"]
    )
    assert review_rows[-1]["original"].endswith(f"a.txt:{len(sample.classes)}")
