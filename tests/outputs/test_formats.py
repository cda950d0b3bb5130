"""The formats that `fred detect` writes, and reading them back."""

import json
import pickle
import sqlite3
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
import shapely
import yaml
from helpers import FIXTURE_MODEL, compute_corner_error, make_image, write_raster
from output_helpers import (
    detect_with_fixture,
    read_csv,
    reproject,
    save_geotiff,
    save_image,
    save_polygons,
    write_zones,
)
from PIL import Image
from pyogrio import raw
from rasterio.transform import Affine, from_origin

from fred.data.synthetic import make_scene
from fred.inference.detector import Detector
from fred.labels.dataset import checked, read_dataset
from fred.outputs.dota import read_task1
from fred.outputs.reading import read_detections
from fred.structures.sample import Sample
from fred.utils.errors import InputError

GRIDS = {
    "utm": ("EPSG:32633", from_origin(4e5, 5e6, 0.3, 0.3)),
    "degrees": ("EPSG:4326", from_origin(-70.6, -33.4, 3e-6, 3e-6)),
    "feet": ("EPSG:2263", from_origin(1e6, 2e5, 1, 1)),
    "rotated mercator": ("EPSG:3857", from_origin(1e6, 8e6, 0.5, 0.5) * Affine.rotation(25)),
    "antimeridian": ("EPSG:32660", from_origin(833900, 1000, 0.3, 0.3)),
}


def compute_angle_error(first, second, period=360):
    assert np.array_equal(np.isnan(first), np.isnan(second)) and not np.isnan(first).all()
    return np.nanmax(np.abs((first - second + period / 2) % period - period / 2))


def mask_missing_headings(angles, detections):
    """Return `angles`, with NaN for the boxes that have no heading."""
    return np.where(np.isnan(detections.headings), np.nan, angles)


def compute_first_edge_headings(corners):
    """Return the direction of each box's first edge, in degrees clockwise from up."""
    x, y = (corners[:, :2].mean(1) - corners.mean(1)).T
    return np.degrees(np.arctan2(x, -y))


@pytest.mark.parametrize("grid", GRIDS)
def test_boxes_read_back_with_gdal(grid, detector):
    crs, affine = GRIDS[grid]
    expected = detector(save_geotiff("a.tif", (512, 256), crs=crs, transform=affine))
    assert len(expected) >= 10
    detect_with_fixture("a.tif", "--format", "geojson", "--format", "gpkg")
    assert pickle.loads(pickle.dumps(expected)).__geo_interface__ == json.loads(
        Path("out/a.geojson").read_text()
    )
    for suffix, layer_crs in (("geojson", "EPSG:4326"), ("gpkg", crs)):
        meta, _, geometry, columns = raw.read(f"out/a.{suffix}", 0)
        shapes, fields = shapely.from_wkb(geometry), dict(zip(meta["fields"], columns, strict=True))
        assert meta["crs"] == layer_crs and shapely.is_ccw(shapely.get_exterior_ring(shapes)).all()
        assert list(fields["class"]) == list(expected.names)
        rings = shapely.get_coordinates(shapes).reshape(-1, 5, 2)[:, :4]
        pixels = np.stack(~affine * reproject(rings, layer_crs, crs).reshape(-1, 2).T, 1)
        assert compute_corner_error(pixels.reshape(-1, 4, 2), expected.corners) < 0.1

        longitude, latitude = reproject(rings[:1, 0], layer_crs, "EPSG:4326")[0]
        local = f"+proj=aeqd +lat_0={latitude} +lon_0={longitude} +datum=WGS84"
        sides = np.diff(reproject(rings, layer_crs, local)[:, :3], axis=1)
        lengths = np.linalg.norm(sides, axis=-1)
        assert fields["length_m"] == pytest.approx(lengths.max(1), abs=0.005)
        assert fields["width_m"] == pytest.approx(lengths.min(1), abs=0.005)
        bearings = np.degrees(np.arctan2(*sides[np.arange(len(sides)), lengths.argmax(1)].T))
        assert np.abs((fields["bearing"] - bearings + 90) % 180 - 90).max() < 0.05

        meters = reproject(rings, layer_crs, local)
        east, north = (meters[:, 1] - meters[:, 2]).T
        from_north = mask_missing_headings(np.degrees(np.arctan2(east, north)), expected)
        assert compute_angle_error(fields["heading"], from_north) < 0.1
        from_up = mask_missing_headings(
            compute_first_edge_headings(pixels.reshape(-1, 4, 2)), expected
        )
        assert compute_angle_error(from_up, expected.headings) < 1
        confidence = expected.columns["heading_confidence"]
        assert fields["heading_confidence"] == pytest.approx(confidence, abs=1e-4, nan_ok=True)


