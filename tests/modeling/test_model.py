import copy
import functools

import numpy as np
import pytest
import torch
from detectron2.config import get_cfg, instantiate
from detectron2.modeling import build_backbone, build_model
from detectron2.utils.visualizer import Visualizer
from equivariance_helpers import compute_equivariance_error, rotate_fields, rotate_scalars
from helpers import (
    PAPER_CONFIG,
    ROOT,
    compute_match_fraction,
    make_image,
)
from model_helpers import build_test_model, detect_images, make_training_input
from torch._dynamo.testing import CompileCounterWithBackend

import fred
from fred.config import load_config
from fred.evaluation.rotation import count_matches
from fred.geometry import compute_convex_giou, compute_convex_hull
from fred.layers import SteerableConv, fold_filters
from fred.modeling.compilation import make_compilable, use_compiled_geometry
from fred.modeling.cpu import _MaximumPool
from fred.modeling.instances import to_detections


@pytest.mark.parametrize("size", [(256, 256), (301, 200), (257, 129), (211, 333)])
def test_trained_model_is_equivariant(trained_model, size):
    image = make_image(size)
    original, *rotated = detect_images(
        trained_model, *(np.rot90(image, rotations) for rotations in range(4))
    )
    assert len(original) >= 5
    for rotations, detections in enumerate(rotated, 1):
        match_count, total = count_matches(
            original, detections, size, 90 * rotations, max_distance=0.05, score=0.001
        )
        assert match_count >= 0.995 * total


@pytest.mark.parametrize(
    "row", sorted(PAPER_CONFIG.parent.glob("table3/*.py")), ids=lambda p: p.stem
)
def test_ablations_are_equivariant_only_with_a_vector_field(row):
    head = instantiate(
        load_config(row, ["model.head.fields=2", "model.head.strides=[8]"]).model.head
    )

    def compute_logits(x):
        return head([x]).logits.T.reshape(1, -1, 9, 9) - head.classifier.bias[:, None, None]

    error = compute_equivariance_error(
        compute_logits, [torch.randn(1, 16, 9, 9)], [rotate_fields], rotate_scalars
    )
    assert (error < 1e-3) == head.equivariant == (row.stem > "3")


def test_cpu_max_pool_matches_pytorch():
    for dtype in (torch.float32, torch.bfloat16):
        x = torch.randn(2, 8, 9, 13).relu().to(dtype, memory_format=torch.channels_last)
        assert torch.equal(_MaximumPool()(x), torch.nn.functional.max_pool2d(x, 3, 2, 1))


def test_detections_are_independent_of_the_batch(trained_model):
    images = [
        make_image(size, seed)
        for seed, size in enumerate([(200, 200), (310, 140), (200, 200), (199, 205), (30, 20)])
    ]
    for image, detections in zip(images[:4], detect_images(trained_model, *images), strict=False):
        assert compute_match_fraction(detect_images(trained_model, image)[0], detections) == 1


def test_filters_follow_loaded_weights_in_every_mode(trained_model):
    image = make_image()
    (expected,) = detect_images(trained_model, image)
    for saved_training in (True, False):
        state = copy.deepcopy(trained_model).train(saved_training).state_dict()
        other = copy.deepcopy(trained_model)
        for parameter in other.parameters():
            parameter.data.normal_(0, 0.05)
        detect_images(other, image)
        other.train(not saved_training).load_state_dict(state)
        assert compute_match_fraction(detect_images(other.eval(), image)[0], expected, 1e-6, 0) == 1
    for parameter in other.parameters():
        parameter.data.normal_(0, 0.05)
    folded = fold_filters(other)
    detect_images(folded, image)
    folded.load_state_dict(fold_filters(trained_model).state_dict())
    assert compute_match_fraction(detect_images(folded, image)[0], expected) == 1
    assert compute_match_fraction(detect_images(copy.deepcopy(folded), image)[0], expected) == 1


def test_output_scales_to_the_requested_size_and_draws_with_the_stock_visualizer(trained_model):
    image = make_image()
    inputs = [{"image": torch.tensor(image).permute(2, 0, 1), "height": 512, "width": 640}]
    with torch.no_grad():
        instances = trained_model(inputs)[0]["instances"]
    assert np.allclose(
        to_detections(instances, list("abc")).corners,
        2 * detect_images(trained_model, image)[0].corners,
        atol=0.01,
    )
    blank = np.zeros((512, 640, 3), np.uint8)
    assert Visualizer(blank).draw_instance_predictions(instances).get_image().any()


