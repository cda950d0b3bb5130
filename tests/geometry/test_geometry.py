import numpy as np
import pytest
import shapely
import shapely.affinity
import torch
from detectron2.utils.visualizer import Visualizer
from helpers import compute_corner_error, compute_shapely_iou

from fred.geometry import (
    apply_polygon_nms,
    boxes_to_corners,
    compute_bounds,
    compute_convex_giou,
    compute_convex_hull,
    compute_extent_overlap,
    compute_intersection_area,
    compute_min_area_rectangle,
    compute_polygon_area,
    compute_polygon_iou,
    corners_to_boxes,
    find_overlapping_pairs,
)


def make_corners(*boxes):
    return boxes_to_corners(torch.tensor(boxes, dtype=torch.float32))


def make_random_boxes(count, extent=60.0):
    return torch.rand(count, 5) * torch.tensor([extent, extent, 80, 30, 360]) + torch.tensor(
        [0, 0, 2, 2, 0]
    )


def make_point_sets(distribution, count=500):
    if distribution == "grid":  # full of repeated and collinear points
        return torch.randint(0, 4, (count, 9, 2)).float()
    return torch.randn(count, 9, 2) * torch.rand(count, 1, 2) * 30


def compute_shapely_hulls(points):
    return shapely.convex_hull(shapely.multipoints(points.double().numpy()))


@pytest.mark.parametrize("offset", [0, 5000])
def test_iou_matches_shapely_in_fp32(offset):
    a, b = (boxes_to_corners(make_random_boxes(3000)) + offset for _ in range(2))
    assert (
        np.abs(compute_polygon_iou(a, b.flip(1)).numpy() - compute_shapely_iou(a, b)).max() < 1e-5
    )


def test_iou_with_shared_edges_and_corners():
    a, b = (
        boxes_to_corners(torch.randint(1, 4, (3000, 5)) * torch.tensor([1, 1, 2, 2, 90.0])).round()
        for _ in range(2)
    )
    assert np.abs(compute_polygon_iou(a, b).numpy() - compute_shapely_iou(a, b)).max() < 1e-5


def test_one_rectangle_written_two_ways_has_iou_one():
    boxes = make_random_boxes(20000)
    swapped = boxes[:, [0, 1, 3, 2, 4]] + torch.tensor([0, 0, 0, 0, 90])
    for other in (boxes, swapped, boxes + torch.tensor([0, 0, 0, 0, 180])):
        assert compute_polygon_iou(boxes_to_corners(boxes), boxes_to_corners(other)).min() > 0.9999


@pytest.mark.parametrize(
    "pair",
    [
        [(100, 100, 271, 22, -17), (100, 100, 22, 271, 73)],
        [(100, 100, 12, 21, -25), (100, 100, 12, 21, 155)],
    ],
)
def test_iou_is_one_for_pairs_where_detectron2_fails(pair):
    boxes = make_corners(*pair)
    assert compute_polygon_iou(boxes[0], boxes[1]) == pytest.approx(1, abs=1e-5)
    assert apply_polygon_nms(
        boxes.numpy(), np.array([0.5, 0.9]), np.zeros(2, int), 0.9
    ).tolist() == [1]


def test_concave_polygons():
    dart = torch.tensor([[0.0, 0], [10, 5], [0, 10], [6, 5]]).expand(200, 4, 2)
    boxes = boxes_to_corners(make_random_boxes(200, 10))
    assert (
        np.abs(compute_polygon_iou(dart, boxes).numpy() - compute_shapely_iou(dart, boxes)).max()
        < 1e-5
    )


@pytest.mark.parametrize("distribution", ["gaussian", "grid"])
def test_hull_and_rectangle_match_shapely(distribution):
    points = make_point_sets(distribution)
    assert compute_polygon_area(compute_convex_hull(points)).numpy() == pytest.approx(
        shapely.area(compute_shapely_hulls(points)), abs=2e-3
    )
    rectangles = compute_min_area_rectangle(points)
    smallest = shapely.area(shapely.oriented_envelope(compute_shapely_hulls(points)))
    assert compute_polygon_area(rectangles).numpy() == pytest.approx(smallest, rel=5e-4, abs=1e-3)
    assert shapely.covers(
        shapely.buffer(compute_shapely_hulls(rectangles), 1e-3), compute_shapely_hulls(points)
    ).all()


def test_rectangle_tie_break_is_equivariant():
    triangles = torch.randn(2000, 3, 2) * 20
    points = torch.cat([triangles, triangles.mean(1, keepdim=True).expand(-1, 6, -1)], 1)
    rotation = torch.tensor([[0.6, 0.8], [-0.8, 0.6]])
    errors = torch.cdist(
        compute_min_area_rectangle(points) @ rotation, compute_min_area_rectangle(points @ rotation)
    )
    assert (errors.amin(2).amax(1) < 0.01).float().mean() > 0.995


@pytest.mark.parametrize("distribution", ["gaussian", "grid"])
def test_giou_matches_shapely(distribution):
    points, boxes = make_point_sets(distribution), boxes_to_corners(make_random_boxes(500, 20))
    union = shapely.union(compute_shapely_hulls(points), compute_shapely_hulls(boxes))
    intersection = shapely.area(
        shapely.intersection(compute_shapely_hulls(points), compute_shapely_hulls(boxes))
    )
    expected = (
        intersection / shapely.area(union)
        - 1
        + shapely.area(union) / shapely.area(shapely.convex_hull(union))
    )
    assert np.abs(compute_convex_giou(points, boxes).numpy() - expected).max() < 1e-4


