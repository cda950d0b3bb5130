"""Helpers for scene tests: running `fred detect`, and a backend without a network."""

import csv
import tempfile
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
from helpers import FIXTURE_MODEL, run_fred
from rasterio.transform import from_origin

from fred.imagery.images import open_scene
from fred.structures.detections import Detections
from fred.structures.headings import compute_heading_columns
from fred.structures.model_info import ModelInfo
from fred.structures.pixel_scaling import PixelScaling

UTM = dict(crs="EPSG:32633", transform=from_origin(400_000, 6_650_000, 0.5, 0.5))


def read_scene_pixels(source, **scaling):
    with open_scene(source, PixelScaling(**scaling)) as scene:
        return scene.read()


def save_model_with(**metadata):
    """Save the fixture model with these `ModelInfo` fields replaced, and return its path."""
    from fred.modeling.model_file import load_model, save_model

    model, info = load_model(FIXTURE_MODEL)
    save_model(Path("changed.safetensors"), model, replace(info, **metadata))
    return "changed.safetensors"


def run_detect_command(*args, weights=FIXTURE_MODEL, status=0):
    """Run `fred detect`. Return each CSV file's detections by its stem, and the printed output."""
    directory, detections = Path(tempfile.mkdtemp(dir=".")), {}
    options = [
        "--weights",
        weights,
        "--precision",
        "fp32",
        "--format",
        "csv",
        "--output",
        directory,
    ]
    result = run_fred("detect", *args, *options)
    assert result.status == status, result.err
    for table in directory.glob("*.csv"):
        with table.open(encoding="utf-8-sig", newline="") as file:
            rows = list(csv.DictReader(file))
        columns = {key: np.array([row[key] for row in rows]) for key in (rows or [{}])[0]}
        names = ["plane", "ship", "vehicle", "water-tank"]
        corners = [[(row[f"x{n}"], row[f"y{n}"]) for n in "1234"] for row in rows]
        detections[table.stem] = Detections(
            np.array(corners, float).reshape(-1, 4, 2),
            np.array([row["score"] for row in rows], float),
            np.array([names.index(row["class"]) for row in rows], int),
            names,
            columns=columns,
        )
    return detections, result.out + result.err


class BlobBackend:
    """Detects each bright blob of channel 0. Its front is where channel 1 is bright."""

    stride, nms_threshold, batch_size, device, precision, threads = 32, 0.3, 2, "cpu", "fp32", 1

    def __init__(self, **metadata):
        self.info = ModelInfo(["blob"], tile_size=256, tile_overlap=64, **metadata)
        self.shapes = []  # of the tiles passed to `__call__`

    def __call__(self, tiles, score):
        self.shapes += [tile.shape for tile in tiles]
        return [self._detect_blobs(tile) for tile in tiles]

    def _detect_blobs(self, tile):
        count, regions = cv2.connectedComponents((tile[..., 0] > 160).astype(np.uint8))
        corners, heading_vectors = np.zeros((count - 1, 4, 2)), np.zeros((count - 1, 2))
        for index in range(count - 1):
            points = np.argwhere(regions == index + 1)[:, ::-1]
            corners[index] = cv2.boxPoints(cv2.minAreaRect(points.astype(np.float32))) + 0.5
            marked = points[tile[points[:, 1], points[:, 0], 1] > 160]
            heading_vectors[index] = marked.mean(0) - points.mean(0) if len(marked) else 0
        scores = np.where(heading_vectors.any(1), 0.9, 0.8)
        detections = Detections(corners, scores, np.zeros(count - 1, int), ["blob"])
        detections.columns = compute_heading_columns(detections, heading_vectors, ["blob"])
        detections.columns["row"] = corners[:, 0, 1]
        return detections
