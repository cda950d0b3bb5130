"""Scores against point labels."""

import json
from pathlib import Path

import numpy as np
import pytest
from helpers import run_fred
from label_files import format_geojson, write_dataset_directory


def evaluate_boxes(files, boxes):
    """Score (class, score, left, top, right, bottom) boxes on the image a.png."""
    rows = [f"a,{n},{s},{a},{b},{c},{b},{c},{d},{a},{d}\n" for n, s, a, b, c, d in boxes]
    Path("boxes.csv").write_text("image,class,score,x1,y1,x2,y2,x3,y3,x4,y4\n" + "".join(rows))
    options = "--detections", "boxes.csv", "--metric", "area", "--output", "report", "--json"
    result = run_fred("evaluate", write_dataset_directory(files), *options)
    assert result.status == 0, result.err
    return json.loads(result.out)


def test_each_box_matches_one_point_that_it_contains():
    points = "x,y,class\n20,20,boat\n26,20,boat\n60,60,boat\n90,90,boat\n"
    boxes = [
        ("boat", 0.9, 10, 10, 30, 30),  # contains the first two points
        ("boat", 0.8, 11, 10, 31, 30),  # takes the second, although the first is nearer
        ("boat", 0.7, 12, 10, 32, 30),  # a duplicate
        ("boat", 0.6, 60.2, 50, 80, 70),  # misses a point by 0.2 px
        ("boat", 0.5, 80, 80, 99, 99),
        ("car", 0.9, 50, 50, 70, 70),
    ]
    scores = evaluate_boxes({"a.csv": points}, boxes)
    boat = scores["per_class"]["boat"]
    assert (boat["precision"], boat["recall"], boat["count_error"]) == (60, 75, 25)
    assert scores["AP50"] == pytest.approx(100 * (1 + 1 + 3 / 5) / 4)
    assert "AP75" not in scores and "AP75" not in boat and "points or lines" in scores["notes"][0]


def test_box_on_a_point_counts_although_it_is_centered_outside_the_area():
    area = format_geojson(np.array([[0, 0], [50, 0], [50, 99], [0, 99]]))
    files = {"a.csv": "x,y\n49,20\n", "area.geojson": area}
    boxes = [("object", 0.9, 45, 15, 65, 25), ("object", 0.9, 45, 55, 65, 65)]
    scores = evaluate_boxes(files, boxes)
    assert scores["recall"] == scores["precision"] == 100


def test_box_labels_keep_their_iou_rule_beside_points():
    files = {
        "labels/a.txt": "10 10 30 11 30 31 10 30 car 0\n10 60 30 61 30 81 10 80 car 0\n",
        "labels/a.csv": "tail_x,tail_y,nose_x,nose_y,class\n50,50,70,50,boat\n",
    }
    boxes = [
        ("car", 0.9, 10, 10, 30, 30),
        ("car", 0.8, 18, 68, 22, 72),
        ("boat", 0.9, 58, 48, 62, 52),
    ]
    per_class = evaluate_boxes(files, boxes)["per_class"]
    assert per_class["car"]["AP75"] == 50 and per_class["boat"]["recall"] == 100
