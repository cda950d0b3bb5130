"""The options of `fred detect`: thresholds, areas, zones and multiple processes."""

import os
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import rasterio
import shapely
from catalog_helpers import detect_with_graph
from helpers import (
    FIXTURE_MODEL,
    compute_corner_error,
    make_image,
    run_fred,
    run_python,
    write_raster,
)
from output_helpers import (
    UTM,
    detect_with_fixture,
    read_csv,
    run_detect,
    save_geotiff,
    save_image,
    save_polygons,
)
from pyogrio import raw
from rasterio.transform import Affine

from fred.inference.workers import map_images
from fred.outputs.dota import read_task1
from fred.outputs.reading import read_detections
from fred.structures.sample import Sample


def test_real_rasters_run_with_the_bundled_model(real_data):
    result = run_fred("detect", real_data / "geotiff")
    assert result.status == 0 and result.err.count("bundled model") == 1
    assert sorted(path.suffix for path in Path("detections").glob("[!.]*")) == [".geojson"] * 2


@pytest.mark.torch
@pytest.mark.slow
def test_two_ranks_give_the_results_of_one():
    for seed in range(3):
        save_image(f"in/{seed}.png", seed=seed)
    options = ["in", "--format", "dota", "--format", "yolo"]
    model = "--weights", FIXTURE_MODEL, "--precision", "fp32"
    result = run_python(
        "-m", "fred", "detect", *options, *model, "--output", "distributed", ranks=2
    )
    assert result.status == 0 and result.err.count("3 image(s) done") == 1
    detect_with_fixture(*options)
    actual, expected = read_task1(Path("distributed")), read_task1(Path("out"))
    assert len(actual) == 3 and all(
        compute_corner_error(actual[n].corners, expected[n].corners) < 0.05 for n in expected
    )


def test_worker_processes_give_the_same_results_and_propagate_errors(detector, monkeypatch):
    thread_count = property(lambda _: 2, lambda *_: None)
    monkeypatch.setattr(type(detector.backend), "threads", thread_count, raising=False)
    for seed in range(16):
        save_image(f"in/{seed}.png", (160, 128), seed)
    Path("in/truncated.png").write_bytes(Path("in/0.png").read_bytes()[:500])
    result = run_detect("in", "--format", "table", "--format", "png")
    assert "16 image(s) done" in result.err and "truncated.png: cannot" in result.err
    images = [row["image"] for row in read_csv("out/detections.csv")]
    for name in (f"in/{seed}.png" for seed in range(16)):
        assert images.count(name) == len(detector(name))

    def map_in_workers(function):
        return list(map_images(function, range(20), lambda _: (9, 9), detector))

    assert os.getpid() not in map_in_workers(lambda _: os.getpid())
    with pytest.raises(OSError, match=r"^\[Errno 2\] No such file or directory: 'missing'$"):
        map_in_workers(lambda _: Path("missing").read_text())
    with pytest.raises(OSError, match="a worker process was killed"):
        map_in_workers(lambda _: os._exit(1))


@pytest.mark.torch
def test_model_thresholds_are_the_default(detector):
    from fred.modeling.model_file import load_model, save_model

    model, info = load_model(FIXTURE_MODEL)
    thresholds = dict.fromkeys(info.class_names, 0.3) | {"ship": 1.0}
    save_model(Path("m.safetensors"), model, replace(info, thresholds=thresholds))
    for options, has_ships in (([], False), (["--score", 0.3], True)):
        detect_with_fixture(save_image("a.png"), *options, weights="m.safetensors")
        classes = {row["class"] for row in read_csv("out/a.csv")}
        assert classes and ("ship" in classes) == has_ships


def test_aoi_and_length_limits_filter_the_boxes():
    detect_with_fixture(save_geotiff("a.tif", (384, 256)), "--format", "csv")
    all_rows = read_csv("out/a.csv")
    lengths = sorted(float(row["length_m"]) for row in all_rows)
    limits = "--min-length", lengths[2] - 0.002, "--max-length", lengths[-3] + 0.002
    detect_with_fixture("a.tif", "--format", "csv", "--resume", *limits)
    assert sorted(float(row["length_m"]) for row in read_csv("out/a.csv")) == lengths[2:-2]

    def compute_center_xs(rows):
        return np.array([(float(row["x1"]) + float(row["x3"])) / 2 for row in rows])

    for right in (250, 150):  # --resume must detect that the layer has changed
        overlapping = [shapely.box(-9, -9, right, 300), shapely.box(0, 0, 140, 200)]
        save_polygons("aoi.geojson", overlapping, ["west", "inside it"])
        detect_with_fixture("a.tif", "--format", "csv", "--aoi", "aoi.geojson", "--resume")
        assert (
            0 < len(read_csv("out/a.csv")) == np.count_nonzero(compute_center_xs(all_rows) < right)
        )