@pytest.mark.parametrize("format_name", ["yolo", "coco", "labelme", "geojson", "gpkg"])
@pytest.mark.parametrize("georeferenced", [False, True])
def test_predictions_read_back_as_labels(detector, format_name, georeferenced):
    Path("images").mkdir()
    crs, affine = GRIDS["utm"]
    path = (
        write_raster("images/a.tif", make_image(), crs=crs, transform=affine)
        if georeferenced
        else save_image("images/a.png")
    )
    save_image("images/empty.png", size=(12, 12))
    messages = detect_with_fixture("images", "--format", format_name)
    assert ("no georeference" in messages) == (format_name in ("geojson", "gpkg"))
    Path("out").rename("labels")
    sample, empty = checked(read_dataset(".")).samples
    expected = detector(path)
    assert list(sample.classes) == list(expected.names) and not len(empty.classes)
    assert compute_corner_error(sample.corners, expected.corners) < 0.01
    headings = mask_missing_headings(compute_first_edge_headings(sample.corners), expected)
    assert compute_angle_error(headings, expected.headings) < 0.1


@pytest.mark.torch
def test_class_names_stay_text_in_every_format():
    from fred.modeling.model_file import load_model, save_model

    names = ["=1+1", '../a, "b"', "船 $x^$", "<&'>"]
    model, info = load_model(FIXTURE_MODEL)
    save_model(
        Path("m.safetensors"),
        model,
        replace(info, class_names=names, round_classes=(), heading_classes=()),
    )
    formats = [f"--format={format_name}" for format_name in ("csv", "dota", "yolo", "gpkg", "png")]
    Image.fromarray(make_scene(np.random.default_rng(5), (512, 384), tanks=True)[0]).save("@a.png")
    detect_with_fixture("@a.png", *formats, weights="m.safetensors")
    rows = read_csv("out/@a.csv")
    assert {row["class"] for row in rows} == {"'=1+1", *names[1:]} and rows[0]["image"] == "'@a.png"
    assert (
        set(read_task1(Path("out"))["@a"].names)
        == set(raw.read("out/@a.gpkg", 0)[3][0])
        == set(names)
    )
    assert list(yaml.safe_load(Path("out/data.yaml").read_text())["names"].values()) == names
    assert set(read_detections(Path("out/@a.csv"), [Sample("@a")])["@a"].names) == set(names)

    # This is the query with which QGIS finds a layer's style.
    with closing(sqlite3.connect("out/@a.gpkg")) as database:
        [(style,)] = database.execute(
            "SELECT styleQML FROM layer_styles JOIN gpkg_geometry_columns WHERE f_table_schema = ''"
            " AND f_table_name = table_name AND f_geometry_column = column_name AND useAsDefault"
        )
    renderer = ElementTree.fromstring(style).find("renderer-v2[@attr='class']")
    assert [category.get("value") for category in renderer.iter("category")] == names
    stroke_colors = renderer.iterfind(".//Option[@name='outline_color']")
    assert len({option.get("value") for option in stroke_colors}) == 4


def test_pixel_layers_have_negated_y_for_qgis(detector):
    detect_with_fixture(save_image("a.png"), "--format", "geojson", "--format", "gpkg")
    for path in ("out/a.geojson", "out/a.gpkg"):
        rings = shapely.get_coordinates(shapely.from_wkb(raw.read(path, 0)[2])).reshape(-1, 5, 2)
        assert compute_corner_error(rings[:, :4] * (1, -1), detector("a.png").corners) < 0.01


