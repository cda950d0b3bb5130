"""The labeled area: drawn, inferred, or with holes for crowds."""

import json
from pathlib import Path

import numpy as np
import pytest
import shapely
from helpers import FIXTURE_MODEL, run_fred, write_raster
from label_files import (
    BOX,
    CORNERS,
    DOTA_LINE,
    FLAT_CORNERS,
    SIZE,
    format_coco_json,
    format_geojson,
    has_warning,
    read_label_files,
    repeat_text,
    write_dataset_directory,
)
from PIL import Image
from rasterio.transform import from_origin

from fred.data.synthetic import make_scene
from fred.labels.dataset import read_dataset
from fred.labels.tiling import plan_tiles, write_tiles
from fred.labels.writing import format_dota
from fred.structures.pixel_scaling import FILL_COLOR, PixelScaling
from fred.structures.sample import LabelType


def test_crowds_are_ignored_regions_but_cvat_masks_are_objects():
    mask = dict(size=[100, 200], counts=[1010, *[20, 80] * 39, 20, 15070])  # x 10-50, y 10-30
    crowd = dict(segmentation=mask, iscrowd=1)
    (sample,) = read_label_files({"x.json": format_coco_json(BOX, crowd)}, size=SIZE).samples
    assert len(sample.classes) == 1
    assert sample.area.equals(shapely.box(0, 0, *SIZE) - shapely.box(10, 10, 50, 30))
    cvat_mask = crowd | dict(attributes=dict(occluded=False))
    (sample,) = read_label_files({"x.json": format_coco_json(BOX, cvat_mask)}, size=SIZE).samples
    assert sample.difficulty.tolist() == [0, 0] and sample.area is None
    region = dict(poly=[0, 0, 20, 0, 0, 20], category_id=9)  # SODA-A's
    dataset = read_label_files({"x.json": format_coco_json(BOX, region)}, size=SIZE)
    assert dataset.class_names == ["ship"] and dataset.samples[0].area.area == 20000 - 200


def test_labeled_area_extends_over_boundary_object():
    left = np.array([[0, 0], [85, 0], [85, 100], [0, 100]])
    files = {"labels/a.txt": DOTA_LINE, "area.geojson": format_geojson(left)}
    (sample,) = read_label_files(files, size=SIZE).samples
    assert sample.area.equals(shapely.Polygon(left) | shapely.Polygon(CORNERS))


def format_ship_grid(right, bottom):
    offsets = [(x, y) for x in np.linspace(0, right - 110, 3) for y in (0, bottom - 60)]
    return "\n".join(f"{' '.join(map(str, (CORNERS + xy).ravel()))} ship 0" for xy in offsets)


def write_orthomosaic(name):
    options = dict(crs="EPSG:32633", transform=from_origin(5e5, 5e6, 1, 1), compress="deflate")
    write_raster(Path("data", name), np.full((900, 900), 200, np.uint8), **options)


def test_area_is_inferred_for_clustered_labels():
    data = write_dataset_directory({"a.txt": format_ship_grid(300, 300)}, [])
    write_orthomosaic("a.tif")
    (sample,) = read_dataset(data).samples
    assert sample.area.covers(shapely.multipoints(sample.corners.reshape(-1, 2)))
    assert shapely.box(0, 0, 340, 340).covers(sample.area)
    result = run_fred("check", data)
    assert f"labeled area is {sample.area.area / 900**2:.1%} of train" in result.out
    assert "partially labeled" in result.out
    drawn = np.asarray(Image.open("runs/check/sample_a.png").convert("L"))
    assert drawn[800, 800] < drawn[150, 150] == 200

    raster_corners = np.array([[0, 0], [900, 0], [900, 900], [0, 900]]) * (1, -1) + (5e5, 5e6)
    crs = dict(crs=dict(type="name", properties=dict(name="EPSG:32633")))
    (sample,) = read_label_files({"area.geojson": format_geojson(raster_corners) | crs}, []).samples
    assert sample.area.area == pytest.approx(900**2)


@pytest.mark.parametrize("format", ["gpkg", "dota"])
def test_model_and_its_saved_detections_get_the_same_score(format):
    pixels, sample = make_scene(np.random.default_rng(3), (640, 256))
    sample = sample.select(sample.corners[..., 0].max(1) < 300)
    text = format_dota(sample)
    data = write_dataset_directory({"labels/a.txt": text, "labels/deleted_image.txt": text}, [])
    write_raster(data / "a.tif", pixels, crs="EPSG:32633", transform=from_origin(5e5, 5e6, 1, 1))
    assert read_dataset(data).samples[0].area.bounds[2] < 320
    model = "--weights", FIXTURE_MODEL, "--precision", "fp32", "--score", 0.05
    assert (
        run_fred("detect", data / "a.tif", *model, "--format", format, "--output", "out").status
        == 0
    )
    direct, saved = (
        json.loads(run_fred("evaluate", data, "--json", *source).out)
        for source in (model, ["--detections", "out"])
    )
    assert direct["AP50"] > 80 and saved["AP50"] == pytest.approx(direct["AP50"])
    for name, row in direct["per_class"].items():
        assert saved["per_class"][name]["count"] == row["count"]


