"""Reading images: formats, bit depths, bands, nodata, resampling and file names."""

import os
import sys
from pathlib import Path
from unittest.mock import Mock

import cv2
import numpy as np
import pytest
import rasterio
from helpers import FIXTURE_MODEL, compute_match_fraction, make_image, run_fred, write_raster
from PIL import Image
from rasterio.enums import ColorInterp, Resampling
from scene_helpers import BlobBackend, read_scene_pixels, run_detect_command, save_model_with

from fred.data.cache import build_cached_tiles, read_pixels
from fred.imagery.images import choose_scaling, open_scene
from fred.imagery.listing import list_files
from fred.imagery.memory_scenes import PillowScene
from fred.imagery.resampling import warp_pixels
from fred.imagery.windows import Window
from fred.inference.detector import Detector
from fred.labels.dataset import read_dataset
from fred.structures.pixel_scaling import FILL_COLOR, PixelScaling, get_fill_color
from fred.utils.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")


@pytest.mark.parametrize(("name", "driver"), [("a.tif", "GTiff"), ("a.png", "PNG")])
def test_16_bit_values_are_scaled_by_value_range(name, driver):
    values = np.array([[300, 1000, 4000]], np.uint16)
    path = write_raster(name, np.dstack([values] * 3), driver=driver)
    for source in (path, values):
        scaled = read_scene_pixels(source, value_range=(0, 4000)).values
        assert scaled[0, :, 1].tolist() == [19, 64, 255]
    assert read_scene_pixels(path).values[0, :, 1].tolist() == [0, 48, 255]


def test_value_range_is_independent_of_window_and_rotation():
    ramp = np.add.outer(np.arange(300), np.arange(2500) ** 1.2).astype(np.uint16)
    with open_scene(write_raster("a.tif", ramp)) as scene:
        assert np.array_equal(
            scene.read(Window(0, 0, 64, 64)).values, scene.read().values[:64, :64]
        )
        assert np.array_equal(scene.value_ranges, open_scene(np.rot90(ramp)).value_ranges)


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
@pytest.mark.parametrize("mode", ["RGBA", "L", "LA", "P"])
def test_color_modes_are_converted_to_rgb(name, mode):
    image = Image.fromarray(make_image((60, 40))).convert(mode)
    image.save(name)
    assert np.array_equal(read_scene_pixels(name).values, image.convert("RGB"))


def test_bands_are_selected_by_index():
    stack = np.random.randint(0, 256, (20, 30, 5), np.uint8)
    path = write_raster("a.tif", stack, photometric="minisblack")
    for source in (path, stack):
        assert np.array_equal(read_scene_pixels(source).values, stack[..., :3])
        assert np.array_equal(
            read_scene_pixels(source, bands=(5, 3, 2)).values, stack[..., [4, 2, 1]]
        )
        with pytest.raises(InputError, match="no band 6; it has 5"):
            read_scene_pixels(source, bands=(6,))


def test_a_pixel_is_nodata_only_where_every_band_is():
    pixels = np.array([[[255, 255, 255], [255, 255, 250], [9, 9, 9]]], np.uint8)
    values, valid = read_scene_pixels(write_raster("a.tif", pixels, nodata=255))
    assert valid.tolist() == [[False, True, True]]
    assert values.tolist() == [[list(FILL_COLOR), [255, 255, 250], [9, 9, 9]]]
    assert read_scene_pixels(np.array([[np.nan, 0.0, 1.0]])).valid.tolist() == [[False, True, True]]


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_transparent_pixels_have_no_detections(detector, name):
    rgba = np.dstack([make_image((640, 256)), np.full((256, 640), 255, np.uint8)])
    assert (detector(rgba).corners[..., 0].min(1) > 330).any()
    rgba[:, 320:, 3] = 0
    Image.fromarray(rgba).save(name)
    detections = detector(name)
    assert len(detections) and detections.corners[..., 0].min(1).max() < 320


def test_nodata_tiles_are_skipped():
    pixels = np.zeros((256, 2000, 3), np.uint8)
    pixels[50:60, 20:150] = 255
    detector = Detector(BlobBackend())
    assert len(detector(write_raster("a.tif", pixels, nodata=0), scales=[1])) == 1
    assert len(detector.backend.shapes) == 1


