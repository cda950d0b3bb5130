"""Zone counts: overlapping inputs, coverage, the antimeridian and the zones' attributes."""

import itertools
import json
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import shapely
from helpers import make_image
from output_helpers import (
    UTM,
    convert_pixels,
    detect_with_fixture,
    read_csv,
    run_detect,
    save_crop,
    save_geotiff,
    save_image,
    save_polygons,
    write_zones,
)
from pyogrio import raw
from rasterio import CRS
from rasterio.transform import Affine, from_origin

from fred.imagery.vector_layers import PolygonLayer
from fred.outputs.footprint import Footprint
from fred.pipelines import scene_overlaps
from fred.pipelines.zonal_counts import count_in_zones
from fred.structures.detections import Detections
from fred.structures.georeference import AffineGeoreference

CLASSES = ["plane", "ship", "vehicle", "water-tank"]
ZONE = shapely.box(0, 0, 224, 160)


def read_totals(path="out/zones.csv"):
    """Return each zone's object count, or None if its cells are empty, and its coverage."""
    rows = read_csv(path)
    totals = [sum(int(row[name]) for name in CLASSES) if row["ship"] else None for row in rows]
    return totals, [float(row["coverage"]) for row in rows]


def simulate_scene(objects, window, crs=UTM["crs"], scale=1.0, offset=(0, 0), label=0):
    """Return ideal detections of the rectangles `objects` in a raster that shows `window`.

    Both are in the pixels of the UTM grid. An object that the window truncates gets a smaller box.
    """
    origin, x_step, y_step = shapely.get_coordinates(
        convert_pixels(shapely.points(np.add(window[:2], [(0, 0), (1, 0), (0, 1)]) + offset), crs)
    )
    transform = Affine(*np.column_stack([x_step - origin, y_step - origin, origin]).ravel())
    georeference = AffineGeoreference("a", CRS.from_string(crs), transform * Affine.scale(scale))
    parts = shapely.intersection(objects, shapely.box(*window))
    bounds = shapely.bounds(parts[shapely.area(parts) > 0])
    corners = (bounds[:, [[0, 1], [2, 1], [2, 3], [0, 3]]] - window[:2]) / scale
    labels = np.full(len(corners), label)
    size = tuple(np.subtract(window[2:], window[:2]) / scale)
    extent = shapely.box(0, 0, *size)
    return (
        Detections(corners, np.full(len(corners), 0.9), labels, CLASSES),
        Footprint("a", size, georeference, 0.3 * scale, extent, extent),
    )


def count_objects(scenes, zones=None):
    zones = zones or [shapely.box(-50, -50, 2000, 500)]
    layer = PolygonLayer(Path("zones"), UTM["crs"], convert_pixels(zones, UTM["crs"]), {})
    return sum(count_in_zones(layer, scenes, CLASSES).counts.values()).tolist()


# 90 cars in three rows, 4 px apart, and a ship that is longer than some of the rasters.
CARS = np.array([shapely.box(x, y, x + 7, y + 15) for x in range(5, 335, 11) for y in (5, 25, 45)])
OBJECTS = np.append(CARS, shapely.box(20, 100, 320, 130))


@pytest.mark.parametrize(
    "windows",
    [
        [(0, 0, 340, 140)] * 3,
        [(0, 0, 217, 140), (107, 0, 340, 140)],
        [(0, 0, 108, 140), (108, 0, 217, 140), (217, 0, 340, 140)],  # seams through cars
        [(0, 0, 113, 140), (113, 0, 340, 140)],  # a seam between cars
        [(0, 0, 109, 140), (106, 0, 340, 140)],  # an overlap narrower than a car
        [(0, 0, 108, 32), (108, 0, 340, 32), (0, 32, 108, 140), (108, 32, 340, 140)],
        [(0, 0, 340, 140), (107, 30, 217, 120)],
    ],
)
def test_each_object_counts_once_in_any_input_order(windows):
    scenes = [simulate_scene(OBJECTS, window) for window in windows]
    for order in itertools.islice(itertools.permutations(scenes), 6):
        assert count_objects(order) == [91]


