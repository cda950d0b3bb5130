"""Training data: the tile cache, the scale, the bands and the augmentation."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
import rasterio.shutil
import shapely
import torch
from helpers import (
    FIXTURE_MODEL,
    QUICK_OVERRIDES,
    compute_corner_error,
    make_image,
    run_fred,
    write_raster,
)
from PIL import Image
from rasterio.transform import from_origin

from fred import Detector
from fred.config import load_config
from fred.data.cache import build_cached_tiles, read_pixels
from fred.data.mapper import TileMapper
from fred.data.packing import pack_batch, unpack_batch
from fred.data.synthetic import make_scene
from fred.engine.auto_config import choose_settings
from fred.imagery.images import choose_scaling, open_scene
from fred.labels.dataset import read_dataset
from fred.labels.writing import format_dota
from fred.structures.model_info import ModelInfo
from fred.structures.pixel_scaling import FILL_COLOR, PixelScaling
from fred.structures.sample import LabelType, Sample

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")
INFO = ModelInfo(["a"], tile_size=200, tile_overlap=50)
# One step that leaves the weights unchanged.
NO_OP_RUN = [*QUICK_OVERRIDES, "train.max_iter=1", "optimizer.lr=1e-9", "data.val_fraction=0"]
NO_OP_RUN += ["--output", "out"]


def write_sample(name="a.png", seed=5):
    Image.fromarray(make_image((300, 150), seed)).save(name)
    return Sample("s", Path(name), size=(300, 150))


def write_labeled_raster(name, pixels, labels, **profile):
    Path("data").mkdir(exist_ok=True)
    write_raster(f"data/{name}.tif", pixels, **profile)
    Path(f"data/{name}.txt").write_text(format_dota(labels))


def test_a_packed_batch_keeps_its_values_and_layouts():
    mapper = TileMapper(class_names=["plane", "ship", "vehicle", "tank"], crop_size=33)
    batch = [
        mapper(write_sample()),
        {"flags": torch.tensor([True]), "part": torch.rand(4, 5)[1:, ::2]},
    ]
    batch[0]["instances"] = mapper.make_instances(make_scene(np.random.default_rng(0), (99, 99))[1])
    first, second = unpack_batch(pack_batch(batch))
    torch.testing.assert_close(second, batch[1])
    torch.testing.assert_close(first["image"], batch[0]["image"], check_stride=True)
    actual, expected = first["instances"], batch[0]["instances"]
    assert len(actual) and torch.equal(actual.gt_corners, expected.gt_corners)
    assert torch.equal(actual.gt_boxes.tensor, expected.gt_boxes.tensor)


def test_crops_can_be_converted_to_grayscale():
    def map_pixels(**options):
        return TileMapper(class_names=[], crop_size=None, **options)(write_sample())[
            "image"
        ].float()

    color, gray = map_pixels(), map_pixels(grey=1.0)
    assert (gray - color.mean(0)).abs().max() < 1 and (color - gray).abs().max() > 10


def test_cache_writes_once_and_is_invalidated_by_changes():
    def get_cache_files(sample, **changes):
        tiles = build_cached_tiles([sample], replace(INFO, **changes))
        return {(tile.image, tile.image.stat().st_mtime_ns) for tile in tiles}

    sample = write_sample()
    first = get_cache_files(sample)
    assert get_cache_files(sample) == first
    for change in (dict(tile_size=180), dict(scale=1.5), dict(scaling=PixelScaling((3, 2, 1)))):
        assert not first & get_cache_files(sample, **change)
    assert not first & get_cache_files(write_sample(seed=9))
    (tile,) = build_cached_tiles([replace(sample, area=shapely.box(0, 0, 80, 150))], INFO)
    assert (read_pixels(tile)[:, 80:] == FILL_COLOR).all()


def test_files_with_equal_size_and_mtime_have_separate_tiles():
    samples = [write_sample(f"{seed}.bmp", seed) for seed in range(2)]
    for sample in samples:
        os.utime(sample.image, (1, 1))
    first, _, second, _ = map(read_pixels, build_cached_tiles(samples, INFO))
    assert not np.array_equal(first, second)


def test_cache_is_invalidated_by_a_changed_vrt_source():
    sample = replace(write_sample("a.tif"), image=Path("a.vrt"))
    rasterio.shutil.copy("a.tif", "a.vrt", driver="VRT")
    build_cached_tiles([sample], INFO)
    write_sample("a.tif", seed=9)
    tile, _ = build_cached_tiles([sample], INFO)
    assert np.array_equal(read_pixels(tile), make_image((300, 150), 9)[:, :200])


def test_cache_stays_within_its_limit_and_rewrites_a_pruned_tile(monkeypatch):
    monkeypatch.setenv("FRED_CACHE_GB", "0.0004")  # two scenes
    Path("cache/tiles/mine").mkdir(parents=True)
    Path("cache/tiles/mine/notes").write_bytes(bytes(10**6))
    runs = []
    for seed in range(4):
        runs.append(build_cached_tiles([write_sample(f"{seed}.png", seed)], INFO)[0])
        os.utime(runs[-1].image.parent, (seed, seed))
    assert [tile.image.exists() for tile in runs] == [False, False, True, True]
    assert Path("cache/tiles/mine/notes").exists()
    assert np.array_equal(read_pixels(runs[0]), make_image((300, 150), 0)[:, :200])

    monkeypatch.setenv("FRED_CACHE_GB", "0")
    tile, _ = build_cached_tiles([write_sample(seed=7)], INFO)
    assert tile.image.suffix == ".png"
    assert np.array_equal(read_pixels(tile), make_image((300, 150), 7)[:, :200])


@pytest.mark.parametrize("count", [2, 5, 16])
def test_mapper_keeps_every_band_at_high_bit_depth(count):
    stack = np.random.randint(0, 4000, (65, 65, count)).astype(np.uint16)
    path = write_raster("a.tif", stack)
    info = replace(INFO, scaling=choose_scaling([str(path)], "all"))
    (tile,) = build_cached_tiles([Sample("s", path, size=(65, 65))], info)
    image = TileMapper(class_names=["a"], crop_size=None)(tile)["image"].permute(1, 2, 0).numpy()
    assert np.abs(image - open_scene(path, info.scaling).read().values).max() < 0.01
    augmented = TileMapper(class_names=["a"], crop_size=33, rotate=True, colour=0.3)(tile)["image"]
    assert augmented.shape == (count, 33, 33) and len(augmented.unique()) > 256


def test_large_objects_are_downscaled_and_the_model_stores_the_scale():
    pixels, labels = make_scene(np.random.default_rng(5), (320, 256))
    labels.corners *= 7
    write_labeled_raster("a", cv2.resize(pixels, None, fx=7, fy=7), labels)
    result = run_fred("train", "data", "--weights", FIXTURE_MODEL, *NO_OP_RUN)
    detector = Detector.load("out")
    assert 0.4 < detector.info.scale < 0.6 and f"resampled by {detector.info.scale}" in result.err

    shutil.rmtree("out")
    result = run_fred("train", "data", "--weights", FIXTURE_MODEL, "data.scale=0.143", *NO_OP_RUN)
    assert result.status == 0
    detections = Detector.load("out")("data/a.tif", score=0.4)
    distances = np.linalg.norm(
        labels.corners.mean(1)[:, None] - detections.corners.mean(1), axis=-1
    )
    assert (distances.min(1) < 20).mean() > 0.9


def test_tiles_are_resampled_to_square_pixels():
    pixels, labels = make_scene(np.random.default_rng(5), (320, 256))
    wide = replace(labels, corners=labels.corners * (2, 1))
    profile = dict(crs="EPSG:4326", transform=from_origin(10, 60, 3e-6, 3e-6))
    write_labeled_raster("a", cv2.resize(pixels, None, fx=2, fy=1), wide, **profile)
    (tile,) = build_cached_tiles(read_dataset("data").samples, ModelInfo(["a"]))
    assert read_pixels(tile).shape[:2] == tile.size[::-1]
    assert compute_corner_error(tile.corners * 320 / tile.size[0], labels.corners) < 1.5


def test_untagged_nodata_border_does_not_set_the_value_range():
    for seed in range(20):
        pixels, labels = make_scene(np.random.default_rng(seed), (96, 96))
        pixels = (pixels + np.random.random(pixels.shape)).astype(np.float32) / 1000
        if seed == 3:
            pixels[:, :30] = -9999
        write_labeled_raster(seed, pixels, labels)
    assert run_fred("train", "data", *NO_OP_RUN).status == 0
    assert 0 < np.min(Detector.load("out").info.scaling.value_range) < 0.1


def get_auto_settings(dataset, *overrides, world_size=1):
    settings = choose_settings(
        dataset, load_config("nano", overrides), torch.device("cpu"), world_size
    )
    return {key.rpartition(".")[2]: value for key, value in settings.items()}


def test_rotation_is_disabled_only_for_oblique_views(scenes):
    def is_rotation_enabled(dataset):
        return get_auto_settings(dataset)["rotate"]

    dataset = read_dataset(scenes)
    assert is_rotation_enabled(dataset)
    for sample in dataset.samples:
        is_vertical = sample.classes != "ship"
        polygon = [[-4, -10], [4, -10], [4, 10], [-4, 10]]
        sample.corners[is_vertical] = sample.corners[is_vertical].mean(1, keepdims=True) + polygon
    assert not is_rotation_enabled(dataset)
    for sample in dataset.samples:
        sample.label_types[sample.classes == "ship"] = LabelType.HBB
    assert is_rotation_enabled(dataset)


def test_crop_size_follows_object_size_and_batch_size_follows_world_size(scenes):
    dataset = read_dataset(scenes)
    small = get_auto_settings(dataset, world_size=3)
    for sample in dataset.samples:
        sample.corners *= 4
    large = get_auto_settings(dataset, world_size=3)
    assert large["crop_size"] > small["crop_size"] and large["tile_overlap"] > small["tile_overlap"]
    assert small["total_batch_size"] % 3 == 0 and large["scale"] == 1


def test_small_objects_are_upscaled_unless_large_ones_would_exceed_the_crop(scenes):
    dataset = read_dataset(scenes)
    for sample in dataset.samples:
        sample.corners /= 4
    assert (
        get_auto_settings(dataset)["scale"] == 2
        and get_auto_settings(dataset, "data.scale=1")["scale"] == 1
    )
    for sample in dataset.samples:
        sample.corners[sample.classes == "plane"] *= 20
    assert get_auto_settings(dataset)["scale"] == 1


def test_fine_tuning_is_longer_for_a_larger_labeled_area(scenes):
    dataset, start = read_dataset(scenes), f"train.init_checkpoint={FIXTURE_MODEL}"
    steps = []
    for side in (1000, 2000):
        for sample in dataset.samples:
            sample.size = side, side
        steps.append(get_auto_settings(dataset, start)["max_iter"])
    assert steps[1] == pytest.approx(2 * steps[0], abs=100)
    assert get_auto_settings(dataset, start)["crop_size"] > get_auto_settings(dataset)["crop_size"]


def test_crop_contains_its_object_and_little_padding():
    corners = np.array([[[2.0, 2], [32, 2], [32, 12], [2, 12]]])  # in the tile's corner
    names = np.array(["a"], object)
    Image.new("RGB", (400, 400), "white").save("white.png")
    tile = Sample("s", Path("white.png"), corners, names, np.zeros(1, int), names, (400, 400))
    mapper = TileMapper(class_names=["a"], crop_size=129, object_crops=1, rotate=True)
    crops = [mapper(tile) for _ in range(30)]
    assert all(crop["instances"].gt_ignored.tolist() == [False] for crop in crops)
    assert np.mean([(crop["image"] == 255).float().mean() for crop in crops]) > 0.7


def test_headings_are_learned_only_for_requested_classes(scenes):
    result = run_fred("train", scenes, "--weights", FIXTURE_MODEL, "--heading", "Ship", *NO_OP_RUN)
    assert result.status == 0
    detections = Detector.load("out")(make_image(), score=0.3)
    assert 0 < (detections.names == "ship").sum() < len(detections)
    assert np.array_equal(np.isfinite(detections.headings), detections.names == "ship")
    assert "names from: plane, ship, vehicle" in run_fred("train", scenes, "--heading", "tank").err


def test_model_stores_the_gsd_range_without_outliers():
    for seed, gsd in enumerate([0.2, 0.2, 0.25, 0.3, 0.3, 2.0, 1e-6]):
        pixels, labels = make_scene(np.random.default_rng(seed), (160, 160))
        write_labeled_raster(seed, pixels, replace(labels, gsd=gsd))
    assert run_fred("train", "data", *NO_OP_RUN).status == 0
    assert Detector.load("out").info.gsd == (0.2, 2.0)


def test_background_crops_show_a_small_labeled_area():
    tile = Sample("a", size=(1024, 1024), area=shapely.box(900, 20, 980, 100))
    mapper = TileMapper(class_names=["ship"], crop_size=129, rotate=True)
    for _ in range(20):
        linear, shift, size = mapper._sample_warp(tile, 129)
        corners = shapely.get_coordinates(tile.area) @ linear.T + shift
        assert shapely.Polygon(corners).intersects(shapely.box(0, 0, *size))
