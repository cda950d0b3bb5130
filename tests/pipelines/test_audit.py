"""`fred audit` on runs with known errors, reviewed by editing the files as a user's tool would."""

import json
import runpy
import shutil
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import shapely
from catalog_helpers import assert_no_secret, make_item, serve_handler, write_items
from helpers import ROOT, run_fred, write_raster
from output_helpers import UTM, convert_pixels, read_csv, save_polygons, write_zones
from PIL import Image
from rasterio import Affine

from fred.geometry import boxes_to_corners
from fred.imagery.images import open_scene
from fred.imagery.vector_layers import read_features
from fred.inference.detector import Detector
from fred.inference.source_info import build_source_info
from fred.labels.dataset import checked, read_dataset
from fred.labels.merging import read_datasets
from fred.pipelines.audit.estimation import estimate_counts
from fred.pipelines.audit.plan import AuditPlan
from fred.pipelines.audit.sampling import sample_windows
from fred.structures.detections import Detections
from fred.structures.model_info import ModelInfo
from fred.utils.errors import InputError

REVIEWER = SimpleNamespace(**runpy.run_path(str(ROOT / "tools/simulate_review.py")))
SIZE, CLASS_NAMES = (384, 256), ["ship", "plane"]
GEOPACKAGE = Path("audit/windows.gpkg")


def make_boxes(centers):
    return boxes_to_corners(np.column_stack([centers, np.tile([16, 6, 30], (len(centers), 1))]))


# 96 positions, of which many are within a box's length of a window's boundary.
POSITIONS = np.mgrid[16:384:32, 16:256:32].reshape(2, -1).T
POSITIONS = POSITIONS + np.random.default_rng(0).uniform(-1, 1, POSITIONS.shape) + (12, 0)
IS_SHIP, IS_DETECTED = np.arange(96) % 4 > 0, np.arange(96) % 3 > 0  # 72 ships, 64 detections
SHIPS = make_boxes(POSITIONS[IS_SHIP])


class StubDetector(Detector):
    """Detects a ship at each of `POSITIONS[IS_DETECTED]` on the grid `UTM`."""

    def __call__(self, scene, aoi=None, **options):
        centers = POSITIONS[IS_DETECTED]
        if scene.georeference:
            points = np.column_stack(UTM["transform"] * centers.T)
            centers = scene.georeference.to_pixels(points, UTM["crs"])
        centers = centers[((centers > 0) & (centers < scene.size)).all(1)]
        scores, labels = np.full(len(centers), 0.6), np.zeros(len(centers), int)
        info = build_source_info(scene, None)
        return Detections(make_boxes(centers), scores, labels, CLASS_NAMES, source_info=info)

    def check(self, **options):
        pass


def detect(*args, status=0):
    backend = mock.Mock(info=ModelInfo(CLASS_NAMES), precision="fp32", device="cpu", threads=1)
    with mock.patch.object(Detector, "load", lambda *_: StubDetector(backend)):
        result = run_fred("detect", *args, "--output=out", "--scales=1", "--format=csv")
    assert result.status == status, result.err


def save_raster(name="a.tif", left=0, right=SIZE[0], **profile):
    pixels = np.random.default_rng(0).integers(1, 255, (*SIZE[::-1], 3), np.uint8)[:, left:right]
    Path(name).parent.mkdir(exist_ok=True)
    if name.endswith(".png"):
        Image.fromarray(pixels).save(name)
        return name
    transform = UTM["transform"] * Affine.translation(left, 0)
    return write_raster(name, pixels, crs=UTM["crs"], transform=transform, **profile)


def review_geopackage(in_pixels=False):
    shapes = shapely.polygons(SHIPS)
    shapes = shapely.polygons(SHIPS * (1, -1)) if in_pixels else convert_pixels(shapes, UTM["crs"])
    write_zones("truth.geojson", shapes, [{"class": "ship"}] * len(shapes))
    REVIEWER.review_geopackage(GEOPACKAGE, Path("truth.geojson"))


def edit_layer(name, edit):
    crs, shapes, columns = read_features(str(GEOPACKAGE), name)
    REVIEWER.replace_layer(GEOPACKAGE, name, *edit(shapes, columns), crs)


def mark_windows(numbers):
    edit_layer("windows", lambda s, c: (s, c | {"reviewed": np.isin(c["number"], numbers)}))


