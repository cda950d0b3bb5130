"""Remote rasters, served by a test server on the loopback interface."""

import logging
import multiprocessing
import re
import socket
import traceback
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import unquote

import numpy as np
import pytest
import rasterio
from catalog_helpers import get_s3_environment
from helpers import FIXTURE_MODEL, compute_match_fraction, make_image, run_fred, write_raster
from scene_helpers import UTM, read_scene_pixels, run_detect_command

from fred.imagery.images import open_scene
from fred.imagery.sources import parse_source
from fred.imagery.windows import Window
from fred.utils.errors import InputError
from fred.utils.redaction import redact_secrets

QUERY = "?X-Amz-Signature=s3cr3t%2Fkey&Expires=9"


class RangeRequestHandler(BaseHTTPRequestHandler):
    """Serves byte ranges of files in the working directory, and truncates `drop_count` replies."""

    def do_GET(self):
        path = Path(unquote(self.path.partition("?")[0].rpartition("/")[2]))
        is_signed = "Signature=s3cr3t" in self.path and "Expires=9" in self.path
        self.server.request_count.value += 1
        first, last, status = self.server.outage
        if first <= self.server.request_count.value <= last:
            return self.send_error(status)
        is_signed |= path.name.startswith("public")
        if not (is_signed or "Credential=dummy/" in self.headers.get("Authorization", "")):
            return self.send_error(403)
        if not path.is_file():
            return self.send_error(404)
        data = path.read_bytes()
        byte_range = re.findall(r"\d+", self.headers.get("Range", f"0-{len(data)}"))
        start, end = int(byte_range[0]), min(int(byte_range[1]) + 1, len(data))
        self.send_response(206 if "Range" in self.headers else 200)
        self.send_header("Content-Range", f"bytes {start}-{end - 1}/{len(data)}")
        self.send_header("Content-Length", str(end - start))
        if (header_path := path.with_suffix(".header")).exists():
            self.send_header(*header_path.read_text().split(": "))
        self.end_headers()
        if start and self.server.drop_count.value:
            self.server.drop_count.value -= 1
            end = (start + end) // 2
        if self.command == "GET":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
            with suppress(ConnectionError):  # A client that needs only the length disconnects.
                for offset in range(start, end, 8192):
                    chunk = data[offset : min(offset + 8192, end)]
                    self.server.sent_bytes.value += self.wfile.write(chunk)

    def do_HEAD(self):
        self.send_error(403)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    """An HTTP server in a subprocess, because GDAL holds the GIL while it waits."""
    context = multiprocessing.get_context("fork")
    with ThreadingHTTPServer(("127.0.0.1", 0), RangeRequestHandler) as http:
        http.drop_count, http.sent_bytes = context.Value("i", 0), context.Value("i", 0)
        http.request_count = context.Value("i", 0)
        http.outage = context.Array("i", 3)  # the first and last failing request, and the status
        http.host = f"127.0.0.1:{http.server_port}"
        for key, value in get_s3_environment(f"http://{http.host}").items():
            monkeypatch.setenv(key, value)
        http.delays = []
        monkeypatch.setattr(
            "fred.imagery.gdal_files.time", SimpleNamespace(sleep=http.delays.append)
        )
        process = context.Process(target=http.serve_forever, daemon=True)
        process.start()
        yield http
        process.terminate()
        process.join()


def write_noise_raster():
    pixels = np.random.randint(0, 256, (1536, 1536, 3), np.uint8)
    write_raster("a.tif", pixels, tiled=True, **UTM)
    return pixels


