"""The combined files of an output directory all describe the same, current scenes."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from collections import Counter
from pathlib import Path

import pytest
import shapely
from helpers import ROOT, make_image
from output_helpers import (
    detect_with_fixture,
    read_csv,
    read_files,
    run_detect,
    save_crop,
    save_image,
    save_polygons,
)

from fred.imagery.scene import Scene
from fred.outputs.dota import read_task1
from fred.pipelines.batch import FORMATS
from fred.pipelines.combined_files import CombinedFiles

COMBINED_OPTIONS = "--format=table", "--format=dota", "--zones=z.geojson"
CLASSES = ["plane", "ship", "vehicle", "water-tank"]
FORMAT_2_MTIME = 1_700_000_000

# Serves the file that the parameter `id` names, with the ETag in the file "etag".
SERVER = """
import http.server, pathlib, urllib.parse
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        url = urllib.parse.urlsplit(self.path)
        query = dict(urllib.parse.parse_qsl(url.query))
        if url.path != "/scene.tif" or not query.get("sig", "").startswith("SECRET"):
            return self.send_error(403)
        data = pathlib.Path(query["id"] + ".tif").read_bytes()
        first, last = self.headers.get("Range", f"bytes=0-{len(data)}")[6:].split("-")
        part = data[int(first) : int(last) + 1]
        self.send_response(206 if "Range" in self.headers else 200)
        self.send_header("Content-Range", f"bytes {first}-{int(first) + len(part) - 1}/{len(data)}")
        self.send_header("Content-Length", len(part))
        self.send_header("ETag", pathlib.Path("etag").read_text())
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(part)
    do_HEAD = do_GET