@pytest.mark.parametrize(("train_count", "is_inferred"), [(2, True), (9, False)])
def test_inferred_area_does_not_depend_on_the_splits_read(train_count, is_inferred):
    names = ["val/a", *(f"train/n{number}" for number in range(train_count))]
    data = write_dataset_directory(repeat_text("{}.txt", names, format_ship_grid(300, 300)), [])
    for name in names:
        write_orthomosaic(f"{name}.tif")
    for split in (None, "val", "all"):
        assert (read_dataset(data, split).splits["val"][0].area is not None) == is_inferred


@pytest.mark.parametrize("has_ignored_region", [False, True])
def test_convert_does_not_save_an_inferred_area(has_ignored_region):
    region = "\n130 130 150 130 150 150 130 150 DontCare 0" * has_ignored_region
    data = write_dataset_directory({"a.txt": format_ship_grid(300, 300) + region}, [])
    write_orthomosaic("a.tif")
    options = ["--ignore", "DontCare"] * has_ignored_region
    assert run_fred("convert", data, "out", "--format", "dota", *options).status == 0
    assert Path("out/images/a.area.geojson").exists() == has_ignored_region
    assert read_dataset("out").samples[0].area.bounds[2] < 340
    Path("out/labelTxt/a.txt").write_text(format_ship_grid(900, 900))
    assert len(read_dataset("out").samples[0].classes) == 6


def test_too_few_labels_to_infer_an_area_give_a_warning():
    data = write_dataset_directory({"a.txt": DOTA_LINE}, [])
    write_orthomosaic("a.tif")
    dataset = read_dataset(data)
    assert dataset.samples[0].area is None and has_warning(dataset, "assumed to be fully labeled")


def test_no_area_is_inferred_for_typical_scenes():
    clustered = format_ship_grid(300, 300)
    assert read_label_files({"a.txt": clustered}, ["a.png"], (900, 900)).samples[0].area is None
    write_orthomosaic("b.tif")
    assert all(
        s.area is None for s in read_label_files({"b.txt": format_ship_grid(900, 900)}, []).samples
    )
    names = [f"n{number}" for number in range(9)]
    for name in names:
        write_orthomosaic(f"{name}.tif")
    assert all(
        s.area is None
        for s in read_label_files(repeat_text("{}.txt", names, clustered), []).samples
    )


def test_no_area_is_inferred_for_dota_scenes(real_data):
    assert all(sample.area is None for sample in read_dataset(real_data / "dota-scenes").samples)


def test_tile_pixels_outside_area_get_fill_color():
    holes = shapely.buffer(shapely.points(np.random.uniform(0, 200, (30, 2))), 9, quad_segs=1)
    sliver = shapely.LineString([(3, 7), (190, 61)]).buffer(0.4)
    (sample,) = read_label_files({"labels/a.txt": DOTA_LINE}, size=(200, 200)).samples
    sample.area = shapely.Point(90, 110).buffer(105) - shapely.union_all([*holes, sliver])
    for tile in plan_tiles(sample, 120, 40, 1, PixelScaling()):
        tile.image = Path("tile.npy")
        write_tiles([tile])
        y, x = np.mgrid[:120, :120] + 0.5
        inside = shapely.contains_xy(sample.area, x + tile.window.left, y + tile.window.top)
        assert np.array_equal((np.load("tile.npy") == FILL_COLOR).all(-1), ~inside)


@pytest.mark.torch
def test_detectron2_records_match_their_coco_file():
    from detectron2.data.datasets import load_coco_json

    from fred.data.records import from_records

    ship = dict(segmentation=[FLAT_CORNERS], bbox=[57, 21, 46, 38])
    document = format_coco_json(
        ship, dict(bbox=[150, 5, 9, 9]), dict(bbox=[0, 70, 40, 30], iscrowd=1)
    )
    document["images"][0] |= dict(width=200, height=100)
    (expected,) = read_label_files({"x.json": document}, size=SIZE).samples
    (sample,) = from_records(load_coco_json("data/x.json", "data"), {4: "ship"})
    assert np.array_equal(sample.corners, expected.corners) and sample.area.equals(expected.area)
    assert list(sample.label_types) == [LabelType.ORIENTED, LabelType.HBB]
