"""The output store preserves the user's files, and replaces its outdated files."""

import errno
import json
import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from helpers import FIXTURE_MODEL, run_fred, run_python
from output_helpers import (
    detect_with_fixture,
    read_csv,
    read_files,
    run_detect,
    save_geotiff,
    save_image,
)

from fred.outputs.dota import read_task1
from fred.outputs.reading import read_detections
from fred.outputs.store import Store
from fred.structures.sample import Sample
from fred.utils.errors import InputError
from fred.utils.files import create_atomic_path

FORMAT_OPTIONS = [
    f"--format={format_name}"
    for format_name in ("geojson", "gpkg", "csv", "yolo", "coco", "dota", "png")
]


def test_store_replaces_only_unchanged_files_that_it_wrote():
    Path("user.txt").write_text("user")
    for text in ("first", "second"):
        with Store(Path()) as store:
            store.write_text("user.txt", text)
            store.write_text("sub/new.txt", text)
    assert read_files(".") == {"user.txt": b"user", "user-2.txt": b"second"}
    Path("sub/new.txt").write_text("edited")
    with Store(Path()) as store:
        store.write_text("sub/new.txt", "third")
        with pytest.raises(InputError, match="new.txt: will not be replaced.*edited"):
            store.require_writable("sub/new.txt")
    assert read_files("sub") == {"new.txt": b"edited", "new-2.txt": b"third"}


def test_failed_write_keeps_the_previous_file():
    Path("a.txt").write_text("old")
    with pytest.raises(OSError), create_atomic_path(Path("a.txt")) as partial:
        partial.write_text("partial")
        raise OSError
    assert os.listdir() == ["a.txt"] and Path("a.txt").read_text() == "old"


def test_inputs_with_one_stem_never_overwrite_each_other_or_the_users_files():
    names = ["in/x/a.png", "in/y/a.png", "in/y/a.jpg", "late/b.png", "later/b.png"]
    inputs = [save_image(name, seed=n) for n, name in enumerate(names)]
    Path("out").mkdir()
    Path("out/b.csv").write_text("user")
    for arguments in (["in"], inputs[3:4], inputs[4:], ["in", inputs[0]]):
        detect_with_fixture(*arguments, "--format", "csv", "--format", "dota")
    texts = {path.stem: path.read_text() for path in Path("out").glob("*.csv")}
    assert len(set(texts.values())) == len(texts) == 6 and texts.pop("b") == "user"
    assert read_task1(Path("out")).keys() == texts.keys()


def test_added_format_keeps_the_users_labels_and_images():
    detect_with_fixture(save_image("in/a.png"), "--format", "csv")
    Path("out/a.txt").write_text("user")
    image = Path(save_image("out/a.png", seed=1)).read_bytes()
    for _ in range(2):
        assert "a.txt is kept" in detect_with_fixture("in", "--format", "yolo", "--format", "png")
    files = read_files()
    assert files["a.txt"] == b"user" and files["a.png"] == image
    assert files.keys() == {"a.csv", "a.txt", "a.png", "a-2.txt", "a-2.png", "data.yaml"}
    scenes = read_detections(Path("out/a-2.txt"), [Sample("a", Path("in/a.png"))])
    assert scenes["a"].scores == pytest.approx(
        [float(row["score"]) for row in read_csv("out/a.csv")], abs=1e-4
    )


def test_foreign_task1_file_fails_the_command():
    Path("out").mkdir()
    Path("out/Task1_plane.txt").write_text("user")
    result = run_detect(save_image("a.png"), "--format", "dota")
    assert result.status == 1 and "Task1_plane.txt: will not be replaced" in result.err
    assert read_files() == {"Task1_plane.txt": b"user"}


def test_rerun_keeps_edited_files_and_replaces_files_that_qgis_only_opened():
    options = save_geotiff("a.tif"), "--format", "geojson", "--format", "gpkg"
    detect_with_fixture(*options)
    Path("out/a.geojson").write_text(Path("out/a.geojson").read_text().replace("ship", "boat"))
    for mode in ("WAL", "DELETE"):  # as QGIS does when it opens and closes a file
        with closing(sqlite3.connect("out/a.gpkg")) as database:
            database.execute(f"PRAGMA journal_mode = {mode}")
    before = read_files()
    assert "1 edited file(s) were kept" in detect_with_fixture(*options, "--score", 0.02)
    after = read_files()
    assert after.keys() == before.keys() and after["a.geojson"] == before["a.geojson"]
    assert after["a.gpkg"] != before["a.gpkg"]


def test_geopackage_path_is_not_interpreted_as_an_archive():
    Path("port.gpkg").write_text("user")
    detect_with_fixture(save_geotiff("new!port.tif"), save_geotiff("a;b.tif"), "--format", "gpkg")
    assert Path("port.gpkg").read_text() == "user"
    assert read_files().keys() == {"new!port.gpkg", "a;b.gpkg"}


