"""`fred detect` on video: tracks, and counts by line and by zone."""

import base64
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import pytest
import shapely
from output_helpers import read_csv, read_files, save_image
from traffic_helpers import FRAME_SIZE, run_with_backend, write_flight, write_layer

from fred import Detections
from fred.geometry import boxes_to_corners
from fred.imagery import gdal_files
from fred.imagery.video import Video
from fred.pipelines.track_counts import TrackCounter, find_crossings
from fred.structures.source_info import FrameInfo, SourceInfo

LINE = [(120, 20), (120, 140)]
ZONE = [[(100, 35), (140, 35), (140, 83), (100, 83), (100, 35)]]
CSV = "--format", "csv"


@pytest.fixture(scope="module")
def flight(tmp_path_factory):
    return write_flight(tmp_path_factory.mktemp("video") / "flight.mp4")


def read_line_counts():
    return {(r["video"], r["direction"]): int(r["total"]) for r in read_csv("out/lines.csv")}


@pytest.mark.parametrize("stride", [1, 4])
def test_tracks_and_counts_are_in_the_coordinates_of_the_first_frame(flight, stride):
    lines = write_layer("lines.geojson", "LineString", {"=gate": LINE})
    zones = write_layer("zones.geojson", "Polygon", {"north": ZONE})
    options = "--lines", lines, "--zones", zones, "--gsd", "0.2", "--frame-stride", stride
    log = run_with_backend(flight, *options, *CSV)
    assert "1 video(s) done" in log and "Found 4 blob" in log and "warning" not in log
    assert read_line_counts() == {("flight", "right"): 2, ("flight", "left"): 1}
    assert read_csv("out/lines.csv")[0]["name"] == "'=gate"
    assert read_csv("out/zones.csv") == [dict(video="flight", name="north", total="2", blob="2")]
    tracks = sorted(read_csv("out/tracks.csv"), key=lambda row: float(row["first_y"]))
    assert [float(row["speed_m_s"]) for row in tracks] == pytest.approx([10, 10, 10, 0], abs=0.3)
    assert [float(row["length_m"]) for row in tracks] == pytest.approx([4.4] * 4, abs=0.3)
    assert (float(tracks[3]["last_x"]), float(tracks[3]["last_y"])) == pytest.approx(
        (120, 118), abs=1.5
    )
    assert {(r["first_time"], r["last_frame"]) for r in tracks} == {("0.0", str(24 - stride))}
    rows = read_csv("out/flight.csv")
    assert [int(row["frame"]) for row in rows] == np.repeat(range(0, 24, stride), 4).tolist()
    assert {row["track_id"] for row in rows} == {row["track_id"] for row in tracks}


def test_annotated_video_shows_trails_and_lines(flight):
    run_with_backend(
        flight, "--lines", write_layer("l.geojson", "LineString", {"a": LINE}), "--frame-stride", 2
    )
    with Video("out/flight.boxes.mp4") as video:
        frames = list(video)
    assert [frame.time for frame in frames] == pytest.approx(np.arange(12) / 5)
    assert frames[0].pixels[25:40, 119:121].mean() > 140  # The line is white.
    yellow = frames[3].pixels[45:85, 58:68].astype(int)  # The cars have left this region.
    assert (yellow[..., 0] - yellow[..., 2]).max() > 50


def test_tables_keep_earlier_videos_and_resume_depends_on_the_lines(flight):
    Path("tracks.mp4").write_bytes(flight.read_bytes())
    options = (
        "--lines",
        write_layer("l.geojson", "LineString", {"a": LINE}),
        "--resume",
        "--frame-stride",
        4,
        *CSV,
    )
    run_with_backend(flight, *options)
    run_with_backend("tracks.mp4", *options)
    assert {row["video"] for row in read_csv("out/tracks.csv")} == {"flight", "tracks-2"}
    files = read_files()
    assert "1 skipped" in run_with_backend(flight, *options) and read_files() == files
    write_layer("l.geojson", "MultiLineString", {"a": [[(120, -60), (120, -140)]]})  # as in QGIS
    assert " 0 skipped" in run_with_backend(flight, *options)
    counts = read_line_counts()
    assert (counts["flight", "right"], counts["tracks-2", "right"]) == (1, 2)


def test_zone_counts_of_images_and_videos_do_not_replace_each_other(flight):
    zones = write_layer("zones.geojson", "Polygon", {"north": ZONE})
    run_with_backend(flight, save_image("a.png"), "--zones", zones, "--frame-stride", 4, *CSV)
    assert (
        "coverage" in read_csv("out/zones.csv")[0]
        and read_csv("out/zones-2.csv")[0]["total"] == "2"
    )


