"""Output directories of FRED 0.1 are read completely, and their files are never replaced."""

import zipfile
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, compute_corner_error
from output_helpers import detect_with_fixture, read_csv, read_files, run_detect, save_image

from fred.outputs.dota import read_task1
from fred.outputs.reading import read_detections
from fred.outputs.records import SceneRecord, save_record
from fred.outputs.store import Store
from fred.structures.sample import Sample

SAMPLES = [Sample("map", Path("in/map.tif")), Sample("plain", Path("in/plain.jpg"))]


@pytest.fixture(autouse=True)
def legacy_files(isolated_environment):
    """The files of out/, which FRED 0.1 wrote for in/map.tif and in/plain.jpg."""
    with zipfile.ZipFile(ROOT / "tests/fixtures/outputs_0.1.zip") as archive:
        archive.extractall()
    return read_files()


def assert_same_detections(actual, expected):
    actual, expected = (boxes[np.argsort(-boxes.scores)] for boxes in (actual, expected))
    assert list(actual.names) == list(expected.names)
    assert actual.scores == pytest.approx(expected.scores, abs=1e-4)
    assert compute_corner_error(actual.corners, expected.corners) < 0.02


@pytest.mark.parametrize("suffix", [None, ".csv", ".geojson", ".gpkg", ".json", ".txt"])
def test_every_format_is_read_with_scores(suffix):
    for name, expected in read_task1(Path("out")).items():
        scenes = read_detections(Path(f"out/{name}{suffix}" if suffix else "out"), SAMPLES)
        assert scenes.keys() == ({name} if suffix else {"map", "plain"})
        assert_same_detections(scenes[name], expected)


@pytest.mark.parametrize("format_name", ["geojson", "csv"])
def test_new_results_get_numbered_names_and_take_priority(detector, legacy_files, format_name):
    for _ in range(2):
        messages = detect_with_fixture("in/map.tif", "--format", format_name, "--score", 0.05)
        assert f"map.{format_name} is kept; the new file is map-2.{format_name}" in messages
    assert read_files().keys() - legacy_files.keys() == {f"map-2.{format_name}"}
    assert legacy_files.items() < read_files().items()
    scenes = read_detections(Path("out"), SAMPLES)
    assert scenes.keys() == {"map", "plain"}
    assert_same_detections(scenes["map"], detector("in/map.tif", score=0.05))
    assert_same_detections(scenes["plain"], read_task1(Path("out"))["plain"])


def test_task1_files_fail_the_command(legacy_files):
    assert "Task1_plane.txt: will not be replaced" in run_detect("in", "--format=dota").err
    assert read_files() == legacy_files


def test_combined_files_omit_legacy_scenes_with_a_warning(legacy_files):
    messages = detect_with_fixture(save_image("new.png"), "--format=table")
    assert "omit 2 scene(s)" in messages and "earlier release" in messages
    assert {row["image"] for row in read_csv("out/detections.csv")} == {"new.png"}
    assert legacy_files.items() < read_files().items()


def test_task1_files_that_release_0_2_adopted_are_backed_up():
    scenes = read_task1(Path("out"))
    with Store(Path("out")) as store:  # 0.2 saved records without a cache key, and file hashes.
        for name, detections in scenes.items():
            save_record(store, name, SceneRecord("", detections, {}))
        for path in list(Path("out").glob("Task1_*")):
            text = path.read_text()
            path.unlink()
            store.write_text(path.name, text)
    assert "omit 2 scene(s)" in detect_with_fixture(save_image("new.png"), "--format=dota")
    assert read_task1(Path("out")).keys() == {"new"}
    assert read_task1(Path("out/.fred/backup")).keys() == scenes.keys()


def test_visualizations_are_not_inputs():
    assert "2 image(s) done" in detect_with_fixture(".", "--resume", "--format=csv")