def review_images(mark):
    """Correct each image. Its position in the scene comes from its pixels."""
    scene = np.asarray(Image.open("a.png"))
    for path in Path("audit/windows").glob("*.json"):
        document, pixels = (
            json.loads(path.read_text()),
            np.asarray(Image.open(path.with_suffix(".png"))),
        )
        y, x = np.array(pixels.shape[:2]) // 2
        origin = np.argwhere((scene == pixels[y, x]).all(2))[0, ::-1] - (x, y)
        ships = shapely.polygons(SHIPS - origin)
        shapes = [
            shape
            for shape in document["shapes"]
            if shapely.contains_xy(ships, *np.mean(shape["points"], 0)).any()
        ]
        shapes += [
            dict(label="Ship", shape_type="point", points=[point.tolist()])
            for point in POSITIONS[IS_SHIP & ~IS_DETECTED] - origin
            if (point > 0).all() and (point < pixels.shape[1::-1]).all()
        ]
        path.write_text(json.dumps(document | mark | {"shapes": shapes}))


def get_total(**options):
    row = estimate_counts("audit", **options).totals["ship"]
    return [row[key] for key in ("detected", "estimate", "low", "high")]


def assert_dataset_has_all_ships():
    [sample] = checked(read_dataset("audit")).samples
    distances = np.linalg.norm(sample.corners.mean(1)[:, None] - POSITIONS[IS_SHIP], axis=-1)
    assert sorted(distances.argmin(1)) == list(range(72)) and distances.min(1).max() < 2
    assert np.count_nonzero(sample.is_unsized) == np.count_nonzero(IS_SHIP & ~IS_DETECTED)


@pytest.fixture
def partial_audit():
    """An audit of 12 out of 24 windows, which nobody has reviewed."""
    detect(save_raster("data/a.tif"))
    sample_windows("out", windows=12)


def test_full_review_gives_exact_counts_by_zone():
    halves = shapely.box([0, 200, 900], 0, [200, 384, 990], 256)
    save_polygons("zones.geojson", halves, ["=West", "East", "Elsewhere"])
    detect(save_raster(), "--zones", "zones.geojson")
    result = run_fred("audit", "sample", "out", "--fraction", 1)
    assert "Sampled 24 of 24 windows of about 64 px, with 64 of 64 detections" in result.err
    review_geopackage()
    result = run_fred("audit", "estimate", "audit")
    assert "total ship 64 72 72 to 72 24" in " ".join(result.out.split())
    assert "warning" not in result.err
    rows = [row for row in read_csv("audit/estimates.csv") if row["class"] == "ship"]
    assert [(r["zone"], r["estimate"], r["low"], r["high"]) for r in rows] == [
        ("", "72", "72", "72"),
        ("'=West", "36", "36", "36"),
        ("East", "36", "36", "36"),
        ("Elsewhere", "", "", ""),
    ]
    assert [r["detected"] for r in rows[1:3]] == [r["ship"] for r in read_csv("out/zones.csv")[:2]]
    assert_dataset_has_all_ships()


@pytest.mark.parametrize("mark", [{"checked": True}, {"flags": {"reviewed": True}}])
def test_review_of_images_counts_each_object_once(mark):
    detect(save_raster("a.png"))
    sample_windows("out", fraction=1)
    review_images(mark)
    assert get_total() == [64, 72, 72, 72]
    assert_dataset_has_all_ships()


def test_geopackage_of_an_image_without_georeference():
    detect(save_raster("a.png"))
    sample_windows("out", fraction=1, format="gpkg")
    review_geopackage(in_pixels=True)
    assert get_total() == [64, 72, 72, 72]


@pytest.mark.parametrize("options", [[], ["--merge"]])
def test_overlapping_rasters_are_counted_once(options):
    detect(save_raster("a.tif", right=256), save_raster("b.tif", left=128), *options)
    sample_windows("out", fraction=1, window_size=128)
    review_geopackage()
    assert get_total() == [64, 72, 72, 72]
    centers = []
    with open_scene(save_raster("full.tif")) as full_scene:
        pixels = full_scene.read_rgb()
    for sample in checked(read_dataset("audit")).samples:
        with open_scene(sample.image) as scene:
            x, y = np.round(~UTM["transform"] * scene.georeference.transform * (0, 0)).astype(int)
            assert (scene.read_rgb() == pixels[y:, x:][: scene.size[1], : scene.size[0]]).all()
        centers += list(sample.corners.mean(1) + (x, y))
    distances = np.linalg.norm(np.array(centers)[:, None] - POSITIONS[IS_SHIP], axis=-1)
    assert distances.min(0).max() < 2 and distances.min(1).max() < 2


