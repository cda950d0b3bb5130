"""Georeferencing: sidecars, control points, unusual coordinate systems, mosaics and layers."""

import json
from pathlib import Path

import numpy as np
import pytest
import rasterio
import rasterio.shutil
import shapely
from helpers import compute_match_fraction, make_image, write_raster
from PIL import Image
from rasterio import Affine
from rasterio.control import GroundControlPoint
from rasterio.crs import CRS
from rasterio.rpc import RPC
from rasterio.transform import from_origin
from rasterio.warp import Resampling, reproject, transform
from scene_helpers import UTM, read_scene_pixels, run_detect_command

from fred.imagery.images import open_mosaic, open_scene
from fred.imagery.vector_layers import PolygonLayer
from fred.structures.georeference import AffineGeoreference
from fred.utils.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")

WORLD_FILE = "0.5\n0\n0\n-0.5\n400000.25\n6649999.75\n"
PROJECTION = CRS.from_epsg(32633).to_wkt(version="WKT1_ESRI")


def to_degrees(x, y):
    """Return the (2, N) longitudes and latitudes of pixels on the `UTM` grid."""
    return np.array(transform(UTM["crs"], "EPSG:4326", *(UTM["transform"] * np.array([x, y]))))


def get_centers_in_degrees(detections):
    return np.array([detections.columns[key] for key in ("longitude", "latitude")], float)


def write_layer(path, *shapes):
    features = [
        dict(type="Feature", geometry=shape.__geo_interface__, properties={"name": f"zone {n}"})
        for n, shape in enumerate(shapes)
    ]
    Path(path).write_text(json.dumps(dict(type="FeatureCollection", features=features)))
    return path


def project_to_degrees(shape):
    return shapely.transform(shape, lambda xy: to_degrees(*xy.T).T)


def make_linear_rpcs():
    """Return RPCs that map 320 x 256 pixels to the same positions as the `UTM` grid."""
    center, east, south = to_degrees([160, 260, 160], [128, 128, 228]).T
    to_pixels = np.linalg.inv(np.column_stack([east - center, south - center]) / 0.001)
    sample, line = ([0, *row, *[0] * 17] for row in to_pixels.tolist())
    denominator = [1] + [0] * 19
    sample[3] = 1  # makes the result depend on the height
    return RPC(
        300,
        100,
        center[1],
        0.001,
        denominator,
        line,
        127.5,
        100,
        center[0],
        0.001,
        denominator,
        sample,
        159.5,
        100,
    )


def test_all_georeference_formats_give_the_same_coordinates():
    pixels = make_image()
    write_raster("affine.tif", pixels, **UTM)
    for image, world_name, prj_name in [
        ("a.png", "a.pgw", "a.prj"),
        ("B.PNG", "B.PGW", "B.PRJ"),
        ("c.tif", "C.Tfw", "c.Prj"),
        ("d.bmp", "d.wld", "d.prj"),
    ]:
        Image.fromarray(pixels).save(image)
        Path(world_name).write_text(WORLD_FILE)
        Path(prj_name).write_text(PROJECTION, encoding="utf-8-sig")
    grid = [(x, y) for x in (0, 100, 320) for y in (0, 256)]
    points = [GroundControlPoint(y, x, *to_degrees([x], [y])[:, 0]) for x, y in grid]
    write_raster("gcps.tif", pixels, gcps=points, crs="EPSG:4326")
    write_raster("rpcs.tif", pixels, rpcs=make_linear_rpcs())
    results, _ = run_detect_command(".")
    assert len(results) == 7
    for boxes in results.values():
        assert compute_match_fraction(boxes, results["affine"]) == 1
        assert (
            np.abs(get_centers_in_degrees(boxes) - to_degrees(*boxes.corners.mean(1).T)).max()
            < 3e-7
        )  # 3 cm
    for name in ("gcps.tif", "rpcs.tif"):
        pixel = open_scene(name).georeference.to_pixels(to_degrees([30], [200]).T, "EPSG:4326")
        assert np.allclose(pixel, [[30, 200]], atol=0.05)


