"""The valid-pixel mask, and its use in merging, pixel scaling, tile skipping and coverage."""

import functools

import cv2
import numpy as np
import pytest
import rasterio
import shapely
from helpers import compute_match_fraction, make_image, write_raster
from rasterio.enums import Resampling
from rasterio.transform import from_origin
from scene_helpers import UTM, BlobBackend, read_scene_pixels

from fred.imagery.images import choose_scaling, open_mosaic, open_scene
from fred.imagery.windows import Window
from fred.inference.detector import Detector

Y, X = np.mgrid[:256, :320]
BORDERS = {
    "rotated": np.abs(X - 160) / 160 + np.abs(Y - 128) / 128 > 1.2,
    "half": X >= 130,
    "frame": (np.minimum(X, 319 - X) < 20) | (np.minimum(Y, 255 - Y) < 20),
    "missing_corner": (X > 200) & (Y > 150),
    "small_triangle": X + Y < 30,
    "thin": X < 2,
    "irregular": np.hypot(X - 160, Y - 128) > 100 + 25 * np.sin(5 * np.arctan2(Y - 128, X - 160)),
}
JPEG = dict(compress="jpeg", photometric="ycbcr")


@functools.cache
def _make_base_image():
    return make_image().clip(20, 235)


def make_clipped_image(dtype="u1"):
    """Return a generated scene with no black or white pixel. Wider types hold 360 to 2080."""
    image = _make_base_image().astype(dtype)
    return image if dtype == "u1" else image * 8 + 200


def fill_masked(image, mask, value):
    return np.where(mask[..., None], np.asarray(value, image.dtype), image)


def compute_coverage(source, region=None):
    with open_scene(source) as scene:
        return scene.compute_coverage(region)


@pytest.mark.parametrize("shape", BORDERS)
@pytest.mark.parametrize(
    ("dtype", "fill"),
    [("u1", 0), ("u1", 255), ("u2", 0), ("u2", 4095), ("u2", 65535), ("f4", -9999), ("f4", np.nan)],
)
def test_untagged_border_is_masked(shape, dtype, fill):
    border = BORDERS[shape]
    path = write_raster("a.tif", fill_masked(make_clipped_image(dtype), border, fill), **UTM)
    assert np.array_equal(read_scene_pixels(path).valid, ~border)
    assert compute_coverage(path).area == pytest.approx((~border).sum(), rel=0.01)


@pytest.mark.parametrize(("dtype", "unit"), [("f4", 1 / 255), ("u2", 257)])
@pytest.mark.parametrize("fill", [0, 255])
def test_border_of_eight_bit_values_in_a_wider_type_is_masked(dtype, unit, fill):
    image = fill_masked(make_clipped_image(), BORDERS["rotated"], fill)
    assert np.array_equal(read_scene_pixels(image.astype(dtype) * unit).valid, ~BORDERS["rotated"])


@pytest.mark.parametrize("fill", [0, 255])
@pytest.mark.parametrize(("quality", "has_tag"), [(60, False), (90, False), (75, True)])
def test_border_with_jpeg_noise_is_masked(fill, quality, has_tag):
    border = BORDERS["rotated"]
    profile = JPEG | UTM | dict(jpeg_quality=quality, nodata=fill if has_tag else None)
    valid = read_scene_pixels(
        write_raster("a.tif", fill_masked(make_clipped_image(), border, fill), **profile)
    ).valid
    assert valid[border].mean() < 0.02 and valid[~border].mean() > 0.98


def test_sixteen_bit_border_with_compression_noise_is_masked():
    border = BORDERS["rotated"]
    image = fill_masked(make_clipped_image("u2"), border, 0)
    path = write_raster("a.jp2", image, driver="JP2OpenJPEG", quality=10, **UTM)
    valid = read_scene_pixels(path).valid
    assert valid[border].mean() < 0.02 and valid[~border].mean() > 0.98


def test_border_inside_another_border_or_tagged_nodata_is_masked():
    image = fill_masked(
        fill_masked(make_clipped_image(), BORDERS["frame"], 255), BORDERS["rotated"], 0
    )
    for nodata in (None, 0):
        valid = read_scene_pixels(write_raster("a.tif", image, nodata=nodata, **UTM)).valid
        assert np.array_equal(valid, ~(BORDERS["frame"] | BORDERS["rotated"]))