def test_detected_total_of_overlapping_rasters_is_that_of_zone_counts():
    save_polygons("zones.geojson", [shapely.box(-9, -9, 400, 300)], ["all"])
    detect(save_raster("a.tif", right=256))
    with mock.patch.dict(
        globals(), IS_DETECTED=np.arange(96) % 3 < 2
    ):  # Each has boxes of its own.
        detect(save_raster("b.tif", left=128), "--zones", "zones.geojson")
    plan = AuditPlan.load(sample_windows("out"))
    assert len(plan.labels) == int(read_csv("out/zones.csv")[0]["ship"]) > 64


def test_dates_are_audited_separately():
    with open_scene(save_raster()) as scene:
        bands = {
            name: {"href": str(write_raster(f"{name}.tif", scene.read_rgb()[..., n], **UTM))}
            for n, name in enumerate(["red", "green", "blue"])
        }
    times = "2026-05-01T10:00:00Z", "2026-06-01T10:00:00Z"
    items = [make_item(time[:7], "", time, assets=bands) for time in times]
    detect(write_items("items.json", items), "--asset", "red,green,blue")
    with pytest.raises(InputError, match="--date must be one of 2026-05-01, 2026-06-01"):
        sample_windows("out")
    plan = AuditPlan.load(sample_windows("out", date="2026-06-01", windows=5))
    assert [grid.footprint.name for grid in plan.grids] == ["2026-06"] and len(plan.labels) == 64
    mark_windows([1])
    estimate_counts("audit")
    assert len(checked(read_dataset("audit")).samples) == 1


