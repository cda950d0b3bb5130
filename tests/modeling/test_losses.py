import math

import numpy as np
import pytest
import torch
from helpers import PAPER_CONFIG, ROOT
from model_helpers import build_test_model, make_training_input

from fred.geometry import (
    boxes_to_corners,
    compute_convex_giou,
    compute_min_area_rectangle,
    compute_polygon_iou,
    compute_side_vectors,
)
from fred.modeling.assignment import resolve_conflicts
from fred.modeling.criterion import compute_loss_mask
from fred.modeling.losses import (
    compute_hbb_overlap,
    edge_constraint_loss,
    heading_loss,
    spatial_constraint_loss,
)
from fred.modeling.targets import count_slots
from fred.structures.sample import LabelType
from fred.utils.errors import InputError

BOXES = [(40.3, 50.1, 40, 14, 20), (90.7, 30.2, 22, 9, -50), (70.4, 71.9, 100, 60, 75)]


@torch.no_grad()
def compute_assignment(model, sample):
    images, objects, ignored = model.prepare_batch([sample])
    dense = model.forward_dense(images)
    return model.criterion(model.head, dense, objects, compute_loss_mask(dense, ignored, 3))[1]


@pytest.mark.parametrize("config", ["nano", PAPER_CONFIG, "R50"])
def test_losses_are_rotation_invariant(config):
    model = build_test_model(config)
    original = make_training_input((100, 131), BOXES, [False, True, False])
    rotated = make_training_input(
        (131, 100), [(y, 131 - x, w, h, a + 90) for x, y, w, h, a in BOXES], [False, True, False]
    )
    rotated["image"] = original["image"].rot90(1, (1, 2))
    with torch.no_grad():
        first, second = model([original]), model([rotated])
    for name in first:
        assert first[name].item() == pytest.approx(second[name].item(), rel=5e-3), name


