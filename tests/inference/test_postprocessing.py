import copy

import numpy as np
import pytest
import torch
from helpers import compute_match_fraction, make_image
from model_helpers import build_test_model, detect_images

from fred.evaluation.rotation import count_matches
from fred.geometry import (
    boxes_to_corners,
    canonicalize_corners,
    compute_min_area_rectangle,
    compute_polygon_area,
    corners_to_boxes,
)
from fred.inference.postprocessing import (
    Decoding,
    RawPredictions,
    decode_rectangles,
    postprocess_boxes,
    square_round_objects,
)
from fred.layers import Grid


def make_predictions(boxes, scores, shape, to_array=np.asarray):
    """Return voted predictions of one class at the first cells of a feature map."""
    grid, count = Grid.from_maps([torch.zeros(1, 1, *shape)], [8]), len(boxes)
    neighbors = grid.find_neighbors(torch.arange(count), grid.length).numpy()
    points, scores = boxes_to_corners(np.array(boxes, float)), np.array(scores)[:, None]
    corners, duplicates = decode_rectangles(*map(to_array, (points, scores, neighbors)))
    return RawPredictions(
        scores, points, corners, np.eye(count, 2), duplicates, np.zeros(count, int)
    )


@pytest.fixture
def gated_model(trained_model):
    """The trained model with every decoding step, and a gate that closes at some locations."""
    model = copy.deepcopy(trained_model)
    model.head.gate[-1].weight.data *= 5
    model.head.gate[-1].bias.data -= 3
    model.round_classes = [0]
    return model


def test_decoding_is_equivariant(gated_model):
    original, rotated = detect_images(gated_model, make_image(), np.rot90(make_image()))
    match_count, total = count_matches(
        original, rotated, (320, 256), 90, max_distance=0.05, score=0.001
    )
    assert match_count == total >= 5


def test_boxes_do_not_depend_on_score_threshold(gated_model):
    (unfiltered,) = detect_images(gated_model, make_image())
    gated_model.test_score_thresh = threshold = float(np.sort(unfiltered.scores)[-8]) - 1e-4
    assert (
        compute_match_fraction(
            detect_images(gated_model, make_image())[0], unfiltered[unfiltered.scores > threshold]
        )
        == 1
    )


@torch.no_grad()
def test_gate_skips_only_locations_below_threshold(gated_model):
    batch, _ = gated_model.preprocess([torch.tensor(make_image()).permute(2, 0, 1)])
    full = gated_model.predict(batch, None).scores
    min_score = full.amax(1).quantile(0.99)
    sparse = gated_model.predict(batch, min_score).scores
    assert (gated_model.head.compute_score_caps(gated_model.forward_dense(batch)) < min_score).any()
    assert torch.allclose(
        sparse[sparse.amax(1) > min_score], full[full.amax(1) > min_score], atol=1e-5
    )


@pytest.mark.parametrize("to_array", [np.asarray, torch.as_tensor])
def test_voting_averages_duplicates_but_not_adjacent_objects(to_array):
    # One object in two parameterizations, an adjacent one, and a copy of that in the next row.
    boxes = [[10, 8, 40, 8, 88], [10, 8, 8, 40, 2], [19, 8, 40, 8, 90], [19, 9, 40, 8, 90]]
    predictions = make_predictions(boxes, [0.8, 0.8, 0.8, 0.9], (2, 3), to_array)
    first, second, third, _ = corners_to_boxes(np.asarray(predictions.corners))
    assert 88.5 < first[4] < 90 and -90 < second[4] < -88.5
    assert np.allclose([first[:4], third[:4]], [boxes[0][:4], boxes[2][:4]], atol=1e-3)
    assert [set(column.tolist()) for column in predictions.duplicates.T] == [
        {0, 1},
        {0, 1},
        {2},
        {3},
    ]


def test_canonical_corner_order_matches_detectron2():
    angles = [*np.random.uniform(-180, 180, 40), *range(-180, 180, 45)]
    boxes = [[5, 7, w, h, angle] for w, h in ((30, 8), (8, 30), (9, 9)) for angle in angles]
    corners = boxes_to_corners(np.array(boxes))
    for ordered in (corners, corners[:, ::-1]):
        assert np.allclose(
            canonicalize_corners(ordered), boxes_to_corners(corners_to_boxes(corners))
        )


def test_only_round_point_sets_of_round_classes_become_squares():
    angles = torch.arange(9) * 2 * torch.pi / 9 + 0.4
    disk = 10 * torch.stack([angles.cos(), angles.sin()], 1)
    square = boxes_to_corners(torch.tensor([0.0, 0, 20, 20, 30]))[torch.arange(9) % 4]
    points = torch.stack([disk, disk, square])
    before = compute_min_area_rectangle(points)
    after = square_round_objects(before, points, torch.tensor([True, False, True]))
    _, _, width, height, angle = corners_to_boxes(after[0])
    assert torch.equal(after[1:], before[1:]) and abs(angle) < 1e-3
    assert width == pytest.approx(height) and width == pytest.approx(
        compute_polygon_area(before[0]).sqrt()
    )


def test_detection_count_is_not_capped_at_a_few_thousand():
    model = build_test_model("nano", "model.test_nms_thresh=0.95").eval()
    model.head.classifier.bias.data[0] = 2
    assert len(detect_images(model, np.random.randint(0, 256, (512, 512, 3), np.uint8))[0]) >= 3600


@torch.no_grad()
def test_score_cap_preserves_class_order(gated_model):
    gated_model.head.gate[-1].weight.data.zero_()
    gated_model.head.gate[-1].bias.data.fill_(-20)
    dense = gated_model.forward_dense(
        gated_model.preprocess([torch.tensor(make_image()).permute(2, 0, 1)])[0]
    )
    head, rows = gated_model.head, dense.get_all_rows()
    scores = head.compute_scores(dense, rows, head.compute_score_caps(dense))
    assert torch.equal(scores.argmax(1), head.classify(dense, rows).argmax(1))


@pytest.mark.parametrize(("width", "score"), [(33, 0.9), (12, 0.8)])
def test_box_is_suppressed_only_by_duplicate_on_the_image(width, score):
    predictions = make_predictions([[20, 15, 40, 20, 0], [24, 15, 40, 20, 0]], [0.8, 0.9], (1, 2))
    decoding = Decoding([8, 16, 32], 0.3, True, [])
    (boxes,) = postprocess_boxes(predictions, [(33, width)], 0.1, decoding)
    assert boxes.scores.tolist() == pytest.approx([score])
    assert boxes.heading_vectors.min() > 0  # duplicates average their heading vectors
