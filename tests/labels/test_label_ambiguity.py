"""Label files that parse in more than one way, and objects that two files contain."""

import json
from pathlib import Path

import numpy as np
import pytest
import shapely
from helpers import FIXTURE_MODEL, make_image, run_fred, write_raster
from label_files import (
    BOUNDS,
    CORNERS,
    DOTA_LINE,
    FRACTIONS,
    NAMES,
    SIZE,
    format_geojson,
    has_warning,
    read_label_files,
    write_dataset_directory,
)
from PIL import ExifTags, Image
from pyogrio import raw
from rasterio.transform import from_origin

from fred.labels.dataset import checked, read_dataset
from fred.utils.errors import InputError

OTHER_CORNERS = CORNERS + (70, 20)
AREA_CORNERS = np.array([[0, 0], [150, 0], [150, 100], [0, 100]])


def format_corners(corners):
    return " ".join(f"{value:g}" for value in corners.ravel())


def write_geopackage(path, **layers):
    """Write layers of (4, 2) rings in pixels, without fields."""
    for name, rings in layers.items():
        shapes = shapely.to_wkb(shapely.polygons(rings))
        raw.write(str(path), shapes, [], [], layer=name, geometry_type="Polygon", crs="EPSG:3857")


@pytest.mark.parametrize("files", [{}, NAMES, {"labels/b.txt": f"{DOTA_LINE}\n" * 9}])
@pytest.mark.parametrize("template", ["0 {}", "3 {} 0", "1.0 {} 0.93"])
def test_class_first_pixel_lines_are_rejected(template, files):
    files = files | {"labels/a.txt": template.format(format_corners(CORNERS + 1850))}
    with pytest.raises(InputError, match=r"a.txt:1: has its class first and its corners in pixels"):
        read_label_files(files, ["images/a.png", "images/b.png"])


def test_one_class_first_file_among_numbered_dota_classes_is_rejected():
    corners = format_corners(CORNERS)
    files = {"labels/a.txt": f"{corners} 100000001\n{corners} 7\n" * 3}
    assert read_label_files(files, size=SIZE).class_names == ["100000001", "7"]
    with pytest.raises(InputError, match=r"b.txt:1: has its class first"):
        read_label_files(files | {"labels/b.txt": f"7 {corners}"}, ["images/b.png"], SIZE)


@pytest.mark.parametrize("line", [f"{format_corners(CORNERS)} 0.93", f"0 {FRACTIONS}"])
def test_score_or_coordinate_is_rejected_as_class(line):
    with pytest.raises(InputError, match=r"a.txt:3: "):
        read_label_files({"labels/a.txt": f"{DOTA_LINE}\n{DOTA_LINE}\n{line}"}, size=SIZE)


@pytest.mark.parametrize("name", ["zones", "zones-2"])
@pytest.mark.parametrize("coverage", [{}, dict(coverage=[0.5])])
@pytest.mark.parametrize("fields", [dict(zone=[1]), dict(name=["West"]), dict(category=["lot"])])
def test_zone_counts_are_not_objects(fields, coverage, name):
    zones = format_geojson(AREA_CORNERS, **fields, ship=[1], **coverage)
    dataset = read_label_files(
        {"labels/a.txt": DOTA_LINE, f"labels/{name}.geojson": zones}, size=SIZE
    )
    assert list(dataset.samples[0].classes) == ["ship"] and has_warning(dataset, "zone counts")


@pytest.mark.parametrize("formats", [["gpkg"], ["gpkg", "geojson", "labelme"]])
def test_output_directory_reads_back_as_its_detections(formats, detector):
    Path("data/images").mkdir(parents=True)
    georeference = dict(crs="EPSG:32633", transform=from_origin(5e5, 5e6, 1, 1))
    image = write_raster("data/images/a.tif", make_image(), **georeference)
    zone_wkb = shapely.to_wkb([shapely.box(5e5, 5e6 - 200, 5e5 + 200, 5e6)])
    raw.write("lots.gpkg", zone_wkb, [], [], geometry_type="Polygon", crs="EPSG:32633")
    options = [f"--format={name}" for name in formats] + ["--zones", "lots.gpkg"]
    options += ["--weights", FIXTURE_MODEL, "--precision", "fp32"]
    assert run_fred("detect", image, "--output", "data/labels", *options).status == 0
    expected = sorted(detector(image).names)
    assert len(expected) > 3
    assert sorted(checked(read_dataset("data")).samples[0].classes) == expected
    assert (
        run_fred("evaluate", "data", "--weights", FIXTURE_MODEL, "--output", "report").status == 0
    )
    Path("report/review.gpkg").rename("data/labels/review.gpkg")
    assert sorted(checked(read_dataset("data")).samples[0].classes) == expected


def test_label_file_may_be_named_zones():
    dataset = read_label_files(
        {"zones.geojson": format_geojson(CORNERS, label=["helipad"], id=[1])}, size=SIZE
    )
    assert dataset.class_names == ["helipad"]