def test_large_tiff_is_read_by_windows():
    with rasterio.open(
        "a.tif", "w", "GTiff", 14000, 14000, 1, dtype="uint8", tiled=True, sparse_ok=True
    ) as file:
        file.write(np.full((1, 8, 8), 77, np.uint8), window=((13992, 14000), (13992, 14000)))
    with open_scene("a.tif") as scene:
        assert scene.size == (14000, 14000)
        assert scene.read(Window(13992, 13992, 14000, 14000)).values.min() == 77


@pytest.mark.parametrize(
    "limit", ["PIL.Image.MAX_IMAGE_PIXELS", "fred.imagery.memory_scenes._MAX_PILLOW_PIXELS"]
)
def test_png_over_a_pillow_size_limit_is_read_by_gdal(monkeypatch, limit):
    pixels = make_image((60, 40))
    Image.fromarray(pixels).save("a.png")
    assert isinstance(open_scene("a.png"), PillowScene)
    monkeypatch.setattr(limit, 1000)
    with open_scene("a.png") as scene:
        assert scene.size == (60, 40) and not isinstance(scene, PillowScene)
        assert np.array_equal(scene.read(Window(52, 32, 60, 40)).values, pixels[32:, 52:])


def test_exif_orientation_applies_in_training_and_detection(detector):
    pixels, exif = make_image(), Image.Exif()
    exif[274] = 6
    Path("data").mkdir()
    Image.fromarray(np.rot90(pixels)).save("data/a.jpg", exif=exif, quality=100, subsampling=0)
    Path("data/a.txt").write_text("")
    assert (
        compute_match_fraction(
            detector("data/a.jpg", score=0.5), detector(pixels, score=0.5), 2, 0.1
        )
        > 0.8
    )
    (tile,) = build_cached_tiles(read_dataset("data").samples, detector.info)
    assert tile.size == (320, 256) and np.abs(read_pixels(tile) - pixels.astype(int)).max() < 8


def test_wrong_suffix_and_tiny_image_are_accepted(detector):
    Image.fromarray(make_image()).save("a.png", "JPEG", quality=95)
    assert len(detector("a.png")) >= 5
    assert detector(np.zeros((30, 20, 3), np.uint8)).corners.shape == (0, 4, 2)


@pytest.mark.parametrize(
    "source", [np.zeros((0, 5, 3)), np.zeros((3, 50, 50)), np.zeros(5), "none.png"]
)
def test_invalid_source_is_rejected(detector, source):
    with pytest.raises(InputError):
        detector(source)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif"])