@pytest.mark.parametrize(
    "difference",
    [dict(crs="EPSG:32634"), dict(crs="EPSG:4326"), dict(scale=2), dict(scale=0.5), dict(label=1)],
)
def test_duplicates_match_across_crs_resolution_and_class(difference):
    west = simulate_scene(OBJECTS, (0, 0, 217, 140))
    east = simulate_scene(OBJECTS, (107, 0, 340, 140), **difference)
    assert count_objects([west, east]) == count_objects([east, west]) == [91]


def test_registration_error_does_not_duplicate_objects():
    window = -40, -40, 380, 180
    scenes = [simulate_scene(OBJECTS, window, offset=offset) for offset in ((0, 0), (5, 9))]
    assert count_objects(scenes) == [91]


def test_objects_that_only_one_scene_contains_are_counted():
    window = 0, 0, 340, 140
    scenes = [simulate_scene(objects, window) for objects in (CARS[:30], CARS[60:])]
    assert count_objects(scenes) == [60]


def test_truncated_object_counts_in_the_zone_of_its_center():
    ship = np.array([shapely.box(60, 10, 160, 40)])
    scenes = [simulate_scene(ship, window) for window in ((0, 0, 100, 50), (40, 0, 200, 50))]
    zones = [shapely.box(0, 0, 100, 50), shapely.box(100, 0, 200, 50)]
    assert count_objects(scenes, zones) == [0, 1]


def test_box_comparisons_grow_linearly_with_overlapping_scenes(monkeypatch):
    find_pairs, pair_counts = scene_overlaps.find_overlapping_pairs, []

    def count_pairs(*args):
        pairs = find_pairs(*args)
        pair_counts[-1] += len(pairs[0])
        return pairs

    monkeypatch.setattr(scene_overlaps, "find_overlapping_pairs", count_pairs)
    for scene_count in (8, 32):
        pair_counts.append(0)
        assert count_objects([simulate_scene(CARS, (0, 0, 107, 70))] * scene_count) == [30]
    assert pair_counts[1] < 5 * pair_counts[0]


def test_overlapping_rasters_give_the_counts_of_one_raster(detector):
    pixels = make_image((448, 256))
    expected = len(detector(pixels))
    inputs = save_crop("west.tif", pixels, 0, 320), save_crop("east.tif", pixels, 128, 448)
    save_polygons("z.geojson", [shapely.box(0, 0, 448, 256)], ["all"])
    messages = detect_with_fixture(*inputs, "--zones", "z.geojson", "--format", "table")
    assert read_totals() == ([expected], [1]) and "zone(s)" not in messages
    assert len(read_csv("out/detections.csv")) > expected


def test_coverage_excludes_nodata_failed_inputs_and_the_outside_of_the_aoi():
    pixels = make_image((400, 160)).clip(1)
    pixels[:, :100] = 0
    save_crop("a.tif", pixels, 0, 300, nodata=0), save_crop("b.tif", pixels, 300, 400)
    edges = [(0, 100), (50, 150), (100, 300), (200, 400), (300, 400), (900, 990)]
    save_polygons("z.geojson", [shapely.box(a, 0, b, 160) for a, b in edges], "ABCDEF")
    options = "a.tif", "b.tif", "--zones", "z.geojson", "--format", "gpkg", "--resume"
    assert "3 zone(s), such as number 1" in detect_with_fixture(*options)
    totals, coverage = read_totals()
    assert coverage == pytest.approx([0, 0.5, 1, 1, 1, 0], abs=1e-3) and totals[2] > 0
    assert [total is None for total in totals] == [True, False, False, False, False, True]

    Path("b.tif").unlink()
    assert run_detect(*options).status == 1
    assert read_totals()[1] == pytest.approx([0, 0.5, 1, 0.5, 0, 0], abs=1e-3)
    save_polygons("aoi.geojson", [shapely.box(0, -9, 150, 200)], ["west"])
    detect_with_fixture("a.tif", *options[2:], "--aoi", "aoi.geojson")
    assert read_totals()[1] == pytest.approx([0, 0.5, 0.25, 0, 0, 0], abs=1e-3)
    with closing(sqlite3.connect("out/zones.gpkg")) as database:
        types = [row[0] for row in database.execute("SELECT typeof(ship) FROM zones")]
    assert types == ["null", "integer", "integer", "null", "null", "null"]

    assert run_detect(*options[1:], "--output", "empty").status == 1
    assert read_totals("empty/zones.csv") == ([None] * 6, [0] * 6)