@pytest.mark.slow
def test_the_network_is_one_graph_in_training():
    model = build_test_model().train()
    batch, _ = model.preprocess([make_training_input((65, 65), [])["image"]])
    compiled = torch.compile(model.forward_dense, fullgraph=True, backend="eager")
    assert torch.allclose(compiled(batch).offsets, model.forward_dense(batch).offsets, atol=1e-5)


def test_a_compiled_step_leaves_no_gradient_on_the_norms_statistics():
    layer = SteerableConv(1, 2, 3, norms=1).train()
    torch.compile(layer, fullgraph=True, backend="aot_eager")(torch.randn(2, 8, 5, 5))
    assert layer.norms[0].running_mean.any() and not any(b.requires_grad for b in layer.buffers())


def test_compiled_geometry_matches_eager_with_one_graph_for_all_sizes(monkeypatch):
    counter = CompileCounterWithBackend("aot_eager")
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=counter))
    compute_giou = make_compilable(compute_convex_giou)
    for count in (5, 1, 12):
        points, corners = torch.randn(count, 9, 2, requires_grad=True), torch.randn(count, 4, 2)
        with use_compiled_geometry(True):
            compiled = compute_giou(points, compute_convex_hull(corners))
        eager = compute_convex_giou(points, compute_convex_hull(corners))
        gradients = [torch.autograd.grad(values.sum(), points) for values in (compiled, eager)]
        torch.testing.assert_close((compiled, gradients[0]), (eager, gradients[1]))
    assert counter.frame_count == 1


def test_r50_parameter_count_is_within_the_published_size():
    parameters = sum(
        p.numel() for p in build_test_model("R50", "model.head.num_classes=15").parameters()
    )
    assert 4.2e6 < parameters < 22.28e6 / 4


def test_build_model_accepts_a_yacs_config():
    cfg = get_cfg()
    fred.add_fred_config(cfg)
    cfg.merge_from_list(["MODEL.DEVICE", "cpu", "MODEL.FRED.CONFIG", "nano"])
    cfg.MODEL.FRED.OVERRIDES = ["model.head.num_classes=3"]
    build_model(cfg).load_state_dict(build_test_model().state_dict())
    assert build_backbone(cfg).output_shape()["p3"].channels == 64


@pytest.mark.slow
def test_compiled_inference_does_not_recompile_for_new_sizes(trained_model, monkeypatch):
    graphs, compile = [], torch.compile

    def record_graph(graph, inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(
        torch, "compile", lambda *args, **options: compile(*args, **options, backend=record_graph)
    )
    # The CPU's choice of a kernel depends on the sizes. A GPU's does not.
    monkeypatch.setattr(
        torch._C, "_select_conv_backend", lambda *_, **__: torch._C._ConvBackend.Cudnn
    )
    model = fold_filters(trained_model)
    model.compile_network()
    for size, count in [((224, 224), 1), ((200, 301), 2), ((290, 180), 3), ((190, 260), 1)]:
        detections = detect_images(model, *[make_image(size)] * count)[-1]
        assert (
            compute_match_fraction(detections, detect_images(trained_model, make_image(size))[0])
            == 1
        )
    # In a build with cuDNN, PyTorch's memory format selection guards on a batch size above 1.
    assert 1 <= len(graphs) <= 1 + torch.backends.cudnn.is_available()


def test_stride_4_stem_and_towerless_head_are_equivariant():
    model = build_test_model(ROOT / "configs" / "demo.py").eval()
    assert not model.head.box_tower and not model.backbone.bottom_up.stages[0]

    def compute_logits(images):
        dense = model.forward_dense(images)
        logits = model.head.classify(dense, torch.arange(9 * 9)) - model.head.classifier.bias
        return logits.T.reshape(1, -1, 9, 9)  # the level of stride 8

    images = torch.randn(1, 3, 65, 65)
    assert (
        compute_equivariance_error(compute_logits, [images], [rotate_scalars], rotate_scalars)
        < 1e-3
    )


@pytest.mark.parametrize("override", ["stem_stride=3", "stage_blocks=[1,0,1,1]"])
def test_invalid_backbone_arguments_are_named(override):
    with pytest.raises(ValueError, match=override.partition("=")[0]):
        build_test_model("nano", f"model.backbone.bottom_up.{override}")
