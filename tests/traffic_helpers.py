"""Generated traffic for tests: boxes with known tracks, and videos of them for `BlobBackend`."""

import json
from dataclasses import replace
from pathlib import Path
from unittest import mock

import cv2
import numpy as np
from helpers import FIXTURE_MODEL, run_fred
from scene_helpers import BlobBackend
from video_helpers import write_video

from fred.data.synthetic import make_scene
from fred.geometry import boxes_to_corners, compute_long_axes
from fred.inference.detector import Detector

FRAME_SIZE = 240, 160


def make_texture(size, seed=0):
    """Return dark (H, W, 3) noise, which has corners but no blobs."""
    noise = np.random.default_rng(seed).integers(20, 130, (size[1] // 6, size[0] // 6), np.uint8)
    return (
        cv2.resize(noise, size, interpolation=cv2.INTER_CUBIC).clip(0, 140)[..., None].repeat(3, 2)
    )


def draw_blobs(pixels, boxes):
    """Return a copy of `pixels` with bright boxes, given as (cx, cy, w, h, degrees)."""
    pixels = pixels.copy()
    for corners in boxes_to_corners(np.array(boxes, float).reshape(-1, 5)):
        cv2.fillConvexPoly(pixels, (corners - 0.5).round().astype(np.int32), (255, 90, 90))
    return pixels


def write_flight(name="flight.mp4", frame_count=24, **options):
    """Film two cars that drive right at 50 px/s, one that drives left, and one that is parked.

    The camera pans and rotates. In the first frame, all moving cars are 60 px from x = 120.
    """
    ground, frames = make_texture((440, 360)), []
    for number in range(frame_count):
        cars = [(60 + 5 * number, 50), (60 + 5 * number, 72), (180 - 5 * number, 95), (120, 118)]
        pixels = draw_blobs(ground, [(x + 100, y + 100, 22, 10, 0) for x, y in cars])
        view = cv2.getRotationMatrix2D((220, 180), 1.5 * number, 1)
        view[:, 2] -= 100 + 0.7 * number, 100
        frames.append(cv2.warpAffine(pixels, view, FRAME_SIZE))
    return write_video(name, frames, codec_options={"preset": "ultrafast", "crf": "12"}, **options)


def write_example_flight(name):
    """Write the manual's video: the fixture model's vehicles, 3 driving right and 2 left."""
    scene, labels = make_scene(np.random.default_rng(4), (512, 512))
    boxes = labels.corners[labels.classes == "vehicle"]
    box = boxes[compute_long_axes(boxes)[1].argmax()].astype(np.float32)
    sprite_box = np.float32([(30, 2), (30, 14), (2, 14)])
    sprite = cv2.warpAffine(scene, cv2.getAffineTransform(box[:3] - 0.5, sprite_box), (33, 17))
    ground, frames = make_texture((340, 260)) // 4 + np.uint8((85, 100, 60)), []
    for number in range(16):
        pixels = ground.copy()
        for x, y, speed in [
            (80, 150, 7),
            (120, 150, 7),
            (90, 175, 8),
            (200, 75, -7),
            (190, 100, -6),
        ]:
            left = x + speed * number
            pixels[y : y + 17, left : left + 33] = sprite if speed > 0 else sprite[::-1, ::-1]
        view = cv2.getRotationMatrix2D((170, 130), number, 1)
        view[:, 2] -= 50 + number / 2, 50
        frames.append(cv2.warpAffine(pixels, view, FRAME_SIZE))
    return write_video(name, frames, codec_options={"preset": "ultrafast", "crf": "12"})


def write_layer(path, geometry_type, coordinates_by_name):
    features = [
        dict(
            type="Feature",
            geometry=dict(type=geometry_type, coordinates=coordinates),
            properties=dict(name=name),
        )
        for name, coordinates in coordinates_by_name.items()
    ]
    Path(path).write_text(json.dumps(dict(type="FeatureCollection", features=features)))
    return path


class SizeSensitiveBackend(BlobBackend):
    """Like a trained model, gives high scores only to blobs of about 30 px."""

    def _detect_blobs(self, tile):
        detections = super()._detect_blobs(tile)
        lengths = np.linalg.norm(np.diff(detections.corners[:, :3], axis=1), axis=2).max(1)
        return replace(detections, scores=0.9 * np.exp(-(np.log((lengths + 1) / 30) ** 2) / 0.8))


def run_with_backend(*args, backend=None, command="detect", status=0):
    """Run a `fred` command with a backend that has no network, and return its log."""
    detector = Detector(backend or BlobBackend())
    with mock.patch.object(Detector, "load", return_value=detector):
        result = run_fred(command, "--weights", FIXTURE_MODEL, "--output", "out", *args)
    assert result.status == status, result.err
    return result.out + result.err