@pytest.mark.parametrize("format_name", ["geojson", "gpkg"])
def test_merged_rasters_are_counted_by_zone(detector, format_name):
    pixels = make_image((448, 256))
    for name, left in (("west", 0), ("east", 192)):
        grid = UTM["transform"] * Affine.translation(left, 0)
        write_raster(f"{name}.tif", pixels[:, left : left + 256], crs=UTM["crs"], transform=grid)
    expected = detector(write_raster("full.tif", pixels, **UTM))
    ends = shapely.box(0, 0, 100, 256) | shapely.box(300, 0, 448, 256)
    zones = {"=ends": ends, "middle": shapely.box(100, 0, 300, 256)}
    save_polygons("z.geojson", [*zones.values(), shapely.box(900, 0, 990, 90)], [*zones, "outside"])
    options = "west.tif", "east.tif", "--zones", "z.geojson", "--format", format_name

    assert "1 zone(s), such as number 3, lie partly" in detect_with_fixture(*options, "--merge")
    rows = read_csv("out/zones.csv")
    assert [row["name"] for row in rows] == ["'=ends", "middle", "outside"]
    meta, _, shapes, columns = raw.read(f"out/zones.{format_name}")
    assert (
        list(meta["fields"]) == list(rows[0]) == ["name", *expected.class_names, "coverage"]
        and len(shapes) == 3
    )
    for name, column in zip(expected.class_names, columns[1:-1], strict=True):
        centers = expected.corners[expected.names == name].mean(1)
        counts = [np.count_nonzero(shapely.contains_xy(zone, centers)) for zone in zones.values()]
        assert [row[name] for row in rows] == [*map(str, counts), ""]
        assert np.array_equal(column, [*counts, np.nan], equal_nan=True)

    detections = read_detections(Path("out"), [Sample("full", Path("full.tif"))])["full"]
    assert compute_corner_error(detections.corners, expected.corners) < 0.05


def test_rank_without_torchrun_runs_its_shard_without_pytorch(monkeypatch):
    for seed in range(3):
        save_image(f"in/{seed}.png", seed=seed)
    Path("in/3.png").write_text("corrupt")
    detect_with_graph("in", "--format=table", "--output=single", status=1)
    monkeypatch.setitem(sys.modules, "detectron2.utils", None)
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank, status in ((1, 1), (0, 0)):
        monkeypatch.setenv("RANK", str(rank))
        assert "takes 2 of the 4" in detect_with_graph("in", "--format=table", status=status)
    assert read_csv("out/detections.csv") == read_csv("single/detections.csv")
    assert Path("out/failed.txt").read_text().endswith("3.png\n")
    monkeypatch.setenv("RANK", "2")
    assert "expected 0 <= RANK < WORLD_SIZE" in detect_with_graph("in", status=1)


def test_resume_opens_only_scenes_whose_files_have_changed(monkeypatch):
    save_geotiff("in/a.tif"), save_geotiff("in/b.tif")
    detect_with_graph("in", "--format=geoparquet")
    opened, open_raster = set(), rasterio.open
    monkeypatch.setattr(
        rasterio, "open", lambda path: opened.add(Path(path).name) or open_raster(path)
    )
    assert "2 skipped" in detect_with_graph("in", "--format=geoparquet", "--resume") and not opened
    transform = "<GeoTransform>500000, 0.3, 0, 5000000, 0, -0.3</GeoTransform>"
    Path("in/b.tif.aux.xml").write_text(f"<PAMDataset>{transform}</PAMDataset>")
    assert "1 image(s) done, 1 skipped" in detect_with_graph(
        "in", "--format=geoparquet", "--resume"
    )
    assert opened == {"b.tif"}
