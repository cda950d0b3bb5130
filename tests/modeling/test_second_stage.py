import copy
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import compute_match_fraction, make_image
from model_helpers import add_second_stage, build_test_model, detect_images, make_training_input
from training_helpers import read_last_checkpoint, run_quick_training

from fred.evaluation.rotation import count_matches
from fred.geometry import boxes_to_corners, compute_polygon_iou, corners_to_boxes
from fred.layers import Grid
from fred.modeling.box_frames import BoxFrames
from fred.modeling.location_selection import find_peaks, select_top_rows
from fred.modeling.model_file import load_model, save_model


@pytest.fixture(scope="module")
def model(trained_model):
    return add_second_stage(trained_model)


def test_a_correction_acts_along_the_side_that_the_first_point_marks():
    corners = boxes_to_corners(torch.tensor([[50.0, 60, 40, 10, 90]]))  # The long side is vertical.
    point, correction = torch.tensor([[[51.0, 42]]]), torch.tensor([[1, 0, 4 * np.log(1.5), 0, 0]])
    moved, point = BoxFrames.from_boxes(corners, point).apply_corrections(
        corners, point, correction.float()
    )
    assert point.flatten().tolist() == pytest.approx([51, 28], abs=1e-3)
    assert corners_to_boxes(moved)[0].tolist() == pytest.approx([50, 55, 60, 10, -90], abs=1e-3)


def test_an_untrained_second_stage_keeps_the_boxes(trained_model, model):
    one_stage = copy.deepcopy(trained_model)
    one_stage.test_voting = False
    (before,), (after,) = (
        detect_images(m, make_image()) for m in (one_stage, add_second_stage(trained_model, 0))
    )
    before, after = before[before.scores > 0.4], after[after.scores > 0.4 * 0.85]
    assert len(before) >= 5 and compute_match_fraction(before, after, score_tolerance=1) == 1
    assert (
        compute_match_fraction(before, detect_images(model, make_image())[0], score_tolerance=1)
        == 0
    )


@pytest.mark.parametrize("size", [(256, 256), (301, 200), (211, 333)])
def test_second_stage_is_equivariant(model, size):
    original, *rotated = detect_images(
        model, *(np.rot90(make_image(size), rotations) for rotations in range(4))
    )
    for rotations, detections in enumerate(rotated, 1):
        match_count, total = count_matches(
            original, detections, size, 90 * rotations, max_distance=0.05, score=0.001
        )
        assert match_count == total >= 5


def test_roi_sides_set_the_sample_counts_and_keep_equivariance(trained_model):
    model = add_second_stage(trained_model, sides=[4, 3])
    assert model.head.roi.read_detail.in_features == 4 * 4 * 32
    original, rotated = detect_images(model, make_image(), np.rot90(make_image()))
    match_count, total = count_matches(
        original, rotated, (320, 256), 90, max_distance=0.05, score=0.001
    )
    assert match_count == total >= 5


def test_no_box_depends_on_the_threshold_or_the_batch(model):
    all_detections = detect_images(model, make_image(seed=3), make_image())[1]
    model = copy.deepcopy(model)
    model.test_score_thresh = threshold = float(np.sort(all_detections.scores)[-6]) - 1e-4
    (actual,) = detect_images(model, make_image())
    assert compute_match_fraction(actual, all_detections[all_detections.scores > threshold]) == 1


def test_find_peaks_keeps_one_location_per_adjacent_object():
    boxes = torch.tensor([[10, 8, 40, 8, 88], [11, 13, 8, 40, 2], [19, 8, 40, 8, 90]]).float()
    grid = Grid.from_maps([torch.zeros(1, 1, 2, 2)], [8])
    neighbors = grid.find_neighbors(torch.arange(3), grid.length)
    peaks = find_peaks(torch.tensor([0.7, 0.8, 0.6]), boxes_to_corners(boxes), neighbors)
    assert peaks.tolist() == [False, True, True]