@pytest.mark.parametrize("fields", [{}, dict(name=["West"])])
@pytest.mark.parametrize(
    "labels", [{"a.geojson": format_geojson(CORNERS, label=["ship"])}, {"a.txt": DOTA_LINE}]
)
def test_layer_without_classes_beside_other_labels_is_rejected(labels, fields):
    files = labels | {"lots.geojson": format_geojson(AREA_CORNERS, **fields)}
    with pytest.raises(InputError, match=r"lots.geojson: has no class field, so it may hold"):
        read_label_files(files, size=SIZE)


@pytest.mark.parametrize("area_name", [None, "area", "AOI", "study_area", "a_area"])
def test_class_layer_may_end_in_area(area_name):
    data = write_dataset_directory({}, size=SIZE)
    areas = {area_name: [AREA_CORNERS]} if area_name else {}
    write_geopackage(data / "labels.gpkg", car=[CORNERS], parking_area=[CORNERS + 9], **areas)
    (sample,) = checked(read_dataset(data)).samples
    assert list(sample.classes) == ["car", "parking_area"]
    assert sample.area.equals(shapely.Polygon(AREA_CORNERS)) if area_name else sample.area is None


def test_file_that_may_hold_a_class_or_an_area_is_rejected():
    with pytest.raises(InputError, match=r"parking_area.geojson: .* name it area.geojson"):
        read_label_files(
            {"labels/a.txt": DOTA_LINE, "parking_area.geojson": format_geojson(AREA_CORNERS)},
            size=SIZE,
        )


def test_area_applies_only_to_the_raster_that_it_names():
    files = {
        "train/a.txt": DOTA_LINE,
        "val/b.txt": DOTA_LINE,
        "b_area.geojson": format_geojson(AREA_CORNERS),
    }
    train, val = read_label_files(files, ["train/a.png", "val/b.png"], SIZE).samples
    assert train.area is None and val.area.equals(shapely.Polygon(AREA_CORNERS))


@pytest.mark.parametrize(
    "copy",
    [
        format_geojson(CORNERS, label=["ship"]),
        format_geojson(CORNERS[::-1] + 0.3, category=["Ship"]),
        format_geojson(BOUNDS, label=["ship"]),
    ],
)
def test_object_in_two_layers_is_read_once(copy):
    files = {
        "site.geojson": format_geojson(CORNERS, OTHER_CORNERS, label=["ship"] * 2),
        "a.geojson": copy,
    }
    dataset = read_label_files(files, size=SIZE)
    assert dataset.samples[0].get_polygons().size == 2 and has_warning(dataset, "read once")
    assert shapely.area(dataset.samples[0].get_polygons()) == pytest.approx([500, 500])


def test_layers_with_different_objects_are_merged():
    files = {
        "a.geojson": format_geojson(CORNERS, label=["ship"]),
        "a.json": format_geojson(OTHER_CORNERS, label=["ship"]),
        "harbors.geojson": format_geojson(BOUNDS, label=["harbor"]),
    }
    dataset = read_label_files(files, size=SIZE)
    assert len(dataset.samples[0].classes) == 3 and not dataset.report.warnings


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (
            {"a.json": format_geojson(CORNERS, label=["ship"])},
            "is a copy of .*, but their objects differ",
        ),
        ({"a.json": format_geojson()}, "is a copy of .*, but their objects differ"),
        (
            {"old.geojson": format_geojson(CORNERS, label=["car"])},
            "the same object has the class 'ship'",
        ),
    ],
)
def test_conflicting_copies_are_rejected(files, cause):
    with pytest.raises(InputError, match=cause):
        read_label_files(
            {"a.geojson": format_geojson(CORNERS, OTHER_CORNERS, label=["ship"] * 2), **files},
            size=SIZE,
        )


def test_copy_in_another_format_may_start_at_another_corner():
    files = {
        "labels/a.txt": DOTA_LINE,
        "labels/a.geojson": format_geojson(CORNERS[::-1], label=["ship"]),
    }
    assert len(read_label_files(files, size=SIZE).samples[0].classes) == 1


def test_check_reports_images_with_exif_rotation():
    data = write_dataset_directory({"labels/a.txt": DOTA_LINE, "labels/b.txt": DOTA_LINE}, [])
    for name, orientation in dict(a=6, b=1).items():
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        Image.new("RGB", (120, 130)).save(data / f"{name}.jpg", exif=exif)
    result = run_fred("check", data)
    (line,) = [line for line in result.out.splitlines() if "EXIF" in line]
    assert result.status == 0 and "a.jpg (rotated 90 degrees clockwise)" in line
    assert "b.jpg" not in line


def test_orphan_area_file_does_not_apply_to_other_images():
    area = json.dumps(format_geojson(AREA_CORNERS) | dict(coordinates_in="pixels, y negated"))
    dataset = read_label_files(
        {"labels/a.txt": DOTA_LINE, "images/b.area.geojson": area}, size=SIZE
    )
    assert dataset.samples[0].area is None and has_warning(dataset, "b.area.geojson")
