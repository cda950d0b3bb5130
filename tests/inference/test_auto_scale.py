"""The choice of a scale from an image's pixels."""

from pathlib import Path

import cv2
import numpy as np
import pytest
from helpers import compute_match_fraction
from output_helpers import read_csv
from PIL import Image
from traffic_helpers import SizeSensitiveBackend, draw_blobs, run_with_backend
from video_helpers import write_video

from fred.geometry import boxes_to_corners
from fred.inference.detector import Detector


def make_boxes(length):
    return [(x, y, length, length / 2.5, 0) for x in (90, 250, 410) for y in (110, 290)]


def make_frame(length):
    return draw_blobs(np.full((400, 500, 3), 60, np.uint8), make_boxes(length))


def save_frames(directory, lengths):
    Path(directory).mkdir(parents=True)
    for index, length in enumerate(lengths):
        Image.fromarray(make_frame(length)).save(f"{directory}/{index:02}.png", compress_level=1)


@pytest.mark.parametrize(("length", "scale"), [(65, 0.5), (90, 0.35), (125, 0.25)])
def test_large_objects_select_a_smaller_scale(length, scale, caplog):
    detector, frame = Detector(SizeSensitiveBackend()), make_frame(length)
    detections = detector(frame, score=0.7)
    assert len(detections) == 6 and f"factor of {scale}," in caplog.text
    assert compute_match_fraction(detections, detector(frame, scales=[scale], score=0.7)) == 1
    assert not len(detector(frame, scales=[1], score=0.7))


def test_probe_of_ordinary_objects_runs_no_additional_tile():
    probed, fixed = SizeSensitiveBackend(), SizeSensitiveBackend()
    detections = Detector(probed)(make_frame(30))
    assert compute_match_fraction(detections, Detector(fixed)(make_frame(30), scales=[1])) == 1
    assert sorted(probed.shapes) == sorted(fixed.shapes)


def test_known_resolution_replaces_the_probe():
    backend = SizeSensitiveBackend(gsd=(0.1, 0.5))
    assert not len(Detector(backend)(make_frame(125), gsd=0.2))
    assert len(Detector(SizeSensitiveBackend())(make_frame(125), gsd=0.2)) == 6  # It has no range.


def test_one_large_object_does_not_set_the_scale():
    class LargeObjectBackend(SizeSensitiveBackend):
        def _detect_blobs(self, tile):
            detections = super()._detect_blobs(tile)
            detections.scores[:] = 0.9 if tile.shape[1] < 200 else 0
            return detections

    frame = draw_blobs(np.full((400, 500, 3), 60, np.uint8), [(250, 200, 300, 200, 0)])
    assert not len(Detector(LargeObjectBackend())(frame))


def test_directory_is_probed_once_and_resumes_with_its_scale():
    save_frames("flight", [90] * 19 + [0])
    backend = SizeSensitiveBackend()
    log = run_with_backend("flight", "--format", "table", backend=backend)
    assert "Scale of 20 input(s): 0.35, from the sizes" in log and "114 blob" in log
    assert backend.shapes.count((100, 125, 3)) == 3  # Only the sample is run at scale 0.25.
    options = "--format", "table", "--resume"
    assert "20 skipped" in run_with_backend("flight", *options, backend=backend)
    save_frames("other", [30])
    run_with_backend("other", *options, backend=backend)
    assert len(read_csv("out/detections.csv")) == 120
    assert " 0 skipped" in run_with_backend(
        "flight/00.png", *options, "--scales", "1", backend=backend
    )


def test_mixed_directory_is_probed_image_by_image():
    save_frames("mixed", [125, 24, 125, 24])
    log = run_with_backend("mixed", "--format", "csv", backend=SizeSensitiveBackend())
    assert "2 input(s): 0.25," in log and "2 input(s): 1," in log and "24 blob" in log


def test_evaluate_and_predict_batch_use_the_scale_of_detect():
    save_frames("data/images", [125] * 3)
    Path("data/labelTxt").mkdir()
    corners = boxes_to_corners(np.array(make_boxes(125), float)).reshape(-1, 8)
    for index in range(3):
        lines = [" ".join(map(str, row)) + " blob 0\n" for row in corners]
        Path(f"data/labelTxt/{index:02}.txt").write_text("".join(lines))
    backend = SizeSensitiveBackend()
    log = run_with_backend("data", "--json", backend=backend, command="evaluate")
    assert '"recall": 100' in log and "3 image(s): 0.25" in log
    assert [len(d) for d in Detector(backend).predict_batch("data/images")] == [6] * 3


def test_video_that_starts_empty_is_probed_at_a_later_frame():
    frames = [make_frame(0)] * 4 + [make_frame(125)] * 6
    write_video("flight.mp4", frames, codec_options={"g": "2", "preset": "ultrafast"})
    log = run_with_backend("flight.mp4", "--format", "csv", backend=SizeSensitiveBackend())
    assert "1 input(s): 0.25," in log and "Found 6 blob" in log


@pytest.mark.slow
def test_bundled_model_detects_enlarged_cars(bundled_detector, real_data):
    pixels = np.array(Image.open(real_data / "dota-scenes/images/P0056.png").convert("RGB"))
    expected = bundled_detector(pixels, classes=["small-vehicle", "large-vehicle"])
    enlarged = bundled_detector(cv2.resize(pixels, None, fx=3, fy=3))
    enlarged.corners = enlarged.corners / 3
    assert compute_match_fraction(expected, enlarged, 8, 1) > 0.75