@pytest.mark.parametrize(("length", "count"), [(1000, 125), (64, 8), (65, 9), (1, 1)])
def test_select_top_rows_matches_topk(length, count):
    values = (torch.randperm(length) + 1) / (length + 1)
    assert select_top_rows(values, count).tolist() == sorted(values.topk(count).indices.tolist())
    sparse = values * (values == values.max())
    assert select_top_rows(sparse, count).tolist() == [sparse.argmax(), *[length - 1] * (count - 1)]


@pytest.mark.parametrize("from_scratch", [False, True])
def test_gradients_are_finite_without_objects(trained_model, from_scratch):
    model = add_second_stage(build_test_model("nano") if from_scratch else trained_model, 0).train()
    losses = model([make_training_input((97, 97), [])])
    sum(losses.values()).backward()
    assert losses["loss_roi_box"] == 0 < losses["loss_roi_cls"]
    assert all(parameter.grad.isfinite().all() for parameter in model.head.roi.parameters())


def test_training_widens_boxes_and_suppresses_an_unlabeled_class(trained_model):
    model, (before,) = (
        add_second_stage(trained_model, 0),
        detect_images(trained_model, make_image()),
    )
    labeled = before[(before.scores > 0.3) & (before.labels > 0)]
    boxes = corners_to_boxes(torch.tensor(labeled.corners).float())
    boxes[:, 3] *= 1.5
    sample = make_training_input((256, 320), boxes) | {
        "image": torch.tensor(make_image()).permute(2, 0, 1)
    }
    sample["instances"].gt_classes = torch.tensor(labeled.labels)
    model.requires_grad_(False).train()
    for part in (model.backbone, *model.head.children()):
        part.eval()  # The first stage's norms keep their statistics.
    optimizer = torch.optim.Adam(model.head.roi.requires_grad_().parameters(), 0.002)
    for _ in range(20):
        optimizer.zero_grad()
        sum(model([sample]).values()).backward()
        optimizer.step()
    (after,) = detect_images(model.eval(), make_image())
    pairs = np.broadcast_arrays(boxes_to_corners(boxes).numpy()[:, None], after.corners)
    assert compute_polygon_iou(*pairs).max(1).mean() > 0.8  # The initial IoU is 2/3.
    assert after.scores[after.labels == 0].max(initial=0) < 0.5 < after.scores.max()


@pytest.mark.slow
def test_refit_lowers_the_scores_of_false_positives(trained_model, detector, scenes):
    initial_model, names = add_second_stage(trained_model, 0), detector.class_names
    save_model(Path("start.safetensors"), initial_model, detector.info)
    data = Path(shutil.copytree(scenes / "train", "data"))
    for labels in sorted(data.glob("labelTxt/*"))[1:]:  # The first class becomes mostly background.
        lines = labels.read_text().splitlines(keepends=True)
        labels.write_text("".join(line for line in lines if f" {names[0]} " not in line))
    # The learning rate is 0, so every change comes from the refit.
    settings = "optimizer.lr=0", "train.frozen_norms=1", "dataloader.mapper.crop_size=257"
    options = "--weights", "start.safetensors", "train.refit=1"
    result = run_quick_training(
        data, *options, *settings, "data.val_fraction=0", "data.scale=1", steps=20
    )
    assert "on 40 views" in result.err, result.err

    model = load_model(Path("out/model.safetensors"))[0]
    torch.testing.assert_close(model.state_dict(), read_last_checkpoint()["model"])
    torch.testing.assert_close(model.backbone.state_dict(), initial_model.backbone.state_dict())
    before, after = (detect_images(m, make_image())[0] for m in (initial_model, model))
    score_ratios = [
        after.scores[after.labels == n].max() / before.scores[before.labels == n].max()
        for n in (0, 1)
    ]
    assert score_ratios[0] < 0.8 and score_ratios[1] > 0.9, score_ratios