def test_zones_in_pixels_apply_to_every_image(detector):
    write_zones("z.geojson", [shapely.box(0, 0, 448, 160)], [{}])
    detect_with_fixture(
        save_image("a.png"), save_image("b.png"), "--zones", "z.geojson", "--format", "csv"
    )
    assert read_totals() == ([2 * len(detector("a.png"))], [0.5])


@pytest.mark.parametrize(
    "grid",
    [
        dict(crs="EPSG:32660", transform=from_origin(833950, 1000, 0.3, 0.3)),
        dict(crs="EPSG:4326", transform=from_origin(179.9997, 0.01, 2.7e-6, 2.7e-6)),
    ],
)
def test_zones_are_counted_across_the_antimeridian(detector, grid):
    expected = len(detector(save_geotiff("a.tif", **grid)))
    zone = convert_pixels(ZONE, grid=grid)
    continuous = shapely.transform(zone, lambda xy: xy % (360, np.inf))
    wrapped = shapely.transform(continuous, lambda xy: xy - (xy[:, :1] > 180) * (360, 0))
    west = continuous & shapely.box(0, 0, 180, 1)
    east = shapely.transform(continuous - west, lambda xy: xy - (360, 0))
    world, distant = shapely.box(-180, -90, 180, 90), shapely.box(0, -1, 100, 1)
    zones = [continuous, wrapped, west | east, west, east, world, distant]
    write_zones("z.geojson", zones, [{}] * 7)
    assert "2 zone(s), such as number 6" in detect_with_fixture("a.tif", "--zones", "z.geojson")
    totals, coverage = read_totals()
    assert totals[:3] + [totals[3] + totals[4], *totals[5:]] == [expected] * 5 + [None]
    assert coverage[:5] == [1] * 5 and min(totals[3:5]) > 0
    assert coverage[5] == pytest.approx(ZONE.area * 0.09 / 5.1e14, rel=0.02)
    for shape in shapely.from_wkb(raw.read("out/zones.geojson")[2])[:3]:
        assert shape.bounds[::2] == (-180, 180) and shape.area == pytest.approx(continuous.area)
    mercator = shapely.to_wkb([convert_pixels(shapely.box(0, 0, 9, 9), "EPSG:3857", grid)])
    raw.write("z.gpkg", mercator, [], [], geometry_type="Polygon", crs="EPSG:3857")
    detect_with_fixture("a.tif", "--zones", "z.gpkg", "--resume")
    assert read_totals()[1] == [1]
    detect_with_fixture(
        "a.tif", "--aoi", write_zones("aoi.geojson", [west | east], [{}]), "--format", "csv"
    )
    assert len(read_csv("out/a.csv")) == expected


def test_zones_are_counted_around_a_pole(detector):
    grid = dict(crs="EPSG:3031", transform=from_origin(-30, 20, 0.3, 0.3))
    expected = len(detector(save_geotiff("a.tif", **grid)))
    shapes = shapely.to_wkb([convert_pixels(ZONE, grid["crs"], grid)])
    raw.write("z.gpkg", shapes, [], [], geometry_type="Polygon", crs=grid["crs"])
    detect_with_fixture("a.tif", "--zones", "z.gpkg")
    assert read_totals() == ([expected], [pytest.approx(1, abs=0.005)])
    assert shapely.from_wkb(raw.read("out/zones.geojson")[2])[0].bounds[:3] == (-180, -90, 180)


