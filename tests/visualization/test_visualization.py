"""Visualization of boxes, captions and text."""

import io
import pickle
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest
import shapely
from helpers import make_image
from output_helpers import save_image
from PIL import Image

from fred.geometry import boxes_to_corners
from fred.imagery.images import open_scene
from fred.structures.detections import Detections
from fred.visualization.boxes import draw_boxes, draw_scene
from fred.visualization.fonts import find_font_file, render_text_mask
from fred.visualization.png import encode_png, is_fred_visualization
from fred.visualization.previews import save_visualization

GRAY = np.full((512, 640, 3), 100, np.uint8)


def make_detections(rows, **columns):
    corners = boxes_to_corners(np.array(rows, float))
    count = len(corners)
    columns = {name: np.array(values) for name, values in columns.items()}
    return Detections(corners, np.ones(count), np.zeros(count, int), ["bicycle"], None, columns)


def test_visualization_shows_boxes_and_downscales_large_scenes(detector, monkeypatch):
    monkeypatch.setattr("fred.visualization.boxes._MAX_SIDE", 640)
    detections = detector(make_image())
    detections = replace(detections, corners=detections.corners * 4, points=detections.points * 4)
    save_visualization(
        Path("a.png"), open_scene(np.zeros((1024, 1280, 3), np.uint8)), detections, points=True
    )
    drawn = np.array(Image.open("a.png")).max(2)
    assert drawn.shape[1] == 640 and (drawn > 0).mean() < 0.3
    x, y = (
        ((detections.corners[:, 2] + detections.corners[:, 3]) / 4)
        .astype(int)
        .clip(1, [638, 510])
        .T
    )
    assert all(drawn[j - 1 : j + 2, i - 1 : i + 2].any() for i, j in zip(x, y, strict=True))


@pytest.mark.parametrize("crowded", [False, True])
def test_text_never_covers_a_box(crowded):
    small = [(x, y, 16, 10, 0) for x in (290, 310, 330) for y in (160, 175, 10)]
    grid = [(x, y, 16, 10, 0) for x in range(10, 640, 20) for y in range(8, 512, 15)]
    detections = make_detections(
        grid if crowded else [(310, 230, 90, 80, 0), (20, 10, 16, 10, 0), *small]
    )
    drawn = draw_scene(open_scene(GRAY), detections)
    for (left, top), (right, bottom) in detections.corners[:, [0, 2]].astype(int):
        assert (drawn[top + 2 : bottom - 2, left + 2 : right - 2] == 100).all()
    if crowded:  # the legend is below the image
        assert drawn[512:].any()
    else:  # the large box has its caption below it, and the legend has moved to the right
        assert drawn.shape == GRAY.shape and (drawn[275:288, 280:340] < 50).any()
        assert (drawn[:14, 600:] < 50).any()


@pytest.mark.parametrize("heading, tip", [(90, (345, 250)), (0, (300, 231)), (270, (255, 250))])
def test_arrowhead_marks_the_front(heading, tip):
    rows = [(300, 250, 80, 24, 0)] * 31  # too many for captions
    without_arrows = draw_boxes(GRAY, make_detections(rows, heading=[np.nan] * 31))
    changed = (
        draw_boxes(GRAY, make_detections(rows, heading=[heading] * 31)) != without_arrows
    ).any(2)
    assert np.argwhere(changed).mean(0)[::-1] == pytest.approx(tip, abs=3)


def test_pixels_outside_labeled_area_are_dimmed():
    area = shapely.box(0, 0, 300, 300) - shapely.box(100, 100, 150, 150)
    drawn = draw_boxes(GRAY, Detections.join([], []), area=area)[..., 0]
    assert (drawn[50, 50], drawn[125, 125], drawn[400, 400]) == (100, 50, 50)
    assert drawn[200, 299:301].max() > 150


def test_text_in_any_script_is_rendered_or_escaped():
    assert (render_text_mask("\U000f0001", 12) == render_text_mask("\\U000f0001", 12)).all()
    if not find_font_file("船"):
        pytest.skip("no Chinese font is installed")
    masks = [render_text_mask(character, 16) for character in "船车éè"]
    assert len({mask.tobytes() for mask in masks}) == 4 and all(m.shape[1] <= 17 for m in masks)


def test_detections_render_in_a_notebook_and_pickle_without_pixels(detector):
    pixels = make_image((640, 320))
    Image.fromarray(pixels).save("a.png")

    def compute_unchanged_fraction(detections):
        rendered = np.array(Image.open(io.BytesIO(detections._repr_png_())))
        return (rendered[:320] == pixels).all(2).mean()

    from_array, from_file = detector(pixels), detector("a.png")
    assert 0.5 < compute_unchanged_fraction(from_array[:5]) < 1
    assert compute_unchanged_fraction(pickle.loads(pickle.dumps(from_file))) > 0.5
    assert len(pickle.dumps(from_array)) < pixels.nbytes / 10
    assert compute_unchanged_fraction(pickle.loads(pickle.dumps(from_array))) < 0.1


def test_detections_without_a_source_have_no_notebook_rendering():
    assert make_detections([(50, 50, 20, 10, 0)])._repr_png_() is None


def test_png_is_lossless_and_marked():
    pixels = make_image()[::-1]
    Path("marked.png").write_bytes(encode_png(pixels))
    assert np.array_equal(Image.open("marked.png"), pixels)
    assert is_fred_visualization(Path("marked.png"))
    assert not is_fred_visualization(Path(save_image("unmarked.png")))


@pytest.mark.torch
def test_oriented_visualizer_matches_draw_boxes(detector):
    from detectron2.utils.visualizer import Visualizer

    from fred.inference.drawing import OrientedVisualizer

    pixels = cv2.imread(save_image("a.png"))[..., ::-1]
    detections = detector(pixels)
    visualizer = OrientedVisualizer(pixels, scale=2)
    assert isinstance(visualizer, Visualizer)
    expected = draw_boxes(pixels.repeat(2, 0).repeat(2, 1), detections, zoom=2)
    assert (visualizer.draw_detections(detections).get_image() == expected).mean() > 0.99
    visualizer.draw_ground_truth(detections.corners + 9)
    assert 0.8 < (visualizer.render() == expected).mean() < 0.99
