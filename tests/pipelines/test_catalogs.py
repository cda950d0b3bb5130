"""Lists, S3 prefixes and STAC as inputs, and the list of failed inputs."""

import json
import logging
import os
import shutil
import urllib.request
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pystac
import pytest
import shapely
from catalog_helpers import (
    GRAPH,
    StacHandler,
    assert_no_secret,
    detect_with_graph,
    get_s3_environment,
    make_catalog,
    make_item,
    read_requests,
    serve_handler,
    serve_in_process,
    write_items,
    write_json,
)
from helpers import make_image, write_raster
from output_helpers import SIZE, UTM, read_csv, save_geotiff, save_polygons
from pyogrio import raw
from rasterio.transform import Affine

from fred.imagery import stac
from fred.imagery.images import open_scene
from fred.imagery.sources import BandFiles
from fred.imagery.windows import Window
from fred.outputs.reading import read_detections
from fred.pipelines.detect import detect_files
from fred.pipelines.input_expansion import InputExpander
from fred.pipelines.inputs import find_inputs
from fred.structures.sample import Sample
from fred.utils.errors import InputError


@pytest.fixture
def url(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(stac, "_RETRY", stac._RETRY.new(backoff_factor=0))
    with serve_handler() as url:
        yield url


def list_inputs(*arguments, **options):
    """Return the inputs by stem, and the failures."""
    inputs, failures = find_inputs(arguments, Path("out"), False, InputExpander(**options))
    return {item.stem: item for item in inputs}, failures


def create_files(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()


def test_list_accepts_lines_as_users_write_them():
    create_files("lists/a.tif", "b c.tif", "sub/d.tif", "e#1.tif", "more/f.png", "g.tif")
    lines = [
        "# rasters",
        " a.tif ",
        "",
        '"b c.tif"',
        "sub\\d.tif",
        Path("e#1.tif").absolute().as_uri(),
    ]
    lines += ["../more", "nested.lst", "a.tif", "https://127.0.0.1/h.tif?sig=1"]
    Path("lists/all.txt").write_text("\r\n".join(lines), "utf-8-sig")
    Path("lists/nested.lst").write_text("../g.tif\nall.txt")
    inputs, [failure] = list_inputs("lists/all.txt")
    assert list(inputs) == ["a", "b c", "d", "e#1", "f", "g", "h"]
    assert all(item.source.exists() for item in list(inputs.values())[:-1])
    assert failure.message == "lists/nested.lst:2: lists/all.txt: the list includes itself"


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"\na.tif", "l.txt:2: a.tif may be lists/a.tif or ./a.tif"),
        ("a.tif".encode("utf-16"), "l.txt:1: is not UTF-8"),
        ("a.tif".encode("utf-16-le"), "l.txt:1: is not UTF-8"),
        (b"# nothing\n", "found no images in lists/l.txt"),
        (b"http://127.0.0.1/other.txt", "must be a local file"),
    ],
)
def test_invalid_list_names_the_cause(data, message):
    create_files("a.tif", "lists/a.tif")
    Path("lists/l.txt").write_bytes(data)
    with pytest.raises(InputError, match=message):
        list_inputs("lists/l.txt")


def test_failed_list_retries_signed_urls_without_storing_them(url):
    save_geotiff("good.tif")
    odd_name = "odd\n#scene=.tif"
    Path(odd_name).write_text("corrupt")
    write_items("items.json", [make_item("item", "/private/b.tif?sig=SECRET")])
    lines = ["good.tif", "absent.tif", f"{url}/private/a.tif?id=1&sig=SECRET"]
    Path("in.txt").write_text("\n".join([*lines, f"{url}/private/api/search?sig=SECRET"]))
    messages = detect_with_graph("in.txt", odd_name, status=1)
    assert "1 image(s) done, 0 skipped, 4 failed" in messages
    assert "in.txt:2: absent.tif: no such file" in messages
    assert_no_secret(messages)

    for name in ("absent.tif", odd_name, "private/a.tif", "private/b.tif"):
        save_geotiff(name)
    messages = detect_with_graph("out/failed.txt", "--format=table")
    assert "4 image(s) done, 0 skipped, 0 failed" in messages
    assert len({row["image"] for row in read_csv("out/detections.csv")}) == 5
    assert not Path("out/failed.txt").exists()
    assert_no_secret(messages)