def test_unusual_crs_gives_a_result_or_a_specific_error():
    pixels = make_image((160, 128))
    for name, crs, grid in [
        ("pacific", "EPSG:4326", from_origin(200, 0, 5e-6, 5e-6)),
        ("mars", "+proj=eqc +R=3396190", from_origin(0, 0, 0.5, 0.5)),
        ("meters", "EPSG:4326", UTM["transform"]),
        ("small-meters", "EPSG:4326", from_origin(0, 50, 0.3, 0.3)),
        ("degrees", "EPSG:32633", from_origin(13, 50, 5e-6, 5e-6)),
        ("rejected", "EPSG:32633", from_origin(1e12, 1e12, 0.5, 0.5)),
        ("unknown", None, UTM["transform"]),
    ]:
        write_raster(f"{name}.tif", pixels, crs=crs, transform=grid)
    results, output = run_detect_command(".", status=1)
    assert sorted(results) == ["mars", "pacific", "unknown"] and len(results["mars"])
    assert np.allclose(get_centers_in_degrees(results["pacific"])[0], -160, atol=0.001)
    assert "mars.tif: its coordinate system is not tied to the Earth" in output
    assert "unknown.tif: it has no coordinate system" in output
    assert "error: meters.tif: its coordinate system is in degrees" in output
    assert "error: rejected.tif: coordinates do not fit" in output
    assert output.count("degrees for meters, or the reverse") == 2
    layer = PolygonLayer.read(write_layer("a.geojson", shapely.box(-160, -1e-4, -159.9999, 0)))
    assert np.allclose(layer.intersect_grid(open_scene("pacific.tif"))[1][0].bounds, (0, 0, 20, 20))


@pytest.mark.parametrize(("longitude", "latitude"), [(0, 0), (15, 60), (179.9995, -45), (30, 89)])
def test_ground_steps_match_the_radii_of_curvature(longitude, latitude):
    grid = from_origin(longitude, latitude, 1e-3, 1e-3)
    georeference = AffineGeoreference("a.tif", CRS.from_epsg(4326), grid)
    steps = georeference.compute_ground_steps(np.array([[0.0, 0], [1, 0], [1, 1]]))
    eccentricity_squared, angles = 6.69437999014e-3, np.radians([latitude, latitude - 5e-4])
    factors = 1 - eccentricity_squared * np.sin(angles) ** 2
    east = 6378137 * np.cos(angles[0]) / factors[0] ** 0.5
    north = 6378137 * (1 - eccentricity_squared) / factors[1] ** 1.5
    assert np.abs(steps - np.diag([east, -north]) * np.radians(1e-3)).max() < 1e-7  # meters


def test_pixels_in_degrees_are_made_square():
    write_raster("utm.tif", make_image(), **UTM)
    (west, north), side = to_degrees([-10], [-10])[:, 0], 6.4e-6
    grid = dict(crs="EPSG:4326", transform=from_origin(west, north, side, side))
    with (
        rasterio.open("utm.tif") as source,
        rasterio.open(
            "degrees.tif", "w", "GTiff", 490, 200, 3, dtype="uint8", nodata=0, **grid
        ) as target,
    ):
        bands = [1, 2, 3]
        reproject(
            rasterio.band(source, bands), rasterio.band(target, bands), resampling=Resampling.cubic
        )
    results, _ = run_detect_command(".", "--score", 0.5)
    first, second = results["utm"], results["degrees"]
    offsets = (get_centers_in_degrees(first).T[:, None] - get_centers_in_degrees(second).T) * [
        55_800,
        111_400,
    ]
    distances = np.linalg.norm(offsets, axis=-1)
    is_matched = distances.min(1) < 1
    assert is_matched.mean() > 0.85 and is_matched.sum() > 10 and len(second) < 1.2 * len(first)
    for key in ("length_m", "width_m"):
        expected, sizes = (boxes.columns[key].astype(float) for boxes in (first, second))
        assert np.median(np.abs(sizes[distances.argmin(1)] / expected - 1)[is_matched]) < 0.06


def test_cache_key_changes_with_sidecars_and_vrt_sources():
    Image.fromarray(make_image((40, 30))).save("a.png")
    keys = [open_scene("a.png").compute_cache_key()]
    for name, text in [
        ("a.pgw", WORLD_FILE),
        ("a.prj", PROJECTION),
        ("a.pgw", WORLD_FILE.replace("400000", "1400")),
        ("a.png.aux.xml", "<PAMDataset><SRS>EPSG:32632</SRS></PAMDataset>"),
    ]:
        Path(name).write_text(text)
        keys.append(open_scene("a.png").compute_cache_key())
    assert len(set(keys)) == 5 and keys[-1] == open_scene("a.png").compute_cache_key()

    rasterio.shutil.copy(
        write_raster("source.tif", make_image((40, 30))), "inner.vrt", driver="VRT"
    )
    Path("outer.vrt").write_text(Path("inner.vrt").read_text().replace("source.tif", "inner.vrt"))
    before = open_scene("outer.vrt").compute_cache_key()
    write_raster("source.tif", make_image((40, 30), seed=6), compress="lzw")
    assert open_scene("outer.vrt").compute_cache_key() != before


def write_sources(pixels, windows, **profile):
    return [
        write_raster(
            f"source{index}.tif",
            pixels[top:bottom, left:right],
            crs=UTM["crs"],
            transform=UTM["transform"] * Affine.translation(left, top),
            **profile,
        )
        for index, (left, top, right, bottom) in enumerate(windows)
    ]


