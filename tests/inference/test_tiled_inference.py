"""Inference on full scenes: tiling, merging, scales and ground sample distance."""

import logging
from dataclasses import replace

import cv2
import numpy as np
import pytest
import shapely
from helpers import (
    FIXTURE_MODEL,
    compute_corner_error,
    compute_match_fraction,
    compute_shapely_iou,
    make_image,
    write_raster,
)
from rasterio.transform import from_origin
from scene_helpers import BlobBackend, run_detect_command, save_model_with

from fred.evaluation.average_precision import score_detections
from fred.evaluation.rotation import count_matches
from fred.evaluation.runner import detect_in_samples
from fred.geometry import boxes_to_corners, compute_enclosing_corners, compute_side_normals
from fred.imagery.resolution import compute_working_size
from fred.inference.detector import Detector
from fred.inference.merge import merge_tiles
from fred.inference.tiles import Tile, plan_tiles
from fred.labels.dataset import read_dataset
from fred.structures.detections import Detections
from fred.structures.headings import to_directions
from fred.utils.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")


def make_corners(*rows):
    return boxes_to_corners(np.array(rows, float))


def simulate_tile_detections(corners, size):
    """Yield each tile with the detections of a perfect detector that sees only that tile."""
    for tile in plan_tiles(size, [1], 512, 128, 32):
        parts = shapely.intersection(shapely.polygons(corners), shapely.box(*tile.window))
        visible = compute_enclosing_corners(parts[shapely.area(parts) > 4]) - tile.window[:2]
        count = len(visible)
        scores = np.random.uniform(0.5, 1, count)
        yield tile, Detections(visible, scores, np.zeros(count, int), ["a"])


@pytest.mark.parametrize("length", [20, 120, 400, 900])
def test_object_on_a_seam_gets_one_complete_box(length):
    for _ in range(40):
        center, angle = np.random.uniform(480, 1020, 2), np.random.uniform(0, 180)
        gt_corners = make_corners([*center, length, max(length / 8, 8), angle])
        detections = merge_tiles(
            list(simulate_tile_detections(gt_corners, (1500, 1501))), ["a"], 0.3
        )
        assert compute_corner_error(detections.corners, gt_corners) < 0.01


def test_nms_keeps_parallel_ships_and_agnostic_nms_keeps_one_class():
    corners = make_corners((100, 100, 100, 8, 45), (108, 108, 100, 8, 45), (100, 100, 8, 100, 135))
    boxes = Detections(corners, np.array([0.8, 0.75, 0.7]), np.array([0, 0, 1]), ["car", "truck"])
    parts = [(Tile.from_size((200, 200)), boxes)] * 2  # as if detected in two tiles
    detections = merge_tiles(parts, ["car", "truck"], 0.1)
    assert list(detections.names) == ["car", "car", "truck"]
    assert np.allclose(detections.corners[0], detections.corners[2])  # one canonical form
    assert list(merge_tiles(parts, ["car", "truck"], 0.1, agnostic=True).names) == ["car", "car"]


@pytest.mark.parametrize(("size", "scales"), [((900, 611), [1]), ((777, 650), [0.8, 1.25])])
def test_tiled_inference_is_equivariant(detector, size, scales):
    image = make_image(size)
    options = dict(tile_size=256, scales=scales, score=0.1)
    match_count, total = count_matches(
        detector(image, **options), detector(np.rot90(image), **options), size, 90, max_distance=0.5
    )
    assert total >= 100 and match_count >= 0.99 * total


def test_tiled_inference_matches_single_pass(detector):
    image = make_image((900, 611))
    tiled = detector(image, tile_size=384, overlap=128)
    assert compute_match_fraction(tiled, detector(image, tile_size=1024), 0.5, 0.05) > 0.97


def test_real_scenes_are_equivariant_and_keep_their_ap_when_tiled(bundled_detector, real_data):
    dataset = read_dataset(real_data / "dota-scenes")
    samples = [sample for sample in dataset.samples if sample.name in ("P0056", "P1888")]
    results = [
        detect_in_samples(bundled_detector, samples, **options)[1]
        for options in (dict(tile_size=512), dict(tile_size=512, degrees=90), dict(tile_size=4096))
    ]
    tiled, rotated, untiled = results
    match_count, total = np.sum(
        [
            count_matches(tiled[s.name], rotated[s.name], s.size, 90, max_distance=0.5)
            for s in samples
        ],
        0,
    )
    assert total >= 100 and match_count >= 0.99 * total
    first, second = (
        score_detections(samples, detections, dataset.class_names).means["AP50"]
        for detections in (tiled, untiled)
    )
    assert first > 30 and first == pytest.approx(second, abs=1)


