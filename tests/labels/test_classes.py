"""Parsing, renaming, ignoring and selecting classes."""

import re

import pytest
import shapely
from helpers import run_fred
from label_files import (
    CORNERS,
    FRACTIONS,
    PLANE,
    SHIP,
    SIZE,
    format_geojson,
    read_label_files,
    write_dataset_directory,
)

from fred.labels.dataset import checked, read_dataset
from fred.utils.errors import InputError


@pytest.mark.parametrize(
    ("suffixes", "files", "classes", "difficulty"),
    [
        (["Type 1", "Type 2", "A 320"], {}, ["Type 1", "Type 2", "A 320"], [0, 0, 0]),
        (["Type 1 0", "Type 2 1"], {}, ["Type 1", "Type 2"], [0, 1]),
        (["Type 0", "Type 1"], {"classes.txt": "Type 0\nType 1"}, ["Type 0", "Type 1"], [0, 0]),
        (["ship 0", "ship 1", "ship 2"], {}, ["ship"] * 3, [0, 1, 2]),
        (["ship 1", "ship 2", "small vehicle 2"], {}, ["ship", "ship", "small vehicle"], [1, 2, 2]),
        (["tank 1", "tank 2", "tank 3"], {}, ["tank 1", "tank 2", "tank 3"], [0, 0, 0]),
    ],
)
def test_dota_trailing_number_is_difficulty_or_class_name(suffixes, files, classes, difficulty):
    text = "\n".join(f"{n} 10 50 12 49 30 9 28 {suffix}" for n, suffix in enumerate(suffixes))
    (sample,) = read_label_files({"labels/a.txt": text, **files}).samples
    assert list(sample.classes) == classes and list(sample.difficulty) == difficulty


def test_class_name_may_start_with_hash():
    files = {"classes.txt": "# my classes\n#1 tank\nship\n", "labels/a.txt": f"1 {FRACTIONS}"}
    dataset = read_label_files(files)
    assert dataset.class_names == ["#1 tank", "ship"] and dataset.samples[0].classes[0] == "ship"


def test_class_options_rename_ignore_and_select():
    lines = [SHIP, SHIP.replace("10 10", "11 11").replace("ship", "Boat"), PLANE]
    data = write_dataset_directory(
        {"labels/a.txt": "\n".join([*lines, "0 0 100 0 100 50 0 50 DontCare 0"])}
    )
    options = dict(rename={"boat": "vessel", "ship": "vessel"}, ignore=["dontcare"])
    assert read_dataset(data, **options).class_names == ["plane", "vessel"]
    (sample,) = checked(read_dataset(data, classes=["Vessel"], **options)).samples
    assert list(sample.classes) == ["vessel"] * 2
    on_ship, ignored, on_plane = shapely.contains_xy(sample.area, [30, 80, 75], [20, 20, 70])
    assert on_ship and not ignored and on_plane

    result = run_fred(
        "check", data, "--rename", "boat=ship", "--ignore", "DontCare", "--classes", "ship"
    )
    assert re.search(r"ship +2\n\(all objects\) +2", result.out) and "labeled area" in result.out
    mistyped = run_fred("check", data, "--classes", "ship,plain")
    assert mistyped.status == 1 and "--classes plain: the labels have no such class" in mistyped.out
    assert "OLD=NEW" in run_fred("check", data, "--rename", "boat").err


@pytest.mark.parametrize(
    ("fields", "classes"),
    [
        (dict(name=["", None, "North shed", "", ""], area=[1.5] * 5), ["object"]),
        (dict(name=list("vwxyz")), ["object"]),
        (dict(name=list("xxyxy")), ["x", "y"]),
    ],
)
def test_name_field_is_class_only_if_values_repeat(fields, classes):
    rings = [CORNERS + n for n in range(5)]
    assert (
        read_label_files({"a.geojson": format_geojson(*rings, **fields)}, size=SIZE).class_names
        == classes
    )


def test_class_name_variants_are_unified():
    names = ["Boat", "boat", "boat", "7", "café", "cafe\u0301", "船", "small vehicle"]
    text = "".join(f"{n} 10 50 12 49 30 9 28 {name} 0\n" for n, name in enumerate(names))
    assert read_label_files({"labelTxt/a.txt": text}).class_names == [
        "7",
        "boat",
        "café",
        "small vehicle",
        "船",
    ]
    files = {"labelTxt/a.txt": SHIP.replace("ship", "Boat")}
    assert list(read_label_files(files, class_names=["boat"]).samples[0].classes) == ["boat"]
    with pytest.raises(InputError, match=r"a.txt:1: unknown class 'Boat'; known: car, bus"):
        read_label_files(files, class_names=["car", "bus"])