@pytest.mark.parametrize(("dtype", "fill"), [("u1", 0), ("u1", 255), ("u2", 65535)])
def test_shadows_and_saturated_roofs_stay_valid(dtype, fill):
    image = make_clipped_image(dtype)
    image[100:150, 100:170] = image[:40, 120:180] = image[-40:, -50:] = fill
    assert read_scene_pixels(image).valid is None
    assert np.array_equal(read_scene_pixels(fill_masked(image, X < 30, fill)).valid, X >= 30)


def test_dark_water_stays_valid():
    rng, water = np.random.default_rng(0), BORDERS["half"][..., None]
    noisy = np.where(water, rng.normal(2, 1.5, (256, 320, 1)).clip(0), make_clipped_image())
    fading = make_clipped_image() * np.clip((200 - X[..., None]) / 150, 0, 1) ** 2
    with_ship = fill_masked(make_clipped_image(), BORDERS["half"], 0)
    with_ship[100:110, 220:260] = 200
    for image in (noisy, fading, with_ship):
        assert read_scene_pixels(image.astype(np.uint8)).valid is None


@pytest.mark.parametrize("has_overviews", [False, True])
def test_mask_of_large_raster_is_exact_in_every_window(monkeypatch, has_overviews):
    for module in ("border", "scene"):
        monkeypatch.setattr(f"fred.imagery.{module}.MAX_GRID_CELLS", 5000)
    monkeypatch.setattr("fred.imagery.coverage._BLOCK_PIXELS", 10_000)
    monkeypatch.setattr("fred.imagery.coverage._BLOCK_WIDTH", 100)
    border = BORDERS["rotated"]
    image = fill_masked(make_clipped_image(), border, 0)
    image[110:150, 140:180] = 0  # a shadow
    path = write_raster("a.tif", image, **UTM)
    if has_overviews:
        with rasterio.open(path, "r+") as file:
            file.build_overviews([2, 4], Resampling.average)
    with open_scene(path) as scene:
        assert np.array_equal(scene.read().valid, ~border)
        assert np.array_equal(scene.read(Window(20, 10, 120, 90)).valid, ~border[10:90, 20:120])
        assert scene.compute_coverage().area == pytest.approx((~border).sum(), rel=0.01)
        region = shapely.box(10, 10, 90, 90)
        area = (scene.compute_coverage(region) & region).area
        assert area == pytest.approx((~border[10:90, 10:90]).sum(), rel=0.03)


def test_mask_is_equivariant_under_rotation(monkeypatch):
    monkeypatch.setattr("fred.imagery.border.MAX_GRID_CELLS", 10_000)
    encoded = cv2.imencode(
        ".jpg", fill_masked(make_clipped_image(), BORDERS["irregular"], 0)[:, 3:]
    )[1]
    image = cv2.imdecode(encoded, cv2.IMREAD_COLOR)
    assert np.array_equal(
        read_scene_pixels(np.rot90(image)).valid, np.rot90(read_scene_pixels(image).valid)
    )


@pytest.mark.parametrize("fill", [0, 255])
@pytest.mark.parametrize("profile", [{}, JPEG | dict(jpeg_quality=98)])
def test_merge_detects_objects_under_a_border_in_either_order(detector, fill, profile):
    image = make_clipped_image()
    left = write_raster("a.tif", fill_masked(image, X + Y > 300, fill), **UTM, **profile)
    right = write_raster("b.tif", fill_masked(image, X + Y < 240, fill), **UTM, **profile)
    expected = detector(write_raster("clean.tif", image, **UTM), score=0.5)
    for paths in ([left, right], [right, left]):
        assert compute_match_fraction(detector(paths, score=0.5), expected, 2, 0.2) > (
            0.8 if profile else 0.99
        )


def test_merge_prefers_data_to_an_ambiguous_region():
    image = make_clipped_image()
    with_logo = fill_masked(image, BORDERS["half"], 0)
    with_logo[100:110, 220:260] = image[100:110, 220:260]
    noise = np.random.default_rng(0).integers(0, 9, image.shape)
    paths = [
        write_raster("noisy.tif", fill_masked(image, X > 100, noise)[:, :300], **UTM),
        write_raster("blank.tif", np.zeros_like(image), **UTM),
        write_raster("a.tif", with_logo, **UTM),
        write_raster("b.tif", image[:, :300], **UTM),
    ]
    with open_mosaic(paths) as scene:
        values, valid = scene.read()
    assert valid is None and np.array_equal(values[:, :300], image[:, :300])
    assert not values[:, 300:].any()