def test_failed_list_keeps_the_inputs_that_a_command_does_not_retry():
    def read_failed_names():
        lines = Path("out/failed.txt").read_text().splitlines()
        return {Path(line).name for line in lines if not line.startswith("#")}

    create_files("in/a.tif", "in/b.tif", "c.tif", "item.json")
    detect_with_graph("in", "item.json", status=1)
    detect_with_graph("c.tif", status=1)
    assert read_failed_names() == {"a.tif", "b.tif", "c.tif", "item.json"}
    detect_with_graph(save_geotiff("in/a.tif"))
    assert read_failed_names() == {"b.tif", "c.tif", "item.json"}
    Path("in/b.tif").unlink()
    detect_with_graph("in", "item.json", "--resume", status=1)
    assert read_failed_names() == {"c.tif", "item.json"}
    write_json("item.json", make_catalog([]))
    detect_with_graph("out/failed.txt", status=1)
    assert read_failed_names() == {"c.tif"}


def test_url_whose_query_was_omitted_is_not_read_as_another_object(url):
    save_geotiff("good.tif")
    detect_with_graph("good.tif", f"{url}/a.tif?id=SECRET", f"{url}/b.tif?sig=SECRET", status=1)
    assert_no_secret()
    inputs, [failure] = list_inputs("out/failed.txt")
    assert list(inputs) == ["b"] and "a.tif: its query was not stored" in failure.message
    assert failure.reference == f"{url}/a.tif#query-omitted"


@pytest.mark.parametrize("is_remote", [False, True])
def test_catalog_follows_relative_links_and_a_broken_one_fails_alone(url, is_remote):
    links = [("child", "x/collection.json"), ("item", "absent.json"), ("root", "absent-root.json")]
    write_json("c/catalog.json", make_catalog(links))
    links = [("item", "./a/a.json"), ("item", "b.json"), ("child", "../catalog.json")]
    write_json("c/x/collection.json", make_catalog(links, type="Collection"))
    write_json("c/x/a/a.json", make_item("../S2.A:1", "../../data/a b.tif"))
    write_json("c/x/b.json", make_item("b", "b.tif", time=None))
    root = url if is_remote else Path.cwd()
    inputs, failures = list_inputs(f"{root}/c/catalog.json")
    assert {k: str(v.source) for k, v in inputs.items()} == {"_S2.A_1": f"{root}/c/data/a b.tif"}
    assert [f.reference for f in failures] == [f"{root}/c/absent.json", f"{root}/c/x/b.json"]
    assert not is_remote or len(read_requests()) == 5


def test_remote_item_cannot_name_a_local_file(url):
    write_json("a.json", make_item("a", Path("a.tif").absolute().as_uri()))
    with pytest.raises(InputError, match="only an http, https or s3 URL is supported"):
        list_inputs(f"{url}/a.json")


@pytest.mark.parametrize("path", ["api/search?collections=c", "api/", "post/"])
def test_api_is_paged_and_retried(url, path):
    write_items("items.json", [make_item(f"i{n}", f"../{n}.tif") for n in range(7)])
    write_json("api/index.json", make_catalog([("search", "search")], conformsTo=[]))
    link = {"rel": "search", "href": "../api/search", "method": "POST"}
    write_json("post/index.json", make_catalog([], conformsTo=[]) | {"links": [link]})
    Path("outage").write_text("503 429")
    inputs, failures = list_inputs(f"{url}/{path}")
    assert [str(item.source) for item in inputs.values()] == [f"{url}/{n}.tif" for n in range(7)]
    assert not failures and not Path("outage").read_text()


def test_failed_page_is_reported_without_the_token(url, caplog):
    caplog.set_level(logging.DEBUG)
    write_items("items.json", [make_item(f"i{n}", "a.tif") for n in range(4)])
    Path("outage").write_text("503 " * 6)
    inputs, [failure] = list_inputs(f"{url}/api/search?collections=a,b&token=SECRET")
    assert list(inputs) == ["i0", "i1"] and "HTTP response code: 503" in failure.message
    assert failure.reference == f"{url}/api/search?collections=a,b"
    assert "/api/search" in caplog.text and "SECRET" not in caplog.text + failure.message


