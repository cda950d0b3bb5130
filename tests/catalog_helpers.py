"""STAC items, and servers for them and for S3 that listen only on the loopback address."""

import functools
import json
import multiprocessing
import re
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from unittest import mock
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

import shapely
from helpers import ROOT
from output_helpers import SIZE, convert_pixels, run_detect

from fred.inference.detector import Detector

GRAPH = ROOT / "tests/fixtures/graph_format_2.onnx"  # It loads much faster than a model file.
PAGE_SIZE = 2
_load_cached_detector = functools.cache(Detector.load)


def detect_with_graph(*args, status=0):
    with mock.patch.object(Detector, "load", _load_cached_detector):
        result = run_detect(*args, weights=GRAPH)
    assert result.status == status, result.err
    return result.err


def make_item(item_id, href, time="2026-05-01T10:00:00Z", left=0, **fields):
    """Return an item whose footprint starts at the column `left` of the grid `UTM`."""
    footprint = convert_pixels(shapely.box(left, 0, left + SIZE[0], SIZE[1]))
    return {
        "type": "Feature",
        "stac_version": "1.1.0",
        "id": item_id,
        "geometry": footprint.__geo_interface__,
        "bbox": footprint.bounds,
        "properties": {"datetime": time},
        "links": [],
        "assets": {"thumbnail": {"href": "absent.png"}, "visual": {"href": href}},
    } | fields


def make_catalog(links, **fields):
    links = [{"rel": relation, "href": href} for relation, href in links]
    catalog = {"type": "Catalog", "stac_version": "1.1.0", "id": "c", "description": "c"}
    return catalog | {"links": links} | fields


def write_json(path, document):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(json.dumps(document))
    return path


def write_items(path, items):
    return write_json(path, {"type": "FeatureCollection", "features": items})


def read_requests():
    """Return the requests that `StacHandler` has received, and clear its log."""
    lines = Path("requests.log").read_text().splitlines()
    Path("requests.log").write_text("")
    return lines


class StacHandler(BaseHTTPRequestHandler):
    """Serves the working directory, and the items of `items.json` in pages at `/api/search`.

    The search ignores filters. Its second page is a relative GET link, and later ones are POST
    links. The file `outage` lists the statuses of the next requests for a later page.
    """

    def do_GET(self):
        url = urlsplit(self.path)
        parameters = dict(parse_qsl(url.query))
        if self.command == "POST":
            parameters |= json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with open("requests.log", "a") as log:
            print(self.command, url.path, json.dumps(parameters), file=log)
        if "private" in url.path and parameters.get("sig") != "SECRET":
            return self.send_error(403)
        if url.path.endswith("/api/search"):
            return self._send_page(parameters)
        path = Path(unquote(url.path[1:]))
        path = path / "index.json" if path.is_dir() else path
        if not path.is_file():
            return self.send_error(404)
        data = path.read_bytes()
        first, last = map(int, re.findall(r"\d+", self.headers.get("Range", f"0-{len(data)}")))
        part = data[first : last + 1]
        headers = {"Content-Range": f"bytes {first}-{first + len(part) - 1}/{len(data)}"}
        headers["ETag"] = f'"{path.stat().st_mtime_ns}"'
        self._send_body(part, 206 if "Range" in self.headers else 200, headers)

    do_POST = do_HEAD = do_GET

    def _send_page(self, parameters):
        offset, outage = int(parameters.get("offset", 0)), Path("outage")
        if offset and outage.exists() and (statuses := outage.read_text().split()):
            outage.write_text(" ".join(statuses[1:]))
            return self.send_error(int(statuses[0]))
        items = json.loads(Path("items.json").read_text())["features"]
        following = parameters | {"offset": offset + PAGE_SIZE}
        link = {"rel": "next", "href": f"search?{urlencode(following)}"}
        if offset:
            link = {"rel": "next", "href": "search", "method": "POST", "body": following}
        page = {"type": "FeatureCollection", "features": items[offset : offset + PAGE_SIZE]}
        page["links"] = [link] if offset + PAGE_SIZE < len(items) else []
        self._send_body(json.dumps(page).encode())

    def _send_body(self, data, status=200, headers=()):
        self.send_response(status)
        for name, value in dict(headers, **{"Content-Length": len(data)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(data)

    def log_message(self, *_):
        pass


@contextmanager
def serve_in_process(server):
    """Yield the URL of `server`, which runs in a subprocess because GDAL holds the GIL."""
    process = multiprocessing.get_context("fork").Process(target=server.serve_forever, daemon=True)
    process.start()
    try:
        yield f"http://127.0.0.1:{server.server_port}"
    finally:
        process.terminate()
        process.join()
        server.server_close()


def serve_handler(handler=StacHandler):
    return serve_in_process(ThreadingHTTPServer(("127.0.0.1", 0), handler))


def get_s3_environment(url):
    """Return variables that restrict GDAL to the server at `url`, with dummy credentials."""
    return dict(
        no_proxy="127.0.0.1",
        AWS_S3_ENDPOINT=url.removeprefix("http://"),
        AWS_HTTPS="NO",
        AWS_VIRTUAL_HOSTING="FALSE",
        AWS_ACCESS_KEY_ID="dummy",
        AWS_SECRET_ACCESS_KEY="dummy",
        AWS_CONFIG_FILE="absent",
        AWS_SHARED_CREDENTIALS_FILE="absent",
        CPL_AWS_CREDENTIALS_FILE="absent",
        AWS_EC2_METADATA_DISABLED="true",  # for boto3, which rasterio uses if it is installed
        # GDAL has no such switch. With keys it queries no metadata service, and this redirects it.
        CPL_AWS_EC2_API_ROOT_URL=url,
    )


def assert_no_secret(*texts, directory="out"):
    files = [path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()]
    assert files and not any(b"SECRET" in data for data in [*files, *map(str.encode, texts)])