def test_tiles_on_an_untagged_border_are_skipped():
    detector = Detector(BlobBackend())
    image = np.pad(make_clipped_image()[:, :150].clip(max=150), ((0, 0), (0, 1850), (0, 0)))
    detector(image, scales=[1])
    assert len(detector.backend.shapes) == 1


@pytest.mark.parametrize("mask_type", ["nodata", "alpha", "mask_band"])
def test_coverage_excludes_tagged_nodata_except_small_holes(mask_type):
    valid = np.full((256, 320), 255, np.uint8)
    valid[:, 200:] = valid[50:100, 50:100] = valid[150:153, 150:153] = 0
    if mask_type == "nodata":
        write_raster("a.tif", fill_masked(make_clipped_image(), valid == 0, 7), nodata=7, **UTM)
    elif mask_type == "alpha":
        write_raster("a.tif", np.dstack([make_clipped_image(), valid]), **UTM)
    else:
        with rasterio.open(write_raster("a.tif", make_clipped_image(), **UTM), "r+") as file:
            file.write_mask(valid)
    expected = shapely.box(0, 0, 200, 256) - shapely.box(50, 50, 100, 100)
    assert compute_coverage("a.tif").equals(expected)


def test_coverage_of_full_and_blank_rasters():
    assert compute_coverage(make_clipped_image()).equals(shapely.box(0, 0, 320, 256))
    assert compute_coverage(write_raster("a.tif", make_clipped_image() * 0, **UTM)).is_empty


def test_mosaic_coverage_matches_its_mask():
    coarse = UTM | dict(transform=from_origin(400_200, 6_650_000, 0.7, 0.7))
    paths = [
        write_raster("a.tif", fill_masked(make_clipped_image(), BORDERS["rotated"], 0), **UTM),
        write_raster("b.tif", fill_masked(make_clipped_image(), BORDERS["half"], 255), **coarse),
    ]
    with open_mosaic(paths) as scene:
        coverage, valid = scene.compute_coverage(), scene.read().valid
    y, x = np.indices(valid.shape)[:, ::3, ::3] + 0.5
    assert (shapely.contains_xy(coverage, x, y) == valid[::3, ::3]).mean() > 0.995


def add_outliers(image, outlier_type):
    rng, image = np.random.default_rng(0), image.copy()
    if outlier_type == "textured_glint":
        image[5:30, 5:30] = rng.uniform(8000, 60_000, (25, 25, 1))
    elif outlier_type == "soft_glint":
        glint = (
            40_000 * np.exp(-((X - 20) ** 2 + (Y - 20) ** 2) / 60) * rng.uniform(0.3, 1, X.shape)
        )
        image += glint.astype(image.dtype)[..., None]
    elif outlier_type == "saturated_band":
        image[rng.random(X.shape) < 0.005, 2] = 65535
    elif outlier_type == "dead_pixels":
        image = fill_masked(image + 9000, rng.random(X.shape) < 0.002, 1)
    else:
        image[rng.random(X.shape) < outlier_type] = 65535
    return image


@pytest.mark.parametrize(
    "outlier_type", ["textured_glint", "soft_glint", "saturated_band", "dead_pixels", 0.002, 0.03]
)
def test_outliers_do_not_widen_the_value_range(outlier_type):
    clean = make_clipped_image("u2")
    path = str(write_raster("a.tif", add_outliers(clean, outlier_type), **UTM))
    expected = np.ptp(open_scene(clean).value_ranges)
    with open_scene(path) as scene:
        assert np.ptp(scene.value_ranges) == pytest.approx(expected, rel=0.05)
    assert np.ptp(choose_scaling([path], None).value_range) == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize("outlier_type", ["textured_glint", 0.002])
def test_ships_on_water_set_the_value_range_despite_outliers(outlier_type):
    rng = np.random.default_rng(1)
    sea = rng.normal(400, 30, (256, 320, 3)).astype(np.uint16)
    sea[100:110, 160:200] = rng.uniform(600, 3000, (10, 40, 1))
    for image in (sea, add_outliers(sea, outlier_type)):
        assert 2000 < open_scene(image).value_ranges[0, 1] < 3000
