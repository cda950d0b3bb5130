"""Point and line labels, and CSV tables."""

from pathlib import Path

import numpy as np
import pytest
import shapely
from helpers import make_image, run_fred, write_raster
from label_files import read_label_files, write_dataset_directory
from pyogrio import raw
from pyproj import Transformer
from rasterio.transform import from_origin

from fred.geometry import compute_heading_vectors
from fred.labels.dataset import checked, read_dataset
from fred.structures.sample import LabelType
from fred.utils.errors import InputError

POINT, LINE = LabelType.POINT, LabelType.LINE
BOAT_BOX = "10 22 30 18 32 28 12 32 boat 0\n"


def make_labelme(*shapes):
    keys = "label", "shape_type", "points", "group_id"
    return {"shapes": [dict(zip(keys, shape, strict=False)) for shape in shapes]}


def write_georeferenced_raster():
    Path("data").mkdir()
    georeference = dict(crs="EPSG:32633", transform=from_origin(5e5, 5e6, 1, 1))
    write_raster("data/r.tif", make_image((100, 100)), **georeference)


def to_degrees(x, y):
    return Transformer.from_crs(32633, 4326, always_xy=True).transform(5e5 + x, 5e6 - y)


def assert_point_and_line(sample):
    """Expect a boat at (20, 25), and a car from (50, 60) to (80, 20)."""
    assert list(sample.classes) == ["boat", "car"] and list(sample.label_types) == [POINT, LINE]
    assert sample.corners.mean(1) == pytest.approx(np.array([[20, 25], [65, 40]]), abs=0.01)
    assert sample.corners[1, :2].mean(0) == pytest.approx([80, 20], abs=0.01)
    heading = compute_heading_vectors(sample.corners[1:])[0]
    assert heading / np.linalg.norm(heading) == pytest.approx([0.6, -0.8], abs=1e-3)


@pytest.mark.parametrize(
    "files",
    [
        {
            "images/a.json": make_labelme(
                ("boat", "point", [[20, 25]]), ("car", "line", [[50, 60], [80, 20]])
            )
        },
        {
            "annotations.xml": '<annotations><image name="a.png">'
            '<points label="boat" points="20,25"/>'
            '<polyline label="car" points="50,60;80,20;80,20"/></image></annotations>'
        },
        {
            "boats.csv": "image,x,y,class\na.png,20,25,boat\n",
            "cars.csv": "tail_x,tail_y,nose_x,nose_y,label\n50,60,80,20,car\n",
        },
    ],
    ids=["labelme", "CVAT", "CSV"],
)
def test_points_and_lines_are_read_and_written_as_labelme(files):
    dataset = read_label_files(files)
    assert not dataset.report.warnings
    assert_point_and_line(*dataset.samples)
    assert run_fred("convert", "data", "out", "--format", "labelme").status == 0
    assert_point_and_line(*checked(read_dataset("out")).samples)


def test_gis_points_and_lines_are_reprojected():
    write_georeferenced_raster()
    shapes = (
        shapely.MultiPoint([to_degrees(20, 25)]),
        shapely.LineString([to_degrees(50, 60), to_degrees(80, 20)]),
    )
    fields = [np.array(["boat", "car"], object)], ["class"]
    raw.write(
        "data/x.gpkg", shapely.to_wkb(shapes), *fields, geometry_type="Unknown", crs="EPSG:4326"
    )
    assert_point_and_line(*checked(read_dataset("data")).samples)


def test_table_in_degrees_labels_only_georeferenced_rasters():
    write_georeferenced_raster()
    rows = "".join("{1:.9f},{0:.9f},7,8\n".format(*to_degrees(x, 25)) for x in (20, 70))
    dataset = read_label_files({"clicks.csv": f"Lat,Long,X,Y\n{rows}"}, ["plain.png"])
    (sample,) = dataset.samples
    assert sample.name == "r" and list(sample.classes) == ["object"] * 2
    assert sample.corners.mean(1) == pytest.approx(np.array([[20, 25], [70, 25]]), abs=0.01)
    Path("data/r.tif").unlink()
    with pytest.raises(InputError, match="clicks.csv: no feature lies on any image"):
        checked(read_dataset("data"))