def test_truncated_file_is_reported_and_the_batch_continues(suffix):
    Path("in").mkdir()
    for index in range(4):
        Image.fromarray(make_image((128, 128))).save(f"in/{index}.{suffix}")
    truncated = Path(f"in/1.{suffix}")
    truncated.write_bytes(truncated.read_bytes()[: truncated.stat().st_size // 2])
    result = run_fred(
        "detect", "in", "--weights", FIXTURE_MODEL, "--format", "csv", "--output", "out"
    )
    assert result.status == 1 and f"error: {truncated}" in result.err
    assert sorted(path.name for path in Path("out").glob("*.csv")) == ["0.csv", "2.csv", "3.csv"]


@pytest.mark.parametrize("size", [(100, 75), (500, 400)])
def test_resampled_windows_agree_with_the_resampled_scene(size):
    pixels = make_image()
    resized = Image.fromarray(pixels).resize(size, Image.Resampling.BILINEAR)
    expected = np.array(resized, int)[20:60, 30:90]
    for source in (pixels, write_raster("a.tif", pixels)):
        with open_scene(source) as scene:
            assert np.abs(scene.read(Window(30, 20, 90, 60), size).values - expected).max() <= 2


@pytest.mark.parametrize(
    ("dtype", "unit"), [(np.int64, 1), (np.float32, 1 / 255), (np.uint16, 257)]
)
def test_eight_bit_values_in_a_wider_type_are_kept(dtype, unit):
    assert np.array_equal(read_scene_pixels(make_image().astype(dtype) * unit).values, make_image())


def make_16_bit_image(size=(320, 256)):
    """Return a uint16 image from 200 to 2240, which cannot be mistaken for 8-bit levels."""
    return make_image(size).astype(np.uint16) * 8 + 200


def test_nodata_border_and_cloud_do_not_change_boxes():
    clean = make_16_bit_image()
    write_raster("clean.tif", clean)
    for name, dtype, fill in [("white", "u2", 65535), ("black", "u2", 0), ("minus", "f4", -9999)]:
        sides = (0, 64), (0, 64), (0, 0)
        write_raster(f"{name}.tif", np.pad(clean.astype(dtype), sides, constant_values=fill))
        assert np.array_equal(
            read_scene_pixels(f"{name}.tif").values[:256, :320], read_scene_pixels(clean).values
        )
        assert read_scene_pixels(f"{name}.tif").valid.sum() == 256 * 320
    y, x = np.mgrid[:256, :320]
    cloud = np.exp(-(np.hypot(x - 30, y - 30)[..., None] ** 4) / 25**4)
    write_raster("cloud.tif", (clean * (1 - cloud) + 12_000 * cloud).astype(np.uint16))
    results, _ = run_detect_command(".", "--score", 0.5)
    unoccluded = {name: boxes[boxes.corners.mean(1).max(1) > 90] for name, boxes in results.items()}
    assert len(unoccluded) == 5
    assert all(
        compute_match_fraction(boxes, unoccluded["clean"], 1.5, 0.1) > 0.85
        for boxes in unoccluded.values()
    )


def test_nodata_border_does_not_change_the_dataset_value_range():
    clean = (make_16_bit_image((128, 128)) / 10_000).astype(np.float32)
    paths = [str(write_raster(f"{index}.tif", clean)) for index in range(5)]
    expected = choose_scaling(paths, None)
    write_raster(paths[2], np.pad(clean, ((90, 0), (0, 0), (0, 0)), constant_values=-9999))
    assert choose_scaling(paths, None) == expected and expected.is_per_band


def test_bright_ships_are_not_masked_as_cloud_or_nodata():
    sea = np.random.normal(400, 10, (256, 256)).astype(np.uint16)
    sea[100:130, 60:160] = 3000
    assert open_scene(sea).value_ranges[0, 1] == 3000
    sea[100:130, 60:160] = 65535
    assert read_scene_pixels(sea).valid is None


@pytest.mark.torch
def test_unit_mismatch_falls_back_to_the_scene_range():
    write_raster("counts.tif", make_16_bit_image())
    write_raster("reflectance.tif", (make_16_bit_image() / 10_000).astype(np.float32))
    write_raster("dark.tif", np.random.randint(210, 260, (64, 64, 3), np.uint16))
    weights = save_model_with(scaling=PixelScaling(value_range=(208, 2200)))
    results, output = run_detect_command(".", "--score", 0.5, weights=weights)
    assert compute_match_fraction(results["reflectance"], results["counts"], 1.5, 0.15) > 0.8
    (warning,) = [line for line in output.splitlines() if "other units" in line]
    assert "reflectance.tif: its values (0.0" in warning and "(208 to 2200)" in warning


@pytest.mark.torch
def test_model_file_stores_its_bands():
    rgb = make_image()
    write_raster("rgb.tif", rgb)
    write_raster("four.tif", rgb[..., [0, 2, 1, 0]], photometric="minisblack")
    weights = save_model_with(scaling=PixelScaling((4, 3, 2)))
    results, output = run_detect_command("four.tif", "rgb.tif", weights=weights, status=1)
    assert "rgb.tif: no band 4; it has 3" in output
    expected, _ = run_detect_command("rgb.tif", "--bands", "1,2,3", weights=weights)
    assert compute_match_fraction(results["four"], expected["rgb"]) == 1


def write_tagged_raster(path, pixels, tags=(), descriptions=(), **profile):
    with rasterio.open(write_raster(path, pixels, **profile), "r+") as file:
        if tags:
            file.colorinterp = [ColorInterp[tag] for tag in tags]
        if descriptions:
            file.descriptions = descriptions
    return path


def test_band_descriptions_and_tags_determine_rgb_and_alpha():
    rgb = make_image()
    infrared = np.where(rgb[..., 1] > 90, rgb[..., 1], 0).astype(np.uint8)
    write_raster("rgb.tif", rgb)
    write_raster("naip.tif", np.dstack([rgb, infrared]), photometric="rgb", alpha="yes")
    names = "B2 (Blue)", "green", "Red edge", "RED"
    write_tagged_raster(
        "described.tif", rgb[..., [2, 1, 1, 0]], descriptions=names, photometric="minisblack"
    )
    write_tagged_raster("reversed.tif", rgb[..., ::-1], tags=["blue", "green", "red"])
    results, _ = run_detect_command(".")
    for name in ("naip", "described", "reversed"):
        assert compute_match_fraction(results[name], results["rgb"]) == 1
        with open_scene(f"{name}.tif") as scene, open_scene(rgb) as expected:
            assert np.array_equal(
                scene.read(size=(80, 56)).values, expected.read(size=(80, 56)).values
            )
    assert np.array_equal(read_scene_pixels("naip.tif", bands="all").values[..., 3], infrared)
    assert read_scene_pixels(np.dstack([rgb, infrared])).valid is None


def write_named_bands(names):
    """Write a raster whose band n, counted from 1, holds the value 10 * n."""
    names = names.split(",")
    stack = np.tile(np.arange(1, len(names) + 1, dtype=np.uint8) * 10, (8, 8, 1))
    return str(write_tagged_raster("a.tif", stack, descriptions=names))


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        ("B2,B3,B4,B8", [3, 2, 1]),
        ("B04,B03,B02", [1, 2, 3]),
        ("B01,B02,B03,B04,B05", [4, 3, 2]),
        ("B1,B2,B3,B4,B5,B6,B7,B8,B8A", [4, 3, 2]),
        ("SR_B1,SR_B2,SR_B3,SR_B4,SR_B5,SR_B6,SR_B7", [4, 3, 2]),
        ("SR_B1,SR_B2,SR_B3,SR_B4,SR_B5,SR_B7", [3, 2, 1]),
        ("T33UUP_B02_10m,T33UUP_B03_10m,T33UUP_B04_10m", [3, 2, 1]),
        ("Coastal Blue,Blue,Green I,Green,Red Edge,Red", [6, 3, 2]),
        ("490 nm,0.56 um,665 nm,842 nm", [3, 2, 1]),
        ("N,B,G,R", [4, 3, 2]),
        ("b1,b2,b3,b4", [1, 2, 3]),
        ("Band 1,Band 2,Band 3,Band 4,Band 5", [1, 2, 3]),
    ],
)
def test_band_names_select_rgb(names, expected):
    path = write_named_bands(names)
    Detector(BlobBackend())(path)
    assert (read_scene_pixels(path).values[0, 0] // 10).tolist() == expected


@pytest.mark.parametrize(
    "names", ["red,green,NIR", "Near-infrared,Red,Green", "B8,B4,B3", "B1,B2,B3,B4,B5,B6,B7"]
)
def test_band_names_without_rgb_require_the_bands_option(names):
    path, detector = write_named_bands(names), Detector(BlobBackend())
    for use_default_bands in (lambda: detector(path), lambda: choose_scaling([path], None)):
        with pytest.raises(InputError, match=rf"a\.tif: its band names \({names[:2]}.*--bands"):
            use_default_bands()
    detector(path, bands=[1, 2, 3])
    assert detector.backend.shapes == [(8, 8, 3)]


@pytest.mark.parametrize(
    ("dtype", "count", "opaque"), [("u1", 5, 255), ("u2", 6, 65535), ("f4", 4, 1)]
)
def test_alpha_band_masks_at_any_index_and_dtype(dtype, count, opaque):
    stack = np.random.uniform(100, 250, (40, 50, count)).astype(dtype)
    stack[..., -1] = opaque
    stack[:, :10] = 0
    tags = ["red", "green", "blue", *["undefined"] * (count - 4), "alpha"]
    values, valid = read_scene_pixels(
        write_tagged_raster("a.tif", stack, tags, photometric="rgb"), bands="all"
    )
    assert not valid[:, :10].any() and valid[:, 10:].all()
    assert (values[:, :10] == get_fill_color(count - 1)).all()


@pytest.mark.parametrize(("dtype", "unit"), [(np.uint8, 1), (np.uint16, 257)])
def test_miniswhite_is_inverted(dtype, unit):
    gray = make_image()[..., 0]
    path = write_raster("a.tif", (255 - gray).astype(dtype) * unit, photometric="miniswhite")
    assert np.array_equal(read_scene_pixels(path).values[..., 0], gray)


def test_jpeg_2000_gives_the_boxes_of_png():
    Image.fromarray(make_image()).save("a.jp2")
    Image.fromarray(make_image()).save("b.png")
    results, _ = run_detect_command(".")
    assert compute_match_fraction(results["a"], results["b"]) == 1


def test_multiband_scaling_is_per_band_and_unrounded():
    maximums = np.array([1, 40, 3000, 60_000, 5, 900])
    stack = (np.random.rand(90, 120, 6) * maximums).astype(np.float32)
    path = str(write_raster("a.tif", stack))
    scaling = choose_scaling([path], "all")
    assert scaling.bands == (1, 2, 3, 4, 5, 6) and scaling.channels == 6
    low, high = np.transpose(scaling.value_range)
    assert np.allclose(high, maximums, rtol=0.01)
    with open_scene(path, scaling) as scene:
        values = scene.read(Window(-8, 0, 120, 90)).values
        assert scene.read_rgb().shape == (90, 120, 3) and scene.read_rgb().dtype == np.uint8
    assert np.abs(values[:, 8:] - ((stack - low) / (high - low)).clip(0, 1) * 255).max() < 1e-3
    assert (values[:, :8] == get_fill_color(6)).all()
    warped = warp_pixels(values[:, 8:], np.eye(2), np.array([8.0, 0]), (128, 90))
    assert np.allclose(warped, values, atol=1e-3)

    detector = Detector(BlobBackend(scaling=scaling))
    detector.check(bands="all")
    detector(path, bands="all")
    assert detector.backend.shapes == [(90, 120, 6)]
    with pytest.raises(InputError, match="the model takes 6 bands"):
        detector(path, bands=[1, 2, 3])
    with pytest.raises(InputError, match="1 to 16 numbers"):
        PixelScaling(range(1, 18))


def test_downsampled_scene_is_read_from_its_overview():
    path = write_raster("a.tif", np.full((256, 256), 200, np.uint8))
    with rasterio.open(path, "r+") as file:
        file.build_overviews([4], Resampling.average)
    with rasterio.open(path, "r+") as file:
        file.write(np.zeros((1, 256, 256), np.uint8))
    with open_scene(path) as scene:
        assert scene.read(size=(60, 60)).values.min() == 200
        assert scene.read(size=(70, 70)).values.max() == 0


@pytest.mark.parametrize("size", [(6000, 200), (4500, 150)])
def test_a_wide_striped_file_is_decoded_once_for_each_row_of_tiles(monkeypatch, size):
    pixels = np.random.randint(0, 256, (200, 6000, 3), np.uint8)
    path = write_raster("a.tif", pixels)
    monkeypatch.setattr("fred.imagery.raster.CACHE_BYTES", 1 << 20)
    monkeypatch.setattr("fred.imagery.scene._STRIP_PIXELS", 100_000)
    monkeypatch.setattr("fred.imagery.scene._MAX_ROW_BYTES", 1 << 20)
    with open_scene(path) as scene, open_scene(pixels) as expected:
        read_stored = scene._read_stored = Mock(wraps=scene._read_stored)
        for left in range(0, size[0], 500):
            window = Window(left, 20, left + 600, 120)
            difference = cv2.absdiff(
                scene.read(window, size).values, expected.read(window, size).values
            )
            assert difference.max() <= (size != scene.size)
    row_count = sum(call.args[0].size[1] for call in read_stored.call_args_list)
    assert 100 <= row_count < 2 * 100 * 200 / size[1]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems reject such names")
def test_path_is_never_parsed_as_a_uri():
    write_raster("port.tif", np.zeros((8, 8, 3), np.uint8))
    Path("zip:").mkdir()
    for name in ["new!port.tif", "a;b.tif", "a?b#c.tif", "zip:/a.tif", os.fsdecode(b"caf\xe9.tif")]:
        write_raster("temporary.tif", make_image((40, 30))).rename(name)
        assert np.array_equal(read_scene_pixels(name).values, make_image((40, 30)))
        assert open_scene(name).compute_cache_key() != open_scene("port.tif").compute_cache_key()


def test_list_files_follows_symlinks_without_cycles():
    for name in ("in/a/1.png", "elsewhere/2.png", "outside.png"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()
    for link, target in [("in/a/up", ".."), ("in/up", ".."), ("in/b", "../elsewhere")]:
        Path(link).symlink_to(target)
    Path("elsewhere/back").symlink_to("../in")
    assert list_files(Path("in"), {".png"}) == [Path("in/a/1.png"), Path("in/b/2.png")]