def test_signed_url_is_passed_again_and_not_stored(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    save_raster("private.tif")
    with serve_handler() as root:
        detect(url := f"{root}/private.tif?sig=SECRET")
        result = run_fred("audit", "sample", "out")
        assert result.status == 1 and "pass its URL with --url" in result.err
        result = run_fred("audit", "sample", "out", "--url", url, "--windows", 5)
    assert result.status == 0
    assert_no_secret(result.err, directory="audit")


def test_failed_scenes_are_reported():
    Path("b.tif").write_bytes(b"II*\0")
    detect(save_raster(), "b.tif", status=1)
    result = run_fred("audit", "sample", "out", "--format", "labelme", "--windows", 1)
    assert "not in the audit (its detection failed or did not finish): b" in result.err


def test_windows_cover_only_the_searched_pixels():
    pixels = np.random.default_rng(0).integers(1, 255, (*SIZE[::-1], 3), np.uint8)
    pixels[:, 300:] = 0
    save_polygons("aoi.geojson", [shapely.box(100, 0, 384, 256)], ["aoi"])
    detect(write_raster("a.tif", pixels, nodata=0, **UTM), "--aoi", "aoi.geojson")
    with pytest.raises(InputError, match="was detected with --aoi; pass the same layer"):
        sample_windows("out")
    plan = AuditPlan.load(sample_windows("out", fraction=1, aoi="aoi.geojson"))
    assert sum(window.shape.area for window in plan.windows) == pytest.approx(200 * 256, rel=1e-3)


def test_unreviewed_audit_gives_no_estimate_and_no_labels(partial_audit):
    result = run_fred("audit", "estimate", "audit")
    assert result.status == 1 and "none of its 12 windows is marked as reviewed" in result.err
    with pytest.raises(InputError, match="has no reviewed labels"):
        read_dataset("audit")


def test_only_marked_windows_are_used(partial_audit):
    review_geopackage()
    full_interval = get_total()[2:]
    mark_windows([1, 2, 4, 5, 6, 7, 12])
    result = run_fred("audit", "estimate", "audit", "--json")
    assert "1 window(s) skipped, which widens the intervals: 3" in result.err
    assert "1 window(s) reviewed out of order, used only for training: 12" in result.err
    assert "edited but not marked as reviewed" in result.err
    estimates = json.loads(result.out)
    row = estimates["rows"][0]
    assert (row["windows"], estimates["skipped_numbers"]) == (6, [3, 8])
    assert row["low"] < full_interval[0] <= 72 <= full_interval[1] < row["high"]
    windows = AuditPlan.load(Path("audit")).windows
    area = read_dataset("audit").samples[0].area
    assert [w.number for w in windows if area.contains(w.shape.centroid)] == [1, 2, 4, 5, 6, 7, 12]

    mark_windows([1, 2])
    assert get_total() == [64, None, None, None]


def test_zone_with_few_windows_has_no_estimate(partial_audit):
    review_geopackage()
    zones = [shapely.box(0, 0, 384, 256), shapely.box(0, 0, 384, 30)]
    rows = estimate_counts("audit", zones=save_polygons("z.geojson", zones, "ab")).rows
    total, full, strip = (row for row in rows if row["class"] == "ship")
    assert full == total | {"zone": "a"}
    assert strip["windows"] < 5 and strip["estimate"] is None and strip["detected"] == 8


def test_point_classes(partial_audit):
    review_geopackage()
    expected = get_total()
    for name, message in ("shp", "unknown class 'shp'"), (None, "has no class"):
        edit_layer("missed", lambda s, _, name=name: (s, {"class": np.full(len(s), name, object)}))
        with pytest.raises(InputError, match=f"layer missed, feature .*{message}"):
            get_total()
    # With one class, points need none. Those on a box are not counted again.
    shutil.rmtree("audit")
    sample_windows("out", windows=12, classes=["Ship"])
    review_geopackage()
    points = convert_pixels(shapely.points(POSITIONS[IS_SHIP]), UTM["crs"])
    edit_layer("missed", lambda *_: (points, {"class": np.full(len(points), None)}))
    assert get_total()[1] == pytest.approx(expected[1], abs=1)
    assert read_dataset("audit", class_names=CLASS_NAMES).samples[0].unlabeled_classes == ("plane",)


def test_reviewed_windows_merge_with_the_first_labels(partial_audit):
    area = shapely.box(0, 0, 150, 256)
    points = shapely.points(POSITIONS[IS_SHIP & (POSITIONS[:, 0] < 150)])
    write_zones("data/a.geojson", convert_pixels(points), [{"class": "ship"}] * len(points))
    save_polygons("data/area.geojson", [area], ["area"])
    review_geopackage()
    estimate_counts("audit")
    [sample] = read_datasets(["data", "audit"]).samples
    area |= shapely.union_all([window.shape for window in AuditPlan.load(Path("audit")).windows])
    assert sample.area.symmetric_difference(area).area < 0.01 * area.area
    is_inside = shapely.contains_xy(area, sample.corners.mean(1))
    assert is_inside.sum() == shapely.contains_xy(area, POSITIONS[IS_SHIP]).sum()


def test_estimate_does_not_need_the_run_or_its_images(partial_audit):
    review_geopackage()
    expected = get_total()
    shutil.rmtree("out"), shutil.rmtree("data")
    result = run_fred("audit", "estimate", "audit")
    assert "was moved or changed" in result.err and get_total() == expected


def test_sample_depends_on_the_seed_and_the_detections(partial_audit):
    def draw_windows(**options):
        return AuditPlan.load(sample_windows("out", windows=12, **options)).sample.indices.tolist()

    first = AuditPlan.load(Path("audit")).sample.indices.tolist()
    assert draw_windows() == first != draw_windows(seed=1)
    with mock.patch.dict(globals(), IS_DETECTED=IS_DETECTED | (np.arange(96) == 0)):
        detect("data/a.tif")
    assert len(set(draw_windows()[:6]) & set(first[:6])) < 5


def test_invalid_arguments(partial_audit):
    messages = {
        "sample data": "holds no results of `fred detect`",
        "sample out --output audit": "is not an empty directory",
        "sample out --windows 0": "windows must be from 1 to 10,000, got 0",
        "sample out --fraction 20": "fraction must be above 0 and at most 1, got 20",
        "sample out --classes car": "the run has no class 'car'; it has ship, plane",
        "estimate out": "has no audit.json",
    }
    for args, message in messages.items():
        result = run_fred("audit", *args.split())
        assert result.status == 1 and message in result.err


def test_changed_input_is_not_audited(partial_audit):
    save_raster("data/a.tif", right=200)
    result = run_fred("audit", "sample", "out")
    assert result.status == 1 and "its input has changed" in result.err