def test_filters_apply_before_any_raster_is_read(url):
    save_geotiff("a.tif")
    interval = dict(datetime=None, start_datetime="2026-04-30T00:00:00Z")
    items = [
        make_item("last-second", "/a.tif", "2026-05-31T23:59:59.5Z"),
        make_item("june-in-utc", "/late.tif", "2026-05-31T23:00:00-02:00"),
        make_item("far", "/far.tif", left=5000),
        make_item("span", "/a.tif", properties=interval | {"end_datetime": "2026-05-02T00:00:00Z"}),
    ]
    write_items("items.json", items)
    aoi = save_polygons("aoi.geojson", [shapely.box(0, 0, 200, 150)], ["aoi"])
    detect_with_graph(f"{url}/api/search", "--datetime=2026-05", "--aoi", aoi)
    assert sorted(path.stem for path in Path("out").glob("*.geojson")) == ["last-second", "span"]
    requests = [line.split(" ", 2) for line in read_requests()]
    assert {path for _, path, _ in requests} == {"/api/search", "/a.tif"}
    assert json.loads(requests[0][2]).keys() == {"bbox", "datetime", "limit"}

    assert "2 skipped" in detect_with_graph(
        "--resume", f"{url}/api/search", "--datetime=2026-05", "--aoi", aoi
    )
    assert sum("/a.tif" in line for line in read_requests()) == 2  # Only the ETags are read.


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (["a.json"], dict(datetime="01/05/2026"), "expected a date or a range"),
        (["a.json"], dict(datetime="2026-06/2026-05"), "ends before it starts"),
        (["a.json"], dict(datetime="2020/2021"), "found no matching STAC items"),
        (["a.json"], dict(assets=["nir"]), "no asset 'nir'; use --asset with thumbnail, visual"),
        (["a.tif"], dict(datetime="2026"), "require a STAC input"),
        (["other.json"], {}, "other.json: is not a STAC item"),
    ],
)
def test_invalid_stac_request_names_the_cause(arguments, options, message):
    write_json("a.json", make_item("a", "a.tif"))
    write_json("other.json", {"images": []})
    with pytest.raises(InputError, match=message):
        list_inputs(*arguments, **options)


@pytest.mark.parametrize(
    ("assets", "expected"),
    [
        ({"data": {}, "tci": {"roles": ["visual"]}}, ["tci"]),
        ({"blue": {}, "green": {}, "nir": {}, "red": {}}, ["red", "green", "blue"]),
        ({c[0]: {"eo:bands": [{"common_name": c}]} for c in ("blue", "green", "red")}, [*"rgb"]),
        ({"image": {}, "preview": {"roles": ["overview"]}}, ["image"]),
    ],
)
def test_default_assets(assets, expected):
    assets = {key: fields | {"href": f"{key}.tif"} for key, fields in assets.items()}
    inputs, _ = list_inputs(write_json("a.json", make_item("a", "", assets=assets)))
    assert [file.stem for file in inputs["a"].files] == expected


def test_one_file_per_band_gives_the_boxes_of_one_raster():
    pixels = make_image(SIZE)
    for index, name in enumerate("rgb"):
        write_raster(f"{name}.tif", pixels[..., index], **UTM)
    assets = {name: {"href": f"{name}.tif"} for name in "bgr"}
    write_json("item.json", make_item("bands", "", assets=assets))
    detect_with_graph("item.json", save_geotiff("a.tif"), "--asset=r,g,b", "--format=csv")
    rows, expected = read_csv("out/bands.csv"), read_csv("out/a.csv")
    assert {row.pop("datetime") for row in rows} == {"2026-05-01T10:00:00Z"}
    assert [row | {"image": "a.tif"} for row in rows] == expected
    assert "1 image(s) done" in detect_with_graph("item.json", "--asset=b,g,r", "--resume")


def test_coarser_band_is_resampled_and_another_extent_is_rejected():
    pixels = np.random.randint(1, 256, (64, 64, 2), np.uint8)
    coarse = UTM | {"transform": UTM["transform"] * Affine.scale(2)}
    fine = write_raster("fine.tif", pixels, **UTM)
    files = write_raster("coarse.tif", pixels[:32, :32, 0], **coarse), fine
    expected = np.dstack([pixels[:32, :32, 0].repeat(2, 0).repeat(2, 1), pixels])
    with open_scene(BandFiles(files)) as scene:
        assert np.array_equal(scene.read(Window(3, 5, 40, 64)).values, expected[5:, 3:40])
    with pytest.raises(InputError, match="differs from .* in extent"):
        open_scene(BandFiles((write_raster("wide.tif", pixels[..., 0], **coarse), fine)))