@pytest.mark.parametrize("url", ["http://{}/a.tif" + QUERY, "s3://bucket/a.tif"])
def test_only_the_window_is_fetched(server, url):
    pixels = write_noise_raster()
    with open_scene(url.format(server.host)) as scene:
        assert np.array_equal(
            scene.read(Window(800, 800, 900, 900)).values, pixels[800:900, 800:900]
        )
        assert scene.gsd == pytest.approx(0.5, 0.01) and server.sent_bytes.value < pixels.size / 8
        cache_key = scene.compute_cache_key()
    assert open_scene(url.format(server.host)).compute_cache_key() == cache_key
    write_noise_raster()
    assert open_scene(url.format(server.host)).compute_cache_key() != cache_key


def test_dropped_connection_is_retried_and_then_reported(server, caplog):
    caplog.set_level(logging.DEBUG)
    pixels, url = write_noise_raster(), f"http://{server.host}/a.tif{QUERY}"
    server.drop_count.value = 2
    assert np.array_equal(read_scene_pixels(url).values, pixels) and not server.drop_count.value
    server.drop_count.value = 1000
    for failing_url in (url, url.replace("a.tif", "absent.tif"), url.replace("=9", "=8")):
        with pytest.raises(
            InputError, match=rf"^http://{server.host}/\w+\.tif: cannot be"
        ) as error_info:
            read_scene_pixels(failing_url)
        assert "s3cr3t" not in "".join(traceback.format_exception(error_info.value))
    assert "rasterio" in caplog.text and "s3cr3t" not in caplog.text


def test_detect_redacts_the_signature(server):
    write_raster("a.tif", make_image(), **UTM)
    urls = [f"http://{server.host}/{name}.tif{QUERY}" for name in ("a", "absent")]
    results, output = run_detect_command(*urls, status=1)
    assert compute_match_fraction(results["a"], run_detect_command("a.tif")[0]["a"]) == 1
    assert "absent.tif" in output and "s3cr3t" not in output
    for path in Path().rglob("*"):
        assert "s3cr3t" not in path.name and (path.is_dir() or b"s3cr3t" not in path.read_bytes())


def write_vrt(url):
    source = f"<SourceFilename>/vsicurl/{url.replace('&', '&amp;')}</SourceFilename>"
    band = f'<VRTRasterBand dataType="Byte"><SimpleSource>{source}</SimpleSource></VRTRasterBand>'
    Path("a.vrt").write_text(f'<VRTDataset rasterXSize="320" rasterYSize="256">{band}</VRTDataset>')
    return "a.vrt"


def start_outage(server, first_request, request_count, status):
    server.request_count.value = 0
    server.outage[:] = first_request, first_request + request_count - 1, status


@pytest.mark.parametrize("status", [408, 429, 503])
@pytest.mark.parametrize("make_source", [str, write_vrt])
def test_transient_errors_are_retried_for_over_five_seconds(server, status, make_source):
    write_raster("a.tif", make_image(), **UTM)
    source = make_source(f"http://{server.host}/a.tif{QUERY}")
    start_outage(server, 1, 4, status)
    assert np.array_equal(read_scene_pixels(source).values[..., 0], make_image()[..., 0])
    server.delays.clear()
    start_outage(server, 1, 1000, status)
    with pytest.raises(InputError, match=f"code: {status}"):
        read_scene_pixels(source)
    assert 10 < sum(server.delays) < 70


def test_permanent_errors_are_not_retried(server):
    with pytest.raises(InputError, match="code: 404"):
        read_scene_pixels(f"http://{server.host}/absent.tif{QUERY}")
    assert not server.delays


def test_a_failed_request_never_drops_the_mask_band(server):
    mask = np.tri(256, 320, dtype=bool)
    with rasterio.open(write_raster("a.tif", make_image(), **UTM), "r+") as file:
        file.write_mask(mask)
    url = f"http://{server.host}/a.tif{QUERY}"
    read_scene_pixels(url)
    for request_index in range(server.request_count.value):
        start_outage(server, request_index + 1, 2, 503)
        assert np.array_equal(read_scene_pixels(url).valid, mask)