def test_deepforest_table_gives_hbbs_background_and_splits():
    header = "image_path,xmin,ymin,xmax,ymax,label\n"
    files = {
        "train.csv": f"{header}a.png,10,20,30,50,Tree\nb.png,0,0,0,0,Tree\n",
        "test.csv": f"{header}c.png,1,2,9,9,Tree\n",
    }
    dataset = read_label_files(files, ["a.png", "b.png", "c.png"])
    labeled, background = dataset.splits["train"]
    assert labeled.corners.tolist() == [[[10, 20], [30, 20], [30, 50], [10, 50]]]
    assert list(labeled.label_types) == [LabelType.HBB] and not len(background.corners)
    assert [sample.name for sample in dataset.splits["val"]] == ["c"]


def test_spreadsheet_export_is_read():
    text = "\ufeffSurvey 2\r\n\r\nX (px);Y (px);Species;Note;\r\n20,5;25; boat ;old;\r\n;;;;\r\n"
    (sample,) = read_label_files({"labels/a.csv": text}).samples
    assert sample.corners.mean(1).tolist() == [[20.5, 25]] and list(sample.classes) == ["boat"]
    assert list(sample.extras["Note"]) == ["old"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x,y\n1,2\n3,ten\n", "t.csv:3: 'ten' is not a number"),
        ("x,y\n1,5,2,5\n", "t.csv:2: has 4 cells"),
        ('x,y,class\n1,2,"boat\n3,4,car\n', "is not valid CSV"),
        ("x;y\n20;30\n1.010;40\n", "t.csv:3: '1.010' is ambiguous"),
        ("x,y,X\n1,2,3\n", "several columns 'x'"),
        ("x,y\n15.001,45.1\n15.002,45.2\n", "within one pixel"),
        ("x,y\n500020,4999975\n500070,4999975\n", "t.csv:2: no point lies in"),
        ("lon,lat\n45,115\n", "t.csv:2: longitude 45 or latitude 115 is out of range"),
        ("east,north\n1,2\n", "t.csv needs a UTF-8 header with the columns x,y or"),
    ],
)
def test_invalid_table_is_an_error(text, message):
    with pytest.raises(InputError, match=message):
        read_label_files({"t.csv": text})


def test_other_tables_are_not_labels():
    files = {
        "images/a.txt": BOAT_BOX,
        "images/cameras.csv": "image,latitude,longitude\na.png,45,15\n",
        "images/review.csv": "image,class,x,y,doubt\na.png,boat,70,70,unsure\n",
        "labels/counts.csv": "class,count\nboat,1\n",
    }
    assert len(read_label_files(files).samples[0].classes) == 1


def test_points_join_boxes_unless_their_object_has_one():
    points = "x,y,class\n20,25,Boat\n21,25,gull\n70,70,boat\n"
    dataset = read_label_files({"labels/a.txt": BOAT_BOX, "labels/a.csv": points})
    assert list(dataset.samples[0].classes) == ["boat", "gull", "boat"]
    assert list(dataset.samples[0].label_types) == [LabelType.ORIENTED, POINT, POINT]
    assert "also has a box" in dataset.report.format_full()


def test_keypoints_and_bent_lines_are_skipped():
    document = make_labelme(
        ("car", "rectangle", [[10, 10], [40, 30]], 1),
        ("wheel", "point", [[12, 12]], 1),
        ("road", "linestrip", [[0, 0], [9, 9], [9, 50]]),
        ("gull", "points", [[60, 60], [70, 70]], 2),
    )
    dataset = read_label_files({"images/a.json": document})
    assert list(dataset.samples[0].classes) == ["car", "gull", "gull"]
    assert all(word in dataset.report.format_full() for word in ("keypoints", "more than two"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["convert", "data", "out", "--format", "yolo"], "--format yolo requires boxes"),
        (["split", "data", "out"], "requires boxes"),
        (["split", "data", "out", "--ignore", "object"], "mark no region"),
    ],
)
def test_commands_that_require_boxes_reject_points(arguments, message):
    write_dataset_directory({"a.csv": "x,y\n20,25\n"})
    result = run_fred(*arguments)
    assert result.status == 1 and message in result.err and not Path("out").exists()


def test_check_counts_and_draws_points():
    result = run_fred("check", write_dataset_directory({"a.csv": "x,y\n20,25\n60,70\n"}))
    assert result.status == 0 and "2 of the 2 labels in train are points" in result.out
    assert "long side" not in result.out and Path("runs/check/sample_a.png").exists()
