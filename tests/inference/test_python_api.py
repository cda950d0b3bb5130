"""The input types of `Detector`, its iterators, and the conversions of `Detections`."""

import io
import json
import pickle
from pathlib import Path

import cv2
import numpy as np
import pytest
from helpers import compute_corner_error, write_raster
from output_helpers import UTM, read_csv
from PIL import Image
from scene_helpers import BlobBackend
from traffic_helpers import draw_blobs, make_texture, write_flight

from fred import Detections, InputError
from fred.geometry import boxes_to_corners
from fred.inference.detector import Detector

PIXELS = draw_blobs(make_texture((200, 120)), [(50, 40, 40, 14, 30), (150, 80, 30, 12, -60)])


@pytest.fixture
def blob_detector():
    return Detector(BlobBackend())


def encode_image(image, format_name="PNG", **options):
    image.save(buffer := io.BytesIO(), format_name, **options)
    return buffer.getvalue()


def test_bytes_and_pillow_images_give_the_boxes_of_an_array(blob_detector):
    image, exif = Image.fromarray(PIXELS), Image.Exif()
    exif[0x0112] = 6
    rotated = encode_image(image.rotate(90, expand=True), exif=exif)
    sources = [
        *(encode_image(image), bytearray(encode_image(image, "TIFF")), rotated),
        *(image, image.convert("RGBA"), image.quantize(), image.convert("CMYK")),
        Image.open(io.BytesIO(rotated)),
    ]
    expected = blob_detector(PIXELS).corners
    for detections in blob_detector.predict_batch(sources):
        assert np.array_equal(detections.corners, expected)
    assert sources[-1].size == (120, 200)


def test_geotiff_bytes_keep_their_georeference(blob_detector):
    path = Path(write_raster("a.tif", PIXELS, **UTM))
    detections = blob_detector(path.read_bytes())
    assert detections.__geo_interface__ == blob_detector(path).__geo_interface__
    assert detections.plot().shape == PIXELS.shape


@pytest.mark.parametrize(
    "data",
    [b"", b"<VRTDataset/>", b"II*\0abc", encode_image(Image.fromarray(PIXELS))[:900]],
    ids=range(4),
)
def test_invalid_bytes_raise_input_error(blob_detector, data):
    with pytest.raises(InputError, match="^the image: "):
        blob_detector(data)


def test_predict_batch_is_lazy_and_keeps_the_order(blob_detector):
    Path("images").mkdir()
    for name, width in (("b", 200), ("a", 100)):
        Image.fromarray(PIXELS[:, :width]).save(f"images/{name}.png")
    sources = iter([PIXELS[:5], "images", PIXELS[:, :100], "missing.png"])
    results = blob_detector.predict_batch(sources)
    assert len(next(results)) == 0 and sources.__length_hint__() == 3
    assert [len(next(results)) for _ in range(3)] == [1, 2, 1]
    with pytest.raises(InputError, match="missing.png"):
        next(results)
    assert [len(d) for d in blob_detector.predict_batch(np.stack([PIXELS] * 3))] == [2] * 3
    assert [len(d) for d in blob_detector.predict_batch(PIXELS)] == [2]


def test_track_yields_frames_that_can_be_plotted(blob_detector):
    frames = []
    for detections in blob_detector.track(write_flight(frame_count=10), frame_stride=2):
        assert sorted(detections.track_ids) == [1, 2, 3, 4]
        assert detections.plot().shape == (160, 240, 3)
        frames.append(detections)
    assert [d.frame[:2] for d in frames] == [(n, pytest.approx(n / 10)) for n in range(0, 10, 2)]
    assert pickle.loads(pickle.dumps(frames[1]))[:2].frame.number == 2
    with pytest.raises(InputError, match=r"plot\(image\)"):  # Stored results hold no pixels.
        frames[0].plot()


def test_plot_draws_over_a_temporary_source(blob_detector):
    for make_source in (PIXELS.copy, lambda: Image.fromarray(PIXELS)):
        plotted = blob_detector(make_source()).plot()
        assert 0.5 < (plotted == PIXELS).all(2).mean() < 1
    assert np.array_equal(blob_detector(PIXELS).plot(np.zeros_like(PIXELS))[-1, 0], (0, 0, 0))


def test_save_selects_the_format_by_suffix(blob_detector):
    Image.fromarray(PIXELS).save("a.png")
    detections = blob_detector("a.png")
    for name in ("b.png", "b.JPG", "b.csv", "b.geojson", "b.gpkg"):
        detections.save(f"new/{name}")
    assert np.array_equal(Image.open("new/b.png"), detections.plot())
    assert Image.open("new/b.JPG").format == "JPEG"
    assert [row["image"] for row in read_csv("new/b.csv")] == ["a.png"] * 2
    assert json.loads(Path("new/b.geojson").read_text()) == detections.__geo_interface__
    assert Path("new/b.gpkg").read_bytes().startswith(b"SQLite")
    for name, message in (("a.png", "is the source image"), ("b.xyz", "suffix must be")):
        with pytest.raises(InputError, match=message):
            detections.save(name)


def test_xywhr_is_clockwise_like_opencv():
    boxes = [(50, 60, w, 20, angle) for w in (8, 20, 40) for angle in range(-180, 180, 15)]
    corners = boxes_to_corners(np.array(boxes, float))
    detections = Detections(corners, np.ones(len(boxes)), np.zeros(len(boxes), int), ["car"])
    xywhr = detections.to_xywhr()
    restored = [cv2.boxPoints(((x, y), (w, h), np.degrees(r))) for x, y, w, h, r in xywhr]
    assert np.max(compute_corner_error(np.array(restored), corners)) < 1e-3
    assert (xywhr[:, 2] >= xywhr[:, 3]).all() and detections[:0].to_xywhr().shape == (0, 5)
    assert xywhr[:, 4].min() == -np.pi / 2 and xywhr[:, 4].max() < np.pi / 2