@pytest.mark.parametrize("name", ["public é 1.tif", "public%20%C3%A9%201.tif"])
@pytest.mark.parametrize("prefix", ["", "/vsicurl/"])
def test_url_with_spaces_is_read_without_head_requests(server, prefix, name):
    write_raster("public é 1.tif", make_image(), **UTM)
    assert np.array_equal(
        read_scene_pixels(f"{prefix}http://{server.host}/{name}").values, make_image()
    )


@pytest.mark.parametrize("header", ['ETag: "{}"', "Last-Modified: Mon, 0{} Jan 2024 00:00:00 GMT"])
@pytest.mark.parametrize("source_type", ["http", "s3", "vrt"])
def test_cache_key_changes_with_the_http_validator(server, header, source_type):
    write_raster("a.tif", make_image(), **UTM)
    url = f"http://{server.host}/a.tif{QUERY}"
    source = {"http": url, "s3": "s3://bucket/a.tif", "vrt": write_vrt(url)}[source_type]
    keys = []
    for version in (1, 1, 2):
        Path("a.header").write_text(header.format(version))
        with open_scene(source) as scene:
            keys.append(scene.compute_cache_key())
    assert keys[0] == keys[1] != keys[2]


@pytest.mark.parametrize(
    "signature",
    [
        "X-Amz-Date={0}&X-Amz-Signature={0}&x-id=GetObject",
        "AWSAccessKeyId={0}&Signature={0}&Expires={0}",
        "X-Goog-Credential={0}&X-Goog-Signature={0}",
        "sv={0}&st={0}&se={0}&sr=b&sp=r&skoid={0}&sig={0}",
        "Policy={0}&Signature={0}&Key-Pair-Id={0}",
        "access_token={0}",
    ],
)
def test_identity_ignores_signatures_and_keeps_selectors(signature):
    def get_identity(selector, secret):
        return parse_source(
            f"https://me:{secret}@h/a.tif?{selector}{signature.format(secret)}"
        ).identity

    assert get_identity("", "s3cr3t") == "https://h/a.tif"
    assert get_identity("id=1&", "s3cr3t") == get_identity("id=1&", "other")
    assert get_identity("id=1&", "s3cr3t") != get_identity("id=2&", "s3cr3t")
    assert "s3cr3t" not in get_identity("unknown=s3cr3t&", "s3cr3t")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("https://me:p@ss@h/a.tif?sig=1: not found", "https://h/a.tif: not found"),
        ("'https:/me:p/w@h/a b.tif?name=a b&sig=1'", "'https:/h/a b.tif b'"),
        ("http://h:80/a@2x.png?token", "http://h:80/a@2x.png"),
        ("a.tif?sig=1, band 1", "a.tif, band 1"),
        ("C:/a@b/c?d.tif or s3://b/a@b.tif?", "C:/a@b/c?d.tif or s3://b/a@b.tif"),
    ],
)
def test_redact_secrets(text, expected):
    assert redact_secrets(text) == expected


@pytest.mark.parametrize(
    "arguments",
    [
        "/vsicurl/{}",
        "/vsizip//vsicurl/{}",
        "a.vrt",
        *(
            f"a.tif --{name} {{}}"
            for name in ["zones", "aoi", "weights", "output", "score", "format", "other"]
        ),
    ],
)
def test_no_argument_leaks_a_secret(server, capfd, arguments):
    write_raster("a.tif", make_image(), **UTM)
    url = f"http://me:s3cr3t@{server.host}/absent.tif{QUERY}&padding={'x' * 300}"
    write_vrt(url)
    result = run_fred("detect", "--weights", FIXTURE_MODEL, *arguments.format(url).split())
    assert result.status and "error: " in result.err
    assert "s3cr3t" not in result.err + capfd.readouterr().err
    for path in set(Path().rglob("*")) - {Path("a.vrt")}:
        assert "s3cr3t" not in path.name and (path.is_dir() or b"s3cr3t" not in path.read_bytes())