@pytest.mark.parametrize("config", ["nano", PAPER_CONFIG, ROOT / "configs/bundled/dota.py"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("boxes", [[], [(80, 80, 300, 300, 10), (30, 30, 20, 8, 0)]])
def test_every_parameter_gets_a_finite_gradient(config, dtype, boxes):
    """DDP requires this on a rank without objects too."""
    model = build_test_model(config)
    with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        losses = model([make_training_input((161, 161), boxes), make_training_input((70, 100), [])])
    sum(losses.values()).backward()
    assert losses["loss_cls"] > 0
    assert all((loss > 0) == bool(boxes) for name, loss in losses.items() if "giou" in name)
    for name, parameter in model.named_parameters():
        assert not parameter.requires_grad or parameter.grad.isfinite().all(), name
    assert model.head.class_conv.weight.grad.any()
    assert model.head.refine_conv.weight.grad.any() == bool(boxes)


@pytest.mark.parametrize("distribution", ["same", "near", "line"])
@pytest.mark.parametrize("center", [(0.0, 0.0), (0.3, 0.1), (6.0, -4.0)])
def test_degenerate_points_converge_to_the_target(distribution, center):
    point_sets = {
        "same": torch.zeros(9, 2),
        "near": 1e-6 * torch.randn(9, 2),
        "line": torch.linspace(-1, 1, 9)[:, None].repeat(1, 2),
    }
    points = (point_sets[distribution] + torch.tensor(center))[None].requires_grad_()
    target = boxes_to_corners(torch.tensor([[0.0, 0, 4, 2, 30]]))
    assert compute_min_area_rectangle(points).isfinite().all()
    optimizer = torch.optim.Adam([points], 0.05)
    for _ in range(250):
        optimizer.zero_grad()
        loss = (
            1 - compute_convex_giou(points, target) + 0.025 * edge_constraint_loss(points, target)
        )
        loss.backward()
        assert loss.isfinite() and points.grad.isfinite().all()
        optimizer.step()
    assert compute_convex_giou(points, target) > 0.4


def test_constraint_losses_match_known_values():
    box = boxes_to_corners(torch.tensor([[0.0, 0, 8, 4, 0]]))
    points = torch.tensor([[[7.0, 4], [1, 1], [3, 4]]])
    assert edge_constraint_loss(points, box).item() == pytest.approx(5)  # from (4, 0)
    assert spatial_constraint_loss(points, box)[0].tolist() == pytest.approx([65**0.5, 0, 5])


@pytest.mark.parametrize("spacing", [9, pytest.param(17, marks=pytest.mark.slow)])
def test_every_object_of_a_dense_grid_is_assigned(spacing):
    centers = (torch.cartesian_prod(torch.arange(60), torch.arange(60)) + 0.5) * spacing
    sample = make_training_input(
        (60 * spacing,) * 2, torch.cat([centers, torch.tensor([8.0, 4, 0]).expand(3600, 3)], 1)
    )
    matches = compute_assignment(build_test_model(), sample).refined
    rows, objects = (part[matches.weights > 0] for part in (matches.rows, matches.objects))
    assert len(objects.unique()) == 3600 and len(rows.unique()) == len(rows)


def resolve_conflicts_in_loops(rows, costs, requested):
    """Return the matched (object, column) pairs, iterating until no object can be matched."""
    matches = {}  # by row

    def accept_cheapest(proposals):
        for pair in sorted(proposals, key=lambda pair: (costs[pair], pair)):
            matches.setdefault(rows[pair], pair)

    def list_free(index):
        pairs = [(index, column) for column in range(rows.shape[1])]
        return [pair for pair in pairs if np.isfinite(costs[pair]) and rows[pair] not in matches]

    while candidates := [
        pairs
        for index in set(range(len(rows))) - {index for index, _ in matches.values()}
        if (pairs := list_free(index))
    ]:
        accept_cheapest([min(pairs, key=costs.__getitem__) for pairs in candidates])
    accept_cheapest([p for index in range(len(rows)) for p in list_free(index) if requested[p]])
    return sorted(matches.values())


@pytest.mark.parametrize("seed", range(10))
def test_resolve_conflicts_matches_a_sequential_reference(seed):
    rng = np.random.default_rng(seed)
    rows = np.array([rng.choice(50, 6, replace=False) for _ in range(40)])
    costs = np.where(rng.random(rows.shape) < 0.2, np.inf, rng.integers(9, size=rows.shape))
    requested = rng.random(rows.shape) < 0.5
    actual = resolve_conflicts(*map(torch.tensor, (rows, costs, requested)), 50).nonzero().tolist()
    assert list(map(tuple, actual)) == resolve_conflicts_in_loops(rows, costs, requested)


@pytest.mark.parametrize("config", ["nano", PAPER_CONFIG])
def test_padding_changes_no_loss(config, monkeypatch):
    second_stage = "model.backbone.detail=True", "model.head.roi_fields=4"
    model = build_test_model(config, "model.criterion.hard_fraction=1.0", *second_stage)
    sample, losses = make_training_input((100, 131), BOXES, [False, True, False]), []
    for padding in 0, 30:
        monkeypatch.setattr("fred.modeling.targets.count_slots", lambda n, _, k=padding: n + k)
        torch.manual_seed(0)
        with torch.no_grad():
            losses.append(model([sample]))
    torch.testing.assert_close(*losses)


def test_slots_hold_every_object_in_few_sizes():
    slot_counts = {count: count_slots(count, torch.device("cuda")) for count in range(10_000)}
    assert all(slots >= count for count, slots in slot_counts.items())
    assert len(set(slot_counts.values())) == 8


def test_class_id_beyond_the_head_is_rejected():
    sample = make_training_input((65, 65), BOXES[:1])
    sample["instances"].gt_classes[0] = 3
    with pytest.raises(InputError, match="model.head.num_classes=3"):
        build_test_model()([sample])


def test_apaa_keeps_40_percent_of_candidates_and_skips_objects_without_overlap():
    model = build_test_model(PAPER_CONFIG)
    model.head.initial_vectors.project.coefficients.data *= 3
    initial, refined, scores = compute_assignment(
        model, make_training_input((129, 129), [(64, 64, 40, 30, 10), (900, 900, 9, 9, 0)])
    )
    assert initial.objects.tolist() == [0] and initial.groups.tolist() == [0]
    assert set(refined.objects.tolist()) == {0} and (scores == 1).all()
    assert 3 <= len(refined.rows) <= 8  # of 6 to 18


def test_an_ignored_object_is_neither_background_nor_a_box():
    model = build_test_model("nano", "model.head.num_classes=1")
    ignored = make_training_input((65, 65), [(32, 32, 90, 90, 0)], [True])
    background = make_training_input((65, 65), [])
    assert sum(loss for name, loss in model([ignored]).items() if name != "loss_gate") == 0
    assert model([background])["loss_cls"] > 0


def test_class_balance_increases_the_weight_of_a_rare_class():
    frequent_boxes = [(10 + 14 * (n % 8), 10 + 14 * (n // 8), 12, 6, 0) for n in range(32)]
    sample = make_training_input((129, 129), [*frequent_boxes, (64, 100, 40, 30, 10)])
    sample["instances"].gt_classes[-1] = 1
    model, ratios = build_test_model(), []
    for power in (0.0, 1.0):
        model.criterion.class_balance = power
        (gradient,) = torch.autograd.grad(model([sample])["loss_cls"], model.head.classifier.bias)
        ratios.append((gradient[1] / gradient[0]).item())
    assert ratios[1] > 2 * ratios[0] > 0


def test_heading_loss_targets_the_first_side_in_either_winding():
    box = torch.tensor([[[4.0, -2], [4, 2], [-4, 2], [-4, -2]]])  # its front is to the right
    for corners in (box, box[:, [1, 0, 3, 2]]):
        heading_vectors = torch.tensor([[9.0, 0], [0, 9], [-9, 0], [0, 0]])
        losses = heading_loss(heading_vectors, corners.expand(4, -1, -1))
        assert losses.tolist() == pytest.approx([0, 9, 18, math.log(4)], abs=1e-3)


def test_only_heading_labels_contribute_to_the_heading_loss():
    model = build_test_model("nano", "model.head.headed=True")
    sample = make_training_input((100, 131), BOXES)
    assert model([sample])["loss_heading"] == 0
    sample["instances"].gt_kinds = torch.full((3,), LabelType.HEADING)
    assert model([sample])["loss_heading"].item() == pytest.approx(0.5 * math.log(4), rel=0.2)


@pytest.mark.parametrize("tight_on", ["box", "object"])
@pytest.mark.parametrize("width", [2, 7])
def test_hbb_labels_at_many_rotations_recover_the_oriented_box(tight_on, width):
    """One rectangle for all frames, as an equivariant network would predict."""
    box = boxes_to_corners(torch.tensor([0.0, 0, 8, width, 25]))
    along, across = compute_side_vectors(box) / 2
    half = torch.tensor([[1, 0], [0.7, 0.7], [0.3, 1], [-1, 1]])  # a hull with a pointed bow
    contour = torch.cat([half, half * torch.tensor([1, -1])]) @ torch.stack([along, across])
    shape = box if tight_on == "box" else contour
    frames = torch.zeros(30, 5)
    frames[:, 2:4], frames[:, 4] = 1, torch.arange(30) * 3
    axes = compute_side_vectors(boxes_to_corners(frames))  # (30, 2, 2)
    low, high = (axes @ shape.T).aminmax(dim=2)
    frames[:, :2], frames[:, 2:4] = (axes * (low + high)[..., None]).sum(1) / 2, high - low
    labels = boxes_to_corners(frames)

    points = torch.randn(9, 2, requires_grad=True)
    optimizer = torch.optim.Adam([points], 0.05)
    for _ in range(250):
        optimizer.zero_grad()
        _, giou = compute_hbb_overlap(points, compute_min_area_rectangle(points), labels)
        (1 - giou).mean().backward()
        optimizer.step()
    iou = compute_polygon_iou(compute_min_area_rectangle(points), box)
    assert iou > (0.85 if tight_on == "box" else 0.6)