def test_extra_column_is_written_in_every_format(monkeypatch):
    call = Detector.__call__

    def detect_with_depth(*args, **options):
        detections = call(*args, **options)
        detections.columns["depth"] = np.full(len(detections), 12.25)
        return detections

    monkeypatch.setattr(Detector, "__call__", detect_with_depth)
    format_names = "csv", "table", "geojson", "gpkg", "coco", "labelme"
    detect_with_fixture(
        save_image("a.png"), *(f"--format={format_name}" for format_name in format_names)
    )
    files = list(Path("out").glob("[!.]*"))
    assert len(files) == 6 and all(b"depth" in path.read_bytes() for path in files)
    assert {row["depth"] for row in read_csv("out/detections.csv")} == {"12.25"}


@pytest.mark.parametrize(
    "format_name", ["geojson", "gpkg", "csv", "table", "dota", "yolo", "coco", "labelme"]
)
def test_every_format_reads_back_with_scores(detector, format_name):
    crs, affine = GRIDS["rotated mercator"]
    images = [
        save_geotiff("x/a.tif", crs=crs, transform=affine),
        Path(save_image("y/a.png", seed=6)),
    ]
    detect_with_fixture(*images, "--format", format_name)
    samples = [Sample(f"sample {n}", image) for n, image in enumerate(images)]
    scenes = read_detections(Path("out"), samples)
    assert len(scenes) == 2
    for sample in samples:
        detections, expected = (
            f[np.argsort(-f.scores)] for f in (scenes[sample.name], detector(sample.image))
        )
        assert list(detections.names) == list(expected.names)
        assert detections.scores == pytest.approx(expected.scores, abs=1e-5)
        assert compute_corner_error(detections.corners, expected.corners) < 0.02
        assert (
            format_name == "dota"
            or compute_angle_error(detections.headings, expected.headings) < 0.1
        )


def test_newest_file_is_read_and_parse_errors_name_the_line():
    detect_with_fixture(save_image("a.png"), "--format", "csv")
    detect_with_fixture("a.png", "--format", "dota", "--classes", "ship")
    assert set(read_detections(Path("out"), [Sample("a")])["a"].names) == {"ship"}
    lines = Path("out/a.csv").read_text().splitlines()
    Path("a.csv").write_text("\n".join([lines[0].upper(), *lines[1:], " "]).replace(",", "; "))
    saved, expected = (read_detections(Path(p), [Sample("a")])["a"] for p in ("a.csv", "out/a.csv"))
    assert (saved.corners == expected.corners).all() and list(saved.names) == list(expected.names)
    Path("out/a.csv").write_text("\n".join([*lines[:2], lines[2].replace(",0.", ",x", 1)]))
    with pytest.raises(InputError, match="a.csv:3: 'x"):
        read_detections(Path("out/a.csv"), [Sample("a")])


@pytest.mark.parametrize("format_name", ["geojson", "gpkg"])
def test_layer_named_like_a_labeled_area_is_read_and_zone_counts_are_not(detector, format_name):
    image = save_geotiff("area.tif")
    save_polygons("z.geojson", [shapely.box(0, 0, 99, 99)], ["zone"])
    detect_with_fixture(image, "--format", format_name, "--zones", "z.geojson")
    scenes = read_detections(Path("out"), [Sample("area", image)])
    assert scenes.keys() == {"area"} and list(scenes["area"].names) == list(detector(image).names)


def test_edited_geojson_is_read_in_pixels_and_must_have_classes():
    ring = [[10, -10], [30, -10], [40, -15], [30, -20], [10, -20]]
    write_zones("a.geojson", [shapely.Polygon(ring)], [{"class": "ship", "score": 0.5}])
    corners = read_detections(Path("a.geojson"), [Sample("a")])["a"].corners
    assert compute_corner_error(corners, [[[10, 10], [40, 10], [40, 20], [10, 20]]]) < 1e-6
    write_zones("a.geojson", [shapely.Polygon(ring)], [{"score": 0.5}])
    with pytest.raises(InputError, match="feature 1: has no class"):
        read_detections(Path("a.geojson"), [Sample("a")])
