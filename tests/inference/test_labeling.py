"""Oriented boxes for point and line labels."""

import csv
from pathlib import Path

import numpy as np
import pytest
from helpers import FIXTURE_MODEL, compute_shapely_iou, run_fred
from label_files import write_dataset_directory
from PIL import Image

from fred.data.synthetic import make_scene
from fred.geometry import boxes_to_corners, compute_heading_vectors
from fred.inference.labeling.point_to_obb import (
    estimate_size_priors,
    fit_to_points,
    rank_candidates,
)
from fred.labels.dataset import checked, read_dataset
from fred.labels.formats.labels import Labels
from fred.labels.formats.shapes import Shape, make_line, make_point
from fred.labels.report import Report
from fred.structures.detections import Detections


def fit_boxes(shapes, boxes, scores):
    """Return the boxes and scores for the points and lines among `shapes`."""
    labels = Labels(Path("a.csv"), "CSV")
    for shape in shapes:
        labels.add("a.csv", shape, "boat")
    sample = labels.to_sample("a", None, Report())
    corners = boxes_to_corners(np.reshape(boxes, (-1, 5)).astype(float))
    detections = Detections(corners, np.array(scores), np.zeros(len(scores), int), ["ship"])
    candidates = rank_candidates(sample, detections)
    priors = estimate_size_priors([sample], [candidates])
    return fit_to_points(sample.select(sample.is_unsized), candidates, priors)


def assert_boxes(corners, expected):
    assert compute_shapely_iou(corners, boxes_to_corners(np.array(expected, float))).min() > 0.95


def test_box_around_two_points_loses_to_their_own_boxes():
    separate = [(50, 50, 60, 10, 0), (50, 62, 60, 10, 0)]
    points = make_point(50, 51), make_point(50, 61)
    corners, scores = fit_boxes(points, [*separate, (50, 56, 60, 24, 0)], [0.2, 0.2, 0.6])
    assert_boxes(corners, separate)
    assert scores == pytest.approx([0.2, 0.2])


def test_point_without_detection_gets_the_size_of_the_drawn_boxes():
    drawn = Shape(boxes_to_corners(np.array([200.0, 200, 40, 8, 30])))
    corners, scores = fit_boxes([drawn, make_point(50, 60)], [(90, 60, 30, 30, 0)], [0.9])
    assert_boxes(corners, [(50, 60, 40, 8, 0)])
    assert scores.tolist() == [0]


def test_line_gives_length_and_heading_and_the_model_gives_width():
    boxes = [(50, 52, 57, 12, 88), (50, 50, 25, 22, 30)]
    corners, _ = fit_boxes([make_line(50, 20, 50, 80)], boxes, [0.1, 0.9])
    assert_boxes(corners, [(50, 50, 60, 12, 90)])
    assert compute_heading_vectors(corners)[0] == pytest.approx([0, 30])


def test_labels_get_boxes_if_the_model_detects_nothing():
    corners, scores = fit_boxes([make_point(50, 60), make_line(0, 0, 40, 0)], [], [])
    assert_boxes(corners, [(50, 60, 32, 16, 0), (20, 0, 40, 20, 0)])
    assert not scores.any()


def test_convert_gives_each_click_a_box_and_lists_the_doubtful():
    pixels, ground_truth = make_scene(np.random.default_rng(3), (320, 256))
    clicks = ground_truth.corners.mean(1) + (1, -1)
    rows = [f"{x},{y},{name}\n" for (x, y), name in zip(clicks, ground_truth.classes, strict=True)]
    data = write_dataset_directory({"a.csv": "".join(["x,y,class\n", *rows, "160,320,buoy\n"])})
    padded = np.pad(pixels, ((0, 100), (0, 0), (0, 0)), constant_values=90)
    Image.fromarray(padded).save(data / "images/a.png")

    result = run_fred("convert", data, "out", "--format", "coco", "--weights", FIXTURE_MODEL)
    assert result.status == 0, result.err
    (sample,) = checked(read_dataset("out")).samples
    assert list(sample.classes) == [*ground_truth.classes, "buoy"]
    assert np.median(compute_shapely_iou(sample.corners[:-1], ground_truth.corners)) > 0.8
    assert sample.extras["model_labelled"].all()
    assert "model-labeled" in Path("out/README.txt").read_text()
    review = list(csv.DictReader(Path("out/review.csv").read_text().splitlines()))
    assert len(review) < len(rows) / 3 and review[-1]["original"].endswith(f":{len(rows) + 2}")