def test_gradients_in_float64():
    points = make_point_sets("gaussian", 6).double().requires_grad_()
    boxes = boxes_to_corners(make_random_boxes(6, 10).double())
    assert torch.autograd.gradcheck(lambda p: compute_convex_giou(p, boxes), points)
    assert torch.autograd.gradcheck(compute_min_area_rectangle, points)
    axis_aligned = make_corners((1, 2, 10, 6, 0)).double().requires_grad_()
    assert torch.autograd.gradcheck(
        lambda p: compute_intersection_area(p, make_corners((4, 3, 8, 9, 0)).double()), axis_aligned
    )


def test_a_large_box_in_half_precision():
    box = make_corners((200, 200, 300, 300, 30)).half()
    with torch.autocast("cpu", torch.float16):
        assert compute_polygon_area(box) == pytest.approx(90000, rel=0.01)
        assert compute_convex_giou(box, box) == pytest.approx(1, abs=1e-4)


def test_corners_follow_detectron2s_convention():
    boxes, visualizer = make_random_boxes(50), Visualizer(np.zeros((8, 8, 3), np.uint8))
    for box in boxes.tolist():
        visualizer.draw_rotated_box_with_label(box)
    edge_starts = [line.get_xydata()[0] for line in visualizer.output.ax.lines]
    expected = torch.tensor(np.reshape(edge_starts, (50, 4, 2))).float()
    assert compute_corner_error(boxes_to_corners(boxes), expected) < 1e-3


def test_canonical_form():
    forms = corners_to_boxes(make_corners((50, 50, 40, 10, 156), (50, 50, 10, 40, 66)))
    assert torch.allclose(forms, torch.tensor([50.0, 50, 40, 10, -24]), atol=1e-3)
    boxes = boxes_to_corners(
        torch.cat([make_random_boxes(200), torch.tensor([[9, 9, 8, 4, 90], [9, 9, 6, 6, 45]])])
    )
    expected = corners_to_boxes(boxes)
    assert compute_corner_error(boxes_to_corners(expected), boxes) < 1e-3
    for start in range(4):
        for order in (boxes.roll(start, 1), boxes.roll(start, 1).flip(1)):
            assert torch.allclose(corners_to_boxes(order), expected, atol=2e-3)


def test_overlapping_pairs_match_brute_force():
    a, b = (compute_bounds(boxes_to_corners(make_random_boxes(300, 600))).round() for _ in range(2))
    a[0] = torch.tensor([-50, -50, 900, 900])
    groups = torch.randint(0, 3, (2, 300))
    intersects = ((a[:, None, :2] <= b[:, 2:]) & (b[:, :2] <= a[:, None, 2:])).all(-1) & (
        groups[0, :, None] == groups[1]
    )
    pairs = np.stack(find_overlapping_pairs(*(t.numpy() for t in (a, groups[0], b, groups[1]))), 1)
    assert sorted(pairs.tolist()) == intersects.nonzero().tolist()


@pytest.mark.parametrize("threshold", [0.05, 0.3])
def test_nms_is_greedy(threshold):
    boxes, scores, groups = (
        boxes_to_corners(make_random_boxes(900, 200)),
        torch.rand(900),
        torch.randint(0, 2, (900,)),
    )
    kept, polygons = [], shapely.polygons(boxes.double().numpy())
    for index in scores.argsort(descending=True).tolist():
        others = polygons[kept][groups.numpy()[kept] == groups[index].item()]
        others = others[shapely.intersects(polygons[index], others)]
        overlaps = shapely.area(shapely.intersection(polygons[index], others))
        if (overlaps <= threshold * (polygons[index].area + shapely.area(others) - overlaps)).all():
            kept.append(index)
    boxes, scores, groups = boxes.numpy(), scores.numpy(), groups.numpy()
    assert apply_polygon_nms(boxes, scores, groups, threshold).tolist() == kept
    assert apply_polygon_nms(boxes[:0], scores[:0], groups[:0], threshold).tolist() == []


def test_numpy_and_pytorch_results_match():
    points, boxes = make_point_sets("gaussian", 50).double(), make_random_boxes(50).double()
    box = boxes_to_corners(boxes)
    for function, inputs in [
        (boxes_to_corners, [boxes]),
        (corners_to_boxes, [box]),
        (compute_min_area_rectangle, [points]),
        (compute_convex_giou, [points, box]),
    ]:
        result = function(*(tensor.numpy() for tensor in inputs))
        assert isinstance(result, np.ndarray) and np.allclose(result, function(*inputs))


def test_extent_overlap_is_the_iou_of_bounds_along_the_boxes_sides():
    points, boxes = (
        make_point_sets("gaussian", 50).double().numpy(),
        make_random_boxes(50, 9).double().numpy(),
    )
    ious, _ = compute_extent_overlap(points, boxes_to_corners(boxes))
    for hull, (x, y, width, height, angle), iou in zip(points, boxes, ious, strict=True):
        bounds = shapely.affinity.rotate(shapely.multipoints(hull), angle, (x, y)).envelope
        label = shapely.box(x - width / 2, y - height / 2, x + width / 2, y + height / 2)
        assert iou == pytest.approx((bounds & label).area / (bounds | label).area, abs=1e-6)