def test_geojson_attributes_are_unchanged_and_rings_follow_rfc_7946():
    rows = [
        dict(id=2**53 + 1, ok=True, Name="a", name="=b", tags=["a", 1], nested={"k": [1]}, mixed=1),
        dict(id=None, ok=None, Name="007", name="'); --", tags=[], nested=None, mixed="one"),
    ]
    for row in rows:
        row |= {
            "fid": "x",
            "geom": 0.1,
            'a "b"': 10**20,
            "time": "2020-01-02T03:04:05.678901+02:00",
        }
    shapes = [ZONE - shapely.box(9, 9, 20, 20), ZONE]
    shapes = shapely.orient_polygons(convert_pixels(shapes), exterior_cw=True)
    document = json.loads(Path(write_zones("z.geojson", shapes, rows)).read_text())
    document["features"][0]["id"], document["features"][1]["id"] = 7, 9
    Path("z.geojson").write_text(json.dumps(document))
    for output_format in ("geojson", "gpkg"):
        detect_with_fixture(
            save_geotiff("a.tif"), "--zones", "z.geojson", "--format", output_format
        )

    features = json.loads(Path("out/zones.geojson").read_text())["features"]
    assert [feature["id"] for feature in features] == [7, 9]
    for feature, row in zip(features, rows, strict=True):
        assert json.dumps(feature["properties"]).startswith(json.dumps(row)[:-1])
    rings = map(shapely.LinearRing, features[0]["geometry"]["coordinates"])
    assert [ring.is_ccw for ring in rings] == [True, False]
    first, second = (list(row.values())[:7] for row in read_csv("out/zones.csv"))
    assert first == ["9007199254740993", "True", "a", "'=b", '["a", 1]', '{"k": [1]}', "1"]
    assert second == ["", "", "007", "'); --", "[]", "", "one"]

    layer = PolygonLayer.read("out/zones.gpkg")
    assert layer.feature_ids == [7, 9] and layer.dtypes["ok"] == "bool"
    stored = {"name": "name_2"}
    for name in ("id", "ok", "Name", "name", "fid", "geom"):
        assert layer.fields[stored.get(name, name)].tolist() == [row[name] for row in rows]
    assert layer.fields["tags"][0] == '["a", 1]' and layer.fields['a "b"'][0] == str(10**20)


def test_geopackage_attributes_keep_their_types_and_values():
    values = {
        "INTEGER": 2**62 + 1,
        "MEDIUMINT": 70000,
        "SMALLINT": -3,
        "BOOLEAN": 0,
        "FLOAT": 0.1,
        "REAL": 0.1 + 0.2,
        "TEXT": "船",
        "BLOB": b"\x00\xff",
        "DATE": "1850-01-02",
        "DATETIME": "2020-01-02T03:04:05.678Z",
    }
    shapes = shapely.to_wkb(convert_pixels([ZONE, ZONE], UTM["crs"]))
    options = dict(geometry_type="Polygon", crs=UTM["crs"], layer="zones", SPATIAL_INDEX="NO")
    raw.write("z.gpkg", shapes, [np.array([4, 8])], ["fid"], **options)
    with closing(sqlite3.connect("z.gpkg")) as database, database:
        for sql_type, value in values.items():
            database.execute(f"ALTER TABLE zones ADD COLUMN a_{sql_type} {sql_type}")
            database.execute(f"UPDATE zones SET a_{sql_type} = ? WHERE fid = 8", [value])
    detect_with_fixture(save_geotiff("a.tif"), "--zones", "z.gpkg", "--format", "gpkg")

    def read_table(path):
        with closing(sqlite3.connect(path)) as database:
            schema = database.execute(
                "SELECT name, type FROM pragma_table_info('zones')"
            ).fetchall()
            return schema[:12], [
                row[:1] + row[2:12] for row in database.execute("SELECT * FROM zones")
            ]

    assert read_table("out/zones.gpkg") == read_table("z.gpkg")
    assert read_csv("out/zones.csv")[1]["a_INTEGER"] == str(2**62 + 1)


def test_zone_fields_never_replace_computed_columns():
    row = dict(coverage="forest", Ship="pier", zone_coverage=1)
    write_zones("z.geojson", [convert_pixels(ZONE)], [row])
    detect_with_fixture(save_geotiff("a.tif"), "--zones", "z.geojson", "--classes", "ship")
    [result] = read_csv("out/zones.csv")
    assert list(result) == ["zone_coverage_2", "zone_Ship", "zone_coverage", "ship", "coverage"]
    assert list(result.values())[:3] == ["forest", "pier", "1"]