def test_task1_files_keep_every_scene_under_its_name():
    names = ["#1 berth", " two  spaces ", "new\nline", "5%20", os.fsdecode(b"caf\xe9")]
    for name in names:
        detect_with_fixture(save_image(f"{name}.png"), "--format", "dota")
    assert read_task1(Path("out")).keys() == set(names)


def test_resume_skips_only_finished_and_unchanged_scenes():
    for name in "abc":
        save_image(f"in/{name}.png")
    options = "in", "--format", "csv", "--format", "dota", "--resume"
    detect_with_fixture(*options)
    save_image("in/b.png", seed=8)
    first = read_files()["c.csv"]
    Path("out/c.csv").unlink()
    assert "1 image(s) done, 2 skipped" in detect_with_fixture(*options)
    assert read_files()["c.csv"] == first and len(read_task1(Path("out"))) == 3


def test_resume_rewrites_a_file_that_was_written_with_other_options():
    detect_with_fixture(save_image("a.png"), "--format", "csv")
    assert len({row["class"] for row in read_csv("out/a.csv")}) > 1
    assert "1 image(s) done" in detect_with_fixture(
        "a.png", "--format", "coco", "--classes=ship", "--resume"
    )
    assert "1 skipped" in detect_with_fixture(
        "a.png", "--format", "csv", "--classes=ship", "--resume"
    )
    assert {row["class"] for row in read_csv("out/a.csv")} == {"ship"}


def test_resume_detects_changed_world_files_and_vrt_sources():
    import rasterio.shutil

    rasterio.shutil.copy(save_geotiff("source.tif"), "a.vrt", driver="VRT")
    save_image("b.png")
    Path("b.prj").write_text(rasterio.CRS.from_epsg(32633).to_wkt())
    Path("b.pgw").write_text("0.3\n0\n0\n-0.3\n400000\n5000000\n")
    detect_with_fixture("a.vrt", "b.png", "--resume")
    before = read_files()
    save_geotiff("source.tif", seed=9)
    Path("b.pgw").write_text("0.3\n0\n0\n-0.3\n400500\n5000000\n")
    assert "2 image(s) done" in detect_with_fixture("a.vrt", "b.png", "--resume")
    assert all(read_files()[name] != before[name] for name in ("a.geojson", "b.geojson"))


def test_unusual_names_and_invalid_georeferences_do_not_abort_the_batch():
    from rasterio.transform import from_origin

    latin_1_stem, long_stem = os.fsdecode(b"caf\xe9"), "x" * 251
    for stem in (latin_1_stem, long_stem, long_stem[:-1] + "y"):
        save_image(f"in/{stem}.png")
    save_geotiff(
        "in/mars.tif", crs="+proj=longlat +R=3396190", transform=from_origin(9, 9, 1e-5, 1e-5)
    )
    save_geotiff("in/far.tif", transform=from_origin(4e12, 5e12, 0.3, 0.3))
    Path("in/up").symlink_to("..")
    result = run_detect("in", *FORMAT_OPTIONS, "--format=labelme", "--format=table")
    assert "4 image(s) done, 0 skipped, 1 failed" in result.err and "error: in/far" in result.err
    assert len(list(Path("out").glob("*.geojson"))) == 4
    assert (
        json.loads(Path(f"out/{latin_1_stem}.json").read_text())["images"][0]["file_name"][:4]
        == latin_1_stem
    )


def test_visualization_never_replaces_its_image_and_is_never_an_input():
    before = Path(save_image("out/a.png")).read_bytes()
    for _ in range(2):
        assert "1 image(s) done" in detect_with_fixture("out")
    assert Path("out/a.png").read_bytes() == before
    assert sorted(os.listdir("out")) == [".fred", "a.boxes.png", "a.csv", "a.png"]
    for output in ("first", "second"):
        assert "1 image(s) done" in detect_with_fixture(".", "--output", output)


def test_full_disk_error_names_the_output_directory(monkeypatch):
    def raise_enospc(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    save_image("a.png")
    monkeypatch.setattr(Path, "write_bytes", raise_enospc)
    result = run_detect("a.png", "--format", "gpkg")
    assert result.status == 1 and "out: the disk is full" in result.err and not read_files()


def test_temporary_files_are_deleted_only_for_killed_runs():
    program = """
import os, pathlib
from fred.outputs.store import Store
with Store(pathlib.Path("out")) as store, store.open_output("a.partial") as path:
    path.write_text("partial")
    os._exit(9)"""
    assert run_python("-c", program).status == 9 and list(Path("out").rglob("*.partial"))
    with Store(Path("out")) as store, store.open_output("b.live") as path:
        path.write_text("complete")
        detect_with_fixture(save_image("a.png"), "--resume")
    assert not list(Path("out").rglob("*.partial")) and read_files()["b.live"] == b"complete"


def test_images_and_outputs_can_move_together():
    options = "--format", "csv", "--weights", FIXTURE_MODEL
    assert run_fred("detect", save_image("job/a.png"), "--output", "job/out", *options).status == 0
    shutil.copytree("job", "copy")
    assert run_fred("detect", "copy/a.png", "--output", "copy/out", *options).status == 0
    assert read_files("copy/out").keys() == {"a.csv"}
