"""Labels in GIS layers."""

import json
from pathlib import Path

import numpy as np
import pytest
import shapely
from helpers import compute_corner_error, make_image, write_raster
from label_files import (
    BOUNDS,
    CORNERS,
    SIZE,
    format_geojson,
    read_label_files,
    write_dataset_directory,
)
from pyogrio import raw
from rasterio.transform import from_origin

from fred.labels.dataset import checked, read_dataset
from fred.utils.errors import InputError


def test_raster_name_may_end_in_area():
    files = {
        "parking_area.geojson": format_geojson(CORNERS),
        "parking_area_area.geojson": format_geojson(BOUNDS),
    }
    (sample,) = read_label_files(files, ["parking_area.png"], SIZE).samples
    assert len(sample.classes) == 1 and sample.area.equals(shapely.Polygon(BOUNDS))


@pytest.mark.parametrize("suffix", [".gpkg", ".shp"])
def test_layer_path_is_not_parsed_as_uri(suffix):
    data = write_dataset_directory({}, ["new!port;1.png"], SIZE)
    ring = shapely.to_wkb([shapely.Polygon(CORNERS)])
    raw.write(f"port{suffix}", ring, [], [], geometry_type="Polygon", crs="EPSG:3857")
    for part in list(Path().glob("port.*")):
        part.rename(data / f"new!port;1{part.suffix}")
    assert compute_corner_error(checked(read_dataset(data)).samples[0].corners, [CORNERS]) == 0


def write_layer(path, shapes, layer=None, **fields):
    columns = [np.array(values, object) for values in fields.values()]
    raw.write(
        str(path),
        shapely.to_wkb(shapes),
        columns,
        list(fields),
        layer=layer,
        crs="EPSG:32633",
        geometry_type="Unknown",
    )


def test_one_layer_labels_several_rasters_within_labeled_area():
    Path("data").mkdir()
    for n in range(3):
        write_raster(
            f"data/r{n}.tif",
            make_image((100, 100)),
            crs="EPSG:32633",
            transform=from_origin(5e5 + 100 * n, 5e6, 1, 1),
        )
    boxes = [shapely.box(5e5 + x, 5e6 - 30, 5e5 + x + 20, 5e6 - 20) for x in (10, 110, 9000)]
    write_layer("data/labels.gpkg", boxes, "objects", vessel=["a", "b", "a"])
    unnamed = checked(read_dataset("data"))
    assert (
        unnamed.class_names == ["object"] and "--class-field" in unnamed.report.format_summary()[0]
    )
    dataset = checked(read_dataset("data", class_field="vessel"))
    assert [(s.name, *s.classes, round(s.gsd, 2)) for s in dataset.samples] == [
        ("r0", "a", 1),
        ("r1", "b", 1),
    ]
    assert (
        "r2.tif" in dataset.report.format_summary()[1]
        and "feature 3" in dataset.report.format_summary()[0]
    )

    write_layer("data/labels.gpkg", [shapely.box(5e5 + 100, 5e6 - 100, 5e5 + 250, 5e6)], "area")
    dataset = checked(read_dataset("data", class_field="vessel"))
    assert [(s.name, len(s.classes), s.area.area) for s in dataset.samples][-2:] == [
        ("r1", 1, pytest.approx(1e4)),
        ("r2", 0, pytest.approx(5e3)),
    ]


def test_bent_lines_and_a_missing_projection_are_errors():
    Path("data").mkdir()
    write_raster(
        "data/r.tif",
        make_image((100, 100)),
        crs="EPSG:32633",
        transform=from_origin(5e5, 5e6, 1, 1),
    )
    write_layer("data/r.gpkg", [shapely.box(5e5, 5e6 - 9, 5e5 + 9, 5e6).boundary], label=["a"])
    with pytest.raises(InputError, match="feature 1: is a LineString"):
        checked(read_dataset("data"))
    Path("data/r.gpkg").unlink()
    write_layer("data/r.shp", [shapely.box(5e5, 5e6 - 9, 5e5 + 9, 5e6)], label=["a"])
    Path("data/r.prj").unlink()
    with pytest.raises(InputError, match=r"needs its \.prj"):
        checked(read_dataset("data"))


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"Feature"', '"feature"', "1 feature.s. lack"),
        ("50,", '"n/a",', "feature 1"),
        ("50,", "NaN,", "feature 1"),
    ],
)
def test_unreadable_geojson_feature_is_an_error(old, new, cause):
    feature = dict(
        type="Feature", properties={}, geometry=shapely.box(10, 10, 50, 30).__geo_interface__
    )
    text = json.dumps(dict(type="FeatureCollection", features=[feature])).replace(".0", "")
    assert len(read_label_files({"a.geojson": text}).samples[0].classes) == 1
    with pytest.raises(InputError, match=cause):
        read_label_files({"a.geojson": text.replace(old, new)})