server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
print(server.server_port, flush=True)
server.serve_forever()"""


@pytest.fixture(autouse=True)
def rasters(isolated_environment):
    """Write a.tif, b.tif and c.tif, which are disjoint, and one zone that contains them."""
    for index, name in enumerate("abc"):
        left = 300 * index
        save_crop(f"{name}.tif", make_image((824, 160), seed=3), left, left + 224)
    save_polygons("z.geojson", [shapely.box(-50, -50, 900, 200)], ["all"])


@pytest.fixture
def url():
    Path("etag").write_text('"1"')
    pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
    with subprocess.Popen([sys.executable, "-c", SERVER], **pipes) as process:
        try:
            yield f"http://127.0.0.1:{int(process.stdout.readline())}/scene.tif"
        finally:
            process.kill()


def read_scene_counts():
    """Assert that all combined files hold the same objects, and return the count by scene."""
    scenes = read_task1(Path("out"))
    expected = Counter(name for detections in scenes.values() for name in detections.names)
    rows = read_csv("out/detections.csv")
    assert Counter(row["class"] for row in rows) == expected
    assert len({row["image"] for row in rows}) == len(scenes)
    features = json.loads(Path("out/zones.geojson").read_text())["features"]
    for zones in (read_csv("out/zones.csv"), [feature["properties"] for feature in features]):
        totals = {name: sum(int(zone.get(name) or 0) for zone in zones) for name in CLASSES}
        assert +Counter(totals) == expected
    return {name: len(detections) for name, detections in scenes.items()}


def test_later_commands_update_every_combined_file():
    detect_with_fixture("a.tif", "--format=table")
    detect_with_fixture("b.tif", "--format=dota", "--zones=z.geojson")
    assert read_scene_counts().keys() == {"a", "b"}
    messages = detect_with_fixture("c.tif", save_image("no_crs.png", (16, 16)), "--format=csv")
    assert "omit" not in messages
    assert read_scene_counts().keys() == {"a", "b", "c"}


def test_renamed_deleted_changed_and_failed_inputs_are_removed():
    detect_with_fixture("a.tif", "b.tif", "c.tif", *COMBINED_OPTIONS)
    counts, table = read_scene_counts(), Path("out/detections.csv").read_bytes()
    os.rename("a.tif", "renamed.tif")
    assert "such as a: its input was renamed or deleted" in detect_with_fixture("renamed.tif")
    assert read_scene_counts() == dict(renamed=counts["a"], b=counts["b"], c=counts["c"])
    assert Path("out/.fred/backup/detections.csv").read_bytes() == table

    shutil.copy("c.tif", "b.tif")
    messages = detect_with_fixture("renamed.tif", "--resume")
    assert "such as b: its input has changed" in messages and "such as a" not in messages
    assert read_scene_counts().keys() == {"renamed", "c"}
    Path("c.tif").write_text("corrupt")
    assert run_detect("c.tif").status == 1
    assert read_scene_counts().keys() == {"renamed"}


@pytest.mark.parametrize("option", ["--score=0.05", "--classes=ship,vehicle", "--tile-size=128"])
def test_scenes_with_other_settings_are_removed(option):
    detect_with_fixture("a.tif", "b.tif", *COMBINED_OPTIONS)
    counts = read_scene_counts()
    messages = detect_with_fixture("b.tif", option)
    assert f"a: it was detected with a different {option.split('=')[0]}" in messages
    assert read_scene_counts().keys() == {"b"}
    detect_with_fixture("b.tif")
    assert read_scene_counts() == counts


def test_merged_scene_and_its_rasters_are_never_combined():
    detect_with_fixture("a.tif", "b.tif", "c.tif", *COMBINED_OPTIONS)
    detect_with_fixture("a.tif", "b.tif", "--merge")
    assert read_scene_counts().keys() == {"merged", "c"}
    detect_with_fixture("c.tif", "--resume")
    assert read_scene_counts().keys() == {"merged", "c"}
    detect_with_fixture("a.tif", "b.tif", "c.tif", "--merge")
    assert read_scene_counts().keys() == {"merged-2"}
    for inputs in (["a.tif", "b.tif"], [save_image("no_crs.png", (16, 16))]):
        detect_with_fixture(*inputs, "--resume")
        assert read_scene_counts().keys() == {"a", "b", "c"}


def test_concurrent_commands_combine_their_scenes(monkeypatch):
    update = CombinedFiles.update

    def run_other_command_first(*args, **options):
        monkeypatch.setattr(CombinedFiles, "update", update)
        detect_with_fixture("b.tif", *COMBINED_OPTIONS)
        update(*args, **options)

    monkeypatch.setattr(CombinedFiles, "update", run_other_command_first)
    detect_with_fixture("a.tif")
    assert read_scene_counts().keys() == {"a", "b"}


def test_zone_counts_without_their_layer_are_removed_once_stale():
    detect_with_fixture("a.tif", *COMBINED_OPTIONS)
    Path("z.geojson").unlink()
    detect_with_fixture("a.tif")
    assert read_scene_counts().keys() == {"a"}
    assert "pass --zones" in detect_with_fixture("b.tif")
    assert not list(Path("out").glob("zones.*")) and Path("out/.fred/backup/zones.csv").exists()


def test_resume_rewrites_combined_files_only_if_they_are_outdated():
    arguments = "a.tif", *COMBINED_OPTIONS, "--resume"
    detect_with_fixture(*arguments)
    status = Path("out/zones.csv").stat()
    detect_with_fixture(*arguments)
    assert Path("out/zones.csv").stat().st_mtime_ns == status.st_mtime_ns
    Path("out/Task1_ship.txt").unlink()
    detect_with_fixture(*arguments)
    assert read_scene_counts().keys() == {"a"} and Path("out/Task1_ship.txt").exists()
    save_polygons("z.geojson", [shapely.box(-50, -50, 900, 200)], ["renamed"])
    detect_with_fixture(*arguments)
    assert read_csv("out/zones.csv")[0]["name"] == "renamed"


def test_edited_combined_files_are_kept():
    detect_with_fixture("a.tif", *COMBINED_OPTIONS)
    paths = [Path("out", name) for name in ("detections.csv", "zones.csv", "Task1_ship.txt")]
    for path in paths:
        path.write_text("edited")
    assert "Task1_ship.txt was edited" in detect_with_fixture("b.tif")
    assert [path.read_text() for path in paths] == ["edited"] * 3


def test_urls_are_identified_by_their_query_without_the_signature(url):
    detect_with_fixture("a.tif", "b.tif", *COMBINED_OPTIONS)
    expected = read_scene_counts()
    shutil.rmtree("out")
    detect_with_fixture(f"{url}?id=a&sig=SECRET1", *COMBINED_OPTIONS)
    detect_with_fixture(f"{url}?id=b&sig=SECRET1")
    assert "1 skipped" in detect_with_fixture(f"{url}?sig=SECRET2&id=b", "--resume")
    assert read_scene_counts() == {"scene": expected["a"], "scene-2": expected["b"]}
    assert "1 skipped" in detect_with_fixture(f"{url}?id=a&sig=SECRET3", "--resume")
    Path("etag").write_text('"2"')
    assert "1 image(s) done" in detect_with_fixture(f"{url}?id=a&sig=SECRET3", "--resume")
    assert len(read_scene_counts()) == 2


def test_signatures_appear_in_no_file_or_message(url):
    formats = [f"--format={name}" for name in FORMATS]
    missing = url.replace("scene", "missing")
    result = run_detect(
        f"{url}?id=a&sig=SECRET", f"{missing}?sig=SECRET", *formats, *COMBINED_OPTIONS
    )
    assert "1 image(s) done, 0 skipped, 1 failed" in result.err and "SECRET" not in result.err
    detect_with_fixture(shutil.copy("a.tif", "scene.tif"), "--format=csv", "--output=local")
    assert read_csv("out/scene.csv") == read_csv("local/scene.csv")
    for option in ("--zones", "--aoi"):
        result = run_detect("a.tif", option, f"{url}?sig=SECRET")
        assert result.status == 1 and "SECRET" not in result.err
    for path in Path("out").rglob("*"):
        assert "SECRET" not in path.name and (path.is_dir() or b"SECRET" not in path.read_bytes())


def test_remote_scene_without_known_coverage_is_removed_until_resumed(url):
    detect_with_fixture(f"{url}?id=a&sig=SECRET", "--format=table")
    assert "coverage of these zones is unknown" in detect_with_fixture("b.tif", *COMBINED_OPTIONS)
    assert read_scene_counts().keys() == {"b"}
    assert "1 skipped" in detect_with_fixture(f"{url}?id=a&sig=SECRET", "--resume")
    assert read_scene_counts().keys() == {"scene", "b"}


@pytest.fixture
def format_2_files():
    """Extract in/, zones.geojson and out/, whose records have format 2."""
    with zipfile.ZipFile(ROOT / "tests/fixtures/outputs_format_2.zip") as archive:
        archive.extractall()
    for path in Path("in").iterdir():
        os.utime(path, (FORMAT_2_MTIME, FORMAT_2_MTIME))
    return read_files()


@pytest.mark.torch
def test_format_2_directory_resumes_unchanged(format_2_files):
    formats = [f"--format={name}" for name in ("geojson", "csv", "yolo", "coco", "dota", "table")]
    zones = read_csv("out/zones.csv")
    assert "0 image(s) done, 2 skipped" in detect_with_fixture("in", "--resume", *formats)
    assert read_files() == format_2_files
    assert "2 skipped" in detect_with_fixture("in", "--resume", "--zones=zones.geojson")
    assert read_csv("out/zones.csv") == [zone | {"coverage": "1.0"} for zone in zones]
    assert read_files().keys() == format_2_files.keys()


@pytest.mark.torch
def test_format_2_scenes_are_combined_only_under_their_settings(format_2_files):
    messages = detect_with_fixture("in/east.tif", "--score=0.05")
    assert "such as west: it is from an earlier release" in messages
    assert read_task1(Path("out")).keys() == {"east"}
    detect_with_fixture("in/east.tif", "c.tif", "--zones=z.geojson")
    assert read_scene_counts().keys() == {"west", "east", "c"}


@pytest.mark.torch
def test_format_2_scene_that_is_now_read_differently_is_detected_again(format_2_files, monkeypatch):
    with_border = shapely.box(20, 0, 224, 160)
    monkeypatch.setattr(Scene, "compute_coverage", lambda *_: with_border)
    assert "2 image(s) done, 0 skipped" in detect_with_fixture("in", "--resume")