def test_no_track_counts_boxes_and_removes_the_tracks(flight):
    assert "have no track" in run_with_backend(flight, "--frame-stride", 12, *CSV)
    assert read_csv("out/tracks.csv") == []
    assert "Found 8 blob" in run_with_backend(flight, "--frame-stride", 12, "--no-track", *CSV)
    assert "track_id" not in read_csv("out/flight.csv")[0] and not Path("out/tracks.csv").exists()


@pytest.mark.parametrize(
    ("geometry_type", "coordinates", "options", "message"),
    [
        ("Polygon", ZONE, (), "feature 1 is not a single line"),
        ("LineString", ZONE[0], (), "feature 1 is closed"),
        ("LineString", [(5, 5), (5, 5)], (), "feature 1 is not a single line"),
        ("LineString", [(8.5, 47.3), (8.501, 47.3)], (), "has map coordinates"),
        ("LineString", LINE, ("--no-track",), "omit --no-track"),
        ("LineString", LINE, ("--frame-stride", 0), "frame_stride must be"),
    ],
)
def test_invalid_lines_and_options_are_reported(
    flight, geometry_type, coordinates, options, message
):
    lines = write_layer("lines.geojson", geometry_type, {"a": coordinates})
    assert message in run_with_backend(flight, "--lines", lines, *options, status=1)


def test_video_url_needs_no_range_requests_and_leaks_no_credentials(flight, monkeypatch):
    data, paths = flight.read_bytes(), []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            paths.append(self.path)
            expected = "Basic " + base64.b64encode(b"user:SECRET").decode()
            if self.headers["Authorization"] != expected or "missing" in self.path:
                return self.send_error(404)
            self.send_response(200)
            self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            self.wfile.write(data[:1000] if len(paths) == 1 else data)

        def log_message(self, *args):
            pass

    monkeypatch.setattr(gdal_files, "_RETRY_SECONDS", (0, 0))
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        urls = [
            f"http://user:SECRET@127.0.0.1:{server.server_port}/{name}.mp4?token=SECRET"
            for name in ("a b", "missing")
        ]
        log = run_with_backend(*urls, "--frame-stride", 4, *CSV, status=1)
        server.shutdown()
    assert (
        "Found 4 blob" in log
        and "missing.mp4: cannot be downloaded (HTTP response code: 404" in log
    )
    assert len(paths) == 3 and "SECRET" not in log
    assert not any(b"SECRET" in p.read_bytes() for p in Path("out").rglob("*") if p.is_file())


def test_crossings_of_a_polyline_match_shapely():
    rng = np.random.default_rng(0)
    vertices, (starts, ends) = np.array([(2.0, 2), (5, 7), (8, 3)]), rng.uniform(0, 10, (2, 300, 2))
    steps = shapely.linestrings(np.stack([starts, ends], 1))
    intersections = shapely.intersection(steps, shapely.LineString(vertices))
    crossings = find_crossings(starts, ends, vertices)
    assert np.array_equal(abs(crossings), shapely.get_num_coordinates(intersections) % 2)
    assert np.array_equal(crossings, -find_crossings(ends, starts, vertices))


@pytest.mark.parametrize(
    ("positions", "expected"),
    [
        ([80, 110, 121, 119, 121, 119, 122, 160], [0, 1]),
        ([119, 121] * 4 + [121], [0, 0]),
        ([80, 120, 160, 120, 80], [1, 1]),
        ([80, 100, 122], [0, 1]),
    ],
    ids=["waits on the line", "parked on the line", "returns", "ends on the line"],
)
def test_line_counts_ignore_jitter_and_use_the_voted_class(positions, expected):
    counter = TrackCounter(["car", "bus"], None, np.zeros(0, object), shapely.linestrings([LINE]))
    for number, x in enumerate(positions):
        corners = boxes_to_corners(np.array([(x, 80, 30, 12, 0.0)]))
        info = SourceInfo(size=FRAME_SIZE, frame=FrameInfo(number, number / 10, np.eye(3)))
        labels, columns = np.array([int(number == 0)]), dict(track_id=np.array([1]))
        counter.add_frame(
            Detections(corners, np.ones(1), labels, ["car", "bus"], None, columns, info)
        )
    assert counter.finish()["class"].tolist() == ["car"]
    assert counter.line_counts[0].tolist() == [[count, 0] for count in expected]