def test_score_and_class_filters(detector):
    image = make_image()
    unfiltered = detector(image, score=0.05)
    assert (np.diff(unfiltered.scores) <= 0).all()
    expected = unfiltered[unfiltered.scores > 0.5]
    assert compute_match_fraction(detector(image, score=0.5), expected) == 1
    ships = detector(image, score=0.05, classes=["Ship"])
    assert len(ships) == (unfiltered.names == "ship").sum() > 0
    with pytest.raises(InputError, match="no class 'tank'; it has plane, ship, vehicle"):
        detector(image, classes=["tank"])


def test_raster_outside_gsd_range_is_resampled(detector, monkeypatch, caplog):
    monkeypatch.setattr(detector, "info", replace(detector.info, gsd=(0.6, 0.6)))
    monkeypatch.setattr(logging.getLogger("fred"), "propagate", True)
    caplog.set_level(logging.INFO, "fred")
    image = make_image()
    expected = detector(image, score=0.5)
    expected.corners *= 3
    upscaled = cv2.resize(image, None, fx=3, fy=3, interpolation=cv2.INTER_CUBIC)
    path = write_raster(
        "a.tif", upscaled, crs="EPSG:32633", transform=from_origin(5e5, 5e6, 0.2, 0.2)
    )
    assert compute_match_fraction(detector(path, score=0.5), expected, 6, 1) > 0.8
    assert "factor of 0.333" in caplog.text
    assert compute_match_fraction(detector(upscaled, gsd=0.2, score=0.5), expected, 6, 1) > 0.8
    assert (
        compute_match_fraction(
            detector(path, gsd=0.7, score=0.05), detector(upscaled, score=0.05, scales=[1])
        )
        == 1
    )


@pytest.mark.torch
def test_bf16_is_exactly_equivariant_and_close_to_fp32(detector):
    bf16_detector, size = Detector.load(FIXTURE_MODEL, "cpu", "bf16"), (520, 251)
    image = make_image(size)
    original = bf16_detector(image, tile_size=384)
    for rotation_count in (1, 2, 3):
        rotated = bf16_detector(np.rot90(image, rotation_count), tile_size=384)
        match_count, total = count_matches(
            original, rotated, size, 90 * rotation_count, max_distance=0.01, score=0
        )
        assert match_count == total
    assert compute_match_fraction(original, detector(image, tile_size=384), 2, 0.05) > 0.85


@pytest.mark.parametrize(
    ("gsd", "aspect", "scale", "size"),
    [
        (None, 1, 1, (600, 400)),
        (0.9, 1.007, 1, (600, 400)),  # within the range, on Web Mercator's almost square pixels
        (0.13, 1, 1, (300, 200)),  # to 1.3 times the finest resolution
        (2, 1, 0.5, (600, 400)),
        (0.5, 0.25, 1, (600, 1600)),
        (0.13, 2, 1, (600, 200)),
        (8, 1, 1, (2400, 1600)),
        (30, 1, 1, (600, 400)),  # too coarse for upscaling to help
    ],
)
def test_working_size_depends_on_gsd_aspect_and_scale(gsd, aspect, scale, size):
    assert compute_working_size((600, 400), gsd, aspect, (0.2, 1.0), scale) == size


@pytest.mark.torch
def test_model_scale_and_thresholds_are_applied(detector):
    image = make_image()
    write_raster("a.tif", image.repeat(2, 0).repeat(2, 1))
    expected = detector("a.tif", scales=[0.5], score=0.3)
    threshold = float(np.median(expected.scores[expected.names == "vehicle"])) + 1e-3
    weights = save_model_with(scale=0.5, thresholds={"vehicle": threshold})
    kept = expected[(expected.names != "vehicle") | (expected.scores >= threshold)]
    assert len(kept) < len(expected)
    for options, boxes in (([], kept), (["--score", 0.3], expected)):
        actual = run_detect_command("a.tif", *options, weights=weights)[0]["a"]
        assert compute_match_fraction(actual, boxes) == 1