def test_mosaic_gives_the_boxes_of_the_full_raster():
    pixels = make_image((400, 300))
    write_raster("full.tif", pixels, **UTM)
    windows = [(200, 150, 400, 300), (0, 0, 200, 150), (180, 0, 400, 170), (0, 150, 200, 300)]
    (merged,) = run_detect_command(*write_sources(pixels, windows), "--merge")[0].values()
    expected = run_detect_command("full.tif")[0]["full"]
    assert compute_match_fraction(merged, expected) == 1 and np.allclose(
        get_centers_in_degrees(merged), get_centers_in_degrees(expected), 0, 1e-8
    )


def test_mosaic_has_one_value_range_and_fills_nodata_borders(monkeypatch):
    monkeypatch.setattr("fred.imagery.mosaic._MAX_OPEN_SOURCES", 1)
    pixels = make_image().astype(np.uint16) * 8 + 200
    sources = write_sources(pixels, [(0, 0, 200, 256), (150, 0, 320, 256)])
    with rasterio.open(sources[0], "r+") as file:
        file.write(np.full((3, 256, 30), 65535, np.uint16), window=((0, 256), (170, 200)))
    with open_mosaic(sources) as scene:
        assert np.array_equal(scene.read().values, read_scene_pixels(pixels).values)
    with pytest.raises(InputError, match=r"image\.tif: has no georeference"):
        open_mosaic([*sources, write_raster("image.tif", pixels)])


def test_mosaic_warps_a_source_on_another_grid():
    first = write_raster("a.tif", make_image((100, 100)), **UTM)
    (west, north) = to_degrees([120], [10])[:, 0]
    grid = dict(crs="EPSG:4326", transform=from_origin(west, north, 9e-6, 9e-6))
    second = write_raster("b.tif", make_image((200, 90), seed=6), **grid)
    with open_mosaic([second, first]) as scene, rasterio.open(second) as file:
        values, valid = scene.read()
        expected = np.zeros(valid.shape, np.uint8)
        grid = dict(dst_transform=scene.georeference.transform, dst_crs=UTM["crs"])
        reproject(rasterio.band(file, 1), expected, **grid)
    assert np.array_equal(values[:100, :100], make_image((100, 100)))
    assert (np.where(valid, values[..., 0], 0) == expected)[:, 100:].mean() > 0.95


def test_aoi_and_length_filters_select_a_subset_of_boxes():
    write_raster("a.tif", make_image((640, 256)), **UTM)
    area = shapely.Polygon([(0, 0), (500, 10), (380, 250), (20, 240)])
    unfiltered = run_detect_command("a.tif", "--tile-size", 256)[0]["a"]
    lengths = unfiltered.columns["length_m"].astype(float)
    is_inside = shapely.contains_xy(area, *unfiltered.corners.mean(1).T)
    layer = write_layer("my!area;1.geojson", project_to_degrees(area))
    options = ["--aoi", layer, "--min-length", 8, "--max-length", 30, "--tile-size", 256]
    expected = unfiltered[is_inside & (lengths >= 8) & (lengths <= 30)]
    assert len(expected) < is_inside.sum()
    assert compute_match_fraction(run_detect_command("a.tif", *options)[0]["a"], expected) == 1


def test_layers_are_projected_to_pixel_coordinates():
    scene = open_scene(write_raster("a.tif", make_image(), **UTM))
    unreferenced = open_scene(write_raster("image.tif", make_image()))
    zone, continent = shapely.box(10, 20, 50, 60), shapely.box(-170, -80, 170, 80)
    layer = PolygonLayer.read(
        write_layer("a.geojson", shapely.box(0, 0, 1, 1), project_to_degrees(zone), continent)
    )
    indices, shapes = layer.intersect_grid(scene)
    assert layer.fields["name"][indices].tolist() == ["zone 1", "zone 2"]
    assert shapes[0].hausdorff_distance(zone) < 0.01 and shapes[1].covers(
        shapely.box(0, 0, 320, 256)
    )
    pixel_layer = PolygonLayer.read(write_layer("b.geojson", shapely.box(10, -60, 50, -20)))
    assert pixel_layer.intersect_grid(unreferenced)[1][0].equals(zone)
    with pytest.raises(InputError, match="has no georeference"):
        PolygonLayer.read(write_layer("c.geojson", project_to_degrees(zone))).intersect_grid(
            unreferenced
        )
    Path("a.geojson").write_text(Path("a.geojson").read_text().replace('"Feature"', '"feature"', 1))
    with pytest.raises(InputError, match="1 feature.s. lack"):
        PolygonLayer.read("a.geojson")
    with pytest.raises(InputError, match="feature 2 is not a polygon"):
        PolygonLayer.read(write_layer("d.geojson", zone, shapely.Point(1, 2)))
