"""The held-out val split shares no pixel or object with train, and fingerprints identify it."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import shapely
from helpers import FIXTURE_MODEL, QUICK_OVERRIDES, run_fred, write_raster
from rasterio.transform import from_origin

from fred.data.synthetic import make_scene
from fred.labels.dataset import Dataset, read_dataset
from fred.labels.fingerprints import (
    TRAINED_DIFFICULTY,
    compute_fingerprint,
    compute_fingerprints,
    exclude_training_samples,
)
from fred.labels.holdout import hold_out_validation
from fred.labels.report import Report
from fred.labels.writing import format_dota
from fred.structures.sample import Sample


def make_sample(name, centers, classes, size=(1000, 1000), side=20, area=None):
    corners = (
        np.reshape(centers, (-1, 1, 2)) + np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]]) * side / 2
    )
    names, locations = np.array(classes, object), np.arange(len(classes)).astype(object)
    return Sample(name, None, corners, names, np.zeros(len(names), int), locations, size, area=area)


def hold_out(samples):
    return hold_out_validation(
        Dataset(["a", "b"], {"train": samples}, "DOTA", Report()), 0.2
    ).splits


def select_scored(sample):
    return sample.select(sample.difficulty != TRAINED_DIFFICULTY)


def write_georeferenced_sample(name, pixels, labels, left=0, width=None):
    """Write the columns of a scene from `left` on as a GeoTIFF, with the objects centered there."""
    right = left + (width or pixels.shape[1])
    x = labels.corners.mean(1)[:, 0]
    visible = labels.select((left <= x) & (x < right))
    for directory in ("images", "labelTxt"):
        Path("data", directory).mkdir(parents=True, exist_ok=True)
    affine = from_origin(500_000 + left / 2, 5e6, 0.5, 0.5)
    write_raster(
        f"data/images/{name}.tif", pixels[:, left:right], crs="EPSG:32633", transform=affine
    )
    text = format_dota(replace(visible, corners=visible.corners - (left, 0)))
    Path(f"data/labelTxt/{name}.txt").write_text(text)


@pytest.fixture(scope="module")
def scene():
    return make_scene(np.random.default_rng(3), (640, 400))


def test_entire_scenes_are_held_out_if_there_are_enough():
    names = [f"P{scene}__1__{x}___0" for scene in range(10) for x in (0, 824, 1648)]
    tiles = [make_sample(n, [(50, 50)], ["b" if n == names[0] else "a"]) for n in names]
    train, val = ({s.name[:2] for s in samples} for samples in hold_out(tiles).values())
    assert (len(train), len(val)) == (8, 2) and not train & val
    assert "P0" in train  # it has the only object of its class


def test_no_holdout_from_tiles_of_one_scene_or_too_few_objects():
    centers = np.random.uniform(0, 1000, (40, 2))
    tiles = [make_sample(f"P__1__{x}___0", centers, ["a"] * 40) for x in (0, 824)]
    assert (
        list(hold_out(tiles))
        == list(hold_out([make_sample("P", centers[:4], ["a"] * 4)]))
        == ["train"]
    )


@pytest.mark.parametrize(
    ("count", "extent", "area"),
    [
        (400, 1000, None),  # so crowded that objects overlap
        (40, 1000, None),
        (60, 300, shapely.box(0, 0, 300, 300)),
        (60, 300, None),  # the rest is background
        (90, 1000, shapely.box(0, 0, 1000, 1000) - shapely.box(400, 400, 600, 600)),
    ],
)
def test_blocks_of_one_raster_share_no_pixel_or_object(count, extent, area):
    centers = np.random.uniform(10, extent - 10, (count, 2))
    centers = centers[shapely.contains_xy(area, centers)] if area else centers
    sample = make_sample("P", centers, ["b"] + ["a"] * (len(centers) - 1), area=area)
    (train,), (val,) = hold_out([sample]).values()
    assert (train.area & val.area).area < 1e-6
    assert (train.area | val.area).area == pytest.approx(area.area if area else 1e6, rel=1e-4)
    assert not shapely.intersects(train.area, shapely.polygons(select_scored(val).corners)).any()
    assert sorted([*train.source_locations, *select_scored(val).source_locations]) == list(
        sample.source_locations
    )
    assert (
        0.12 < len(select_scored(val).source_locations) / len(centers) < 0.28
        and "b" in train.classes
    )
    assert 0.1 < val.area.area / (area.area if area else 1e6) < 0.35
    assert hold_out([sample])["val"][0].area == val.area


def test_overlapping_rasters_do_not_leak_val_into_train(scene):
    write_georeferenced_sample("west", *scene, 0, 480)
    write_georeferenced_sample("east", *scene, 160, 480)
    train, val = hold_out_validation(read_dataset("data"), 0.2).splits.values()

    def to_scene_coordinates(sample, shape):
        return shapely.affinity.translate(shape, 160 if sample.name == "east" else 0)

    train_region = shapely.union_all([to_scene_coordinates(s, s.area) for s in train])
    val_region = shapely.union_all([to_scene_coordinates(s, s.area) for s in val])
    assert (val_region & shapely.box(160, 0, 480, 400)).area > 5000  # some lies in the overlap
    assert (train_region & val_region).area < 1


def test_fingerprints_exclude_trained_area_of_renamed_image(scene):
    write_georeferenced_sample("a", *scene)
    (sample,) = read_dataset("data").samples
    records = compute_fingerprints([replace(sample, area=shapely.box(0, 0, 300, 400))])
    copy = replace(sample, image=Path(shutil.copy(sample.image, "renamed.tif")))
    (remainder,) = exclude_training_samples([copy], records)
    assert remainder.area.equals(shapely.box(300, 0, 640, 400))
    assert set(select_scored(remainder).source_locations) == set(
        sample.source_locations[sample.corners[..., 0].min(1) > 300]
    )
    # Older models store fingerprints without an area.
    assert not exclude_training_samples([copy], [*records, compute_fingerprint(sample.image)])
    other = compute_fingerprints([replace(sample, area=shapely.box(300, 0, 640, 400))])
    assert not exclude_training_samples([copy], [*records, *other])


@pytest.mark.torch
def test_training_on_one_raster_yields_scores_and_thresholds(scene):
    write_georeferenced_sample("a", *scene)
    options = ["--weights", FIXTURE_MODEL, "--output", "run", *QUICK_OVERRIDES, "train.max_iter=2"]
    trained = run_fred("train", "data", *options)
    assert trained.status == 0, trained.err
    first = json.loads(Path("run/scores.json").read_text())
    assert 0.1 < first["objects"] / len(scene[1].classes) < 0.3
    assert first["AP50_interval"][0] < first["AP50"] <= first["AP50_interval"][1] + 1e-9
    assert Path("run/review.gpkg").exists()

    result = run_fred("evaluate", "data", "--weights", "run", "--json")
    second = json.loads(result.out)
    assert "too high" not in trained.err + result.err and second["objects"] == first["objects"]
    for name, row in first["per_class"].items():
        assert second["per_class"][name]["threshold"] == row["threshold"] != 0.3
    assert all("chosen on these images" in " ".join(s["notes"]) for s in (first, second))