@pytest.mark.parametrize("options", [["--format=gpkg"], ["--merge"]])
def test_zones_are_counted_by_date(options):
    save_geotiff("may.tif"), save_geotiff("june.tif", seed=6)
    items = [
        make_item("june", "june.tif", "2026-06-01T10:00:00Z"),
        make_item("may", "may.tif"),
        make_item("may-again", "may.tif", "2026-05-01T10:00:05Z"),
        make_item("july", "may.tif", "2026-07-01T10:00:00Z"),
    ]
    zones = [shapely.box(0, 0, *SIZE), shapely.box(900, 0, 990, 90)]
    options = [*options, "--format=table", "--zones", save_polygons("z.geojson", zones, "ab")]
    assert "summed over 3 dates" in detect_with_graph(write_items("items.json", items), *options)
    boxes, rows = read_csv("out/detections.csv"), read_csv("out/zones.csv")
    dates = ["2026-05-01", "2026-06-01", "2026-07-01"]
    assert [(row["name"], row["date"]) for row in rows] == [*(("a", d) for d in dates), ("b", "")]
    for row in rows[:3]:
        expected = Counter(b["class"] for b in boxes if b["datetime"] == f"{row['date']}T10:00:00Z")
        assert expected and all(int(row[name]) == count for name, count in expected.items())
    layer = "out/zones.gpkg" if "--format=gpkg" in options else "out/zones.geojson"
    assert raw.read(layer, columns=["date"])[3][0].astype(str).tolist() == [*dates, "NaT"]


def test_items_in_python_have_every_format_and_stay_in_the_combined_files():
    item = pystac.Item.from_dict(make_item("S2.v1", str(save_geotiff("a.tif").absolute())))
    formats = ["geojson", "gpkg", "csv", "coco", "table", "geoparquet"]
    summary = detect_files([item], GRAPH, "out", formats, precision="fp32")
    for name in ("S2.v1.geojson", "S2.v1.gpkg", "S2.v1.csv", "S2.v1.json", "detections.csv"):
        assert b"2026-05-01T10:00:00Z" in Path("out", name).read_bytes()
    for name in ("S2.v1.geojson", "detections.csv", "detections.parquet"):
        scenes = read_detections(Path("out", name), [Sample("a", Path("a.tif"))])
        assert len(scenes["a"]) == summary.boxes.total() > 0
    assert "omit" not in detect_with_graph(shutil.copy("a.tif", "b.tif"))
    os.utime("a.tif", (1, 1))
    assert "S2.v1: its input has changed" in detect_with_graph("b.tif", "--resume")


def test_s3_prefix_and_catalog(monkeypatch):
    moto_app = pytest.importorskip("moto.moto_server.werkzeug_app")
    from werkzeug.serving import make_server

    monkeypatch.setenv("MOTO_S3_DEFAULT_MAX_KEYS", "2")
    server = make_server("127.0.0.1", 0, moto_app.create_backend_app("s3"))
    for name, value in get_s3_environment(f"http://127.0.0.1:{server.server_port}").items():
        monkeypatch.setenv(name, value)
    with serve_in_process(server) as url:
        raster, item = save_geotiff("a.tif").read_bytes(), make_item("item", "../in/a.tif")
        objects = {"": b"", "/stac/a.json": json.dumps(item).encode(), "/in/c.tif": b"corrupt"}
        keys = "a.tif", "sub/b%20%2B1.TIF", "notes.txt", ".hidden/d.tif"
        objects |= {f"/in/{key}": raster for key in keys} | {"/input.tif": raster}
        for key, data in objects.items():
            headers = {"Content-Type": "application/octet-stream"}
            request = urllib.request.Request(f"{url}/bucket{key}", data, headers, method="PUT")
            urllib.request.urlopen(request).close()

        arguments = "s3://bucket/in", "s3://bucket/stac/a.json"
        assert "3 image(s) done, 0 skipped, 1 failed" in detect_with_graph(*arguments, status=1)
        assert {path.stem for path in Path("out").glob("*.geojson")} == {"a", "b +1", "item"}
        assert Path("out/failed.txt").read_text().endswith("\ns3://bucket/in/c.tif\n")
        with pytest.raises(InputError, match=r"cannot be listed \(NoSuchBucket\)"):
            list_inputs("s3://absent/")


class InterruptedListingHandler(StacHandler):
    def do_GET(self):
        if "marker" not in self.path:
            entry = "<Contents><Key>a.tif</Key><Size>1</Size></Contents>"
            page = (
                f"<Prefix></Prefix><IsTruncated>true</IsTruncated><NextMarker>a</NextMarker>{entry}"
            )
            self._send_body(f"<ListBucketResult>{page}</ListBucketResult>".encode())


def test_interrupted_s3_listing_is_an_error(monkeypatch):
    delays = []
    monkeypatch.setattr("fred.imagery.s3_listing.time", SimpleNamespace(sleep=delays.append))
    with serve_handler(InterruptedListingHandler) as url:
        for name, value in get_s3_environment(url).items():
            monkeypatch.setenv(name, value)
        with pytest.raises(InputError, match=r"cannot be listed \(no response\)"):
            list_inputs("s3://bucket")
    assert len(delays) == 6