def test_cross_class_suppression_keeps_nested_objects():
    names = ["car", "truck", "track", "pitch"]
    corners = make_corners(
        (30, 30, 20, 9, 10), (30, 30, 21, 9, 12), (99, 99, 90, 50, 0), (99, 99, 65, 38, 0)
    )
    detections = Detections(corners, np.array([0.9, 0.8, 0.7, 0.6]), np.arange(4), names)
    backend = BlobBackend()
    backend.info, backend._detect_blobs = (
        replace(backend.info, class_names=names),
        lambda _: detections,
    )
    detector, image = Detector(backend), np.zeros((200, 200), np.uint8)
    assert list(detector(image).names) == ["car", "track", "pitch"]
    assert list(detector(image, every_class=True).names) == names
    assert list(detector(image, agnostic_nms=True).names) == ["car", "track"]
    assert list(detector(image, classes=["truck", "pitch"]).names) == ["pitch"]


def test_detect_command_suppresses_cross_class_duplicates(detector):
    def count_duplicates(detections):
        pairs = np.triu_indices(len(detections), 1)
        return (compute_shapely_iou(*(detections.corners[index] for index in pairs)) > 0.7).sum()

    write_raster("a.tif", make_image())
    assert count_duplicates(detector("a.tif", score=0.05, every_class=True))
    assert not count_duplicates(run_detect_command("a.tif", "--score", 0.05)[0]["a"])


def draw_bar(size, box, stretch=1):
    """Draw a bright box with a marked front, stretched horizontally by `stretch`."""
    image, corners = np.zeros((size[1], size[0] * stretch, 3), np.uint8), make_corners(box)[0]
    tip = np.concatenate([corners[1:3], corners[[2, 1]] * 0.9 + corners[[3, 0]] * 0.1])
    for shape, color in ((corners, (255, 0, 0)), (tip, (255, 255, 0))):
        cv2.fillPoly(image, [np.round(shape * (stretch, 1) - 0.5).astype(np.int32)], color)
    return image, corners * (stretch, 1)


@pytest.mark.parametrize("stretch", [1, 2])
@pytest.mark.parametrize("degrees", [20, 125, 215, 300])
def test_heading_is_preserved_by_stitching_and_resampling(stretch, degrees):
    image, corners = draw_bar((600, 600), (300, 300, 480, 30, degrees), stretch)
    transform = from_origin(5e5, 5e6, 1 / stretch, 1)
    path = write_raster("a.tif", image, crs="EPSG:32633", transform=transform)
    detections = Detector(BlobBackend(heading_classes=("blob",)))(path, scales=[0.9])
    assert (
        compute_corner_error(detections.corners, corners[None]) < 4 and "row" in detections.columns
    )
    (direction,), forward = to_directions(detections.headings), corners[1] - corners[0]
    assert direction @ forward > 0.999 * np.linalg.norm(forward)
    assert (compute_side_normals(detections.corners)[0] @ direction).max() > 1 - 1e-6
    first, second = np.diff(detections.corners[0, :3], axis=0)
    assert np.linalg.norm(first) > np.linalg.norm(second) and np.linalg.det([first, second]) > 0


def test_aoi_reads_only_nearby_tiles_and_completes_long_objects():
    image, corners = draw_bar((2000, 2000), (1000, 1000, 900, 20, 5))
    image[100:120, 100:140] = 255
    detector = Detector(BlobBackend(heading_classes=("blob",)))
    detections = detector(image, aoi=shapely.Point(1000, 1000).buffer(20))
    assert compute_corner_error(detections.corners, corners[None]) < 3
    assert len(detector.backend.shapes) <= len(plan_tiles((2000, 2000), [1], 256, 64, 32)) / 6
    empty = detector(image, aoi=shapely.box(-90, -90, -80, -80))
    assert not len(empty) and "heading" in empty.columns
    with pytest.raises(InputError, match="length filters require --gsd"):
        detector(image, min_length=5)
    assert len(detector(image[:200, :200], min_length=5, max_length=25, gsd=0.5)) == 1
