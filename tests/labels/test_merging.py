from pathlib import Path

import numpy as np
import shapely
from PIL import Image

from fred.labels.merging import merge_samples, read_datasets
from fred.labels.writing import format_area, format_dota
from fred.structures.sample import Sample

DIAMOND = np.array([[0, -6], [6, 0], [0, 6], [-6, 0]], float)


def make_sample(x_values, left=0, right=200, class_name="ship"):
    centers = np.column_stack([x_values, np.full(len(x_values), 20)])
    classes = np.full(len(centers), class_name, object)
    area = shapely.box(left, 0, right, 40)
    return Sample("a", None, centers[:, None] + DIAMOND, classes, size=(200, 40), area=area)


def get_x_values(sample):
    return sorted(sample.corners[..., 0].mean(1).tolist())


def write_sample(directory, sample, seed=0):
    directory = Path(directory, "images")
    directory.mkdir(parents=True)
    pixels = np.random.default_rng(seed).integers(0, 255, (40, 200, 3), np.uint8)
    Image.fromarray(pixels).save(directory / "a.png")
    (directory / "a.txt").write_text(format_dota(sample))
    (directory / "a.area.geojson").write_text(format_area(sample.area, True))


def test_later_labels_replace_earlier_ones_inside_their_area():
    merged = merge_samples(make_sample([10, 60, 80], 0, 100), make_sample([81, 130], 50, 150))
    assert get_x_values(merged) == [10, 81, 130]
    assert merged.area.equals(shapely.box(0, 0, 150, 40))


def test_object_on_the_area_boundary_is_kept_once():
    merged = merge_samples(make_sample([49, 149]), make_sample([51, 151], 50, 150))
    assert get_x_values(merged) == [51, 149]


def test_images_are_identified_by_content():
    write_sample("first", make_sample([10], 0, 50))
    write_sample("same_image", make_sample([120], 100, 150, "Ship"))
    write_sample("other_image", make_sample([30], class_name="plane"), seed=1)
    dataset = read_datasets(["first", "same_image", "other_image"])
    assert dataset.class_names == ["ship", "plane"]
    assert {s.name: get_x_values(s) for s in dataset.samples} == {"a": [10, 120], "3-a": [30]}
    assert dataset.samples[0].classes.tolist() == ["ship", "ship"]
    renamed = read_datasets(["first", "other_image"], rename={"ship": "boat"})
    assert renamed.class_names == ["boat", "plane"]


def test_labels_of_a_val_image_are_not_trained_on():
    write_sample("first/train", make_sample([10]), seed=1)
    write_sample("first/val", make_sample([10], 0, 50))
    write_sample("second", make_sample([120], 100, 150))
    splits = read_datasets(["first", "second"]).splits
    assert [get_x_values(s) for s in splits["train"] + splits["val"]] == [[10], [10, 120]]
