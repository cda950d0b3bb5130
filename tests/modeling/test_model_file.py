import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from detectron2.config import get_cfg, instantiate
from detectron2.engine import DefaultPredictor
from detectron2.layers import Conv2d
from detectron2.modeling import FPN, ResNet
from helpers import FIXTURE_MODEL, FORMAT_1_MODEL, compute_match_fraction, make_image
from model_helpers import build_test_model, detect_images, make_training_input
from safetensors.torch import save_file

from fred import Detections, Detector, InputError, add_fred_config
from fred.config import load_config
from fred.evaluation.rotation import count_matches
from fred.inference.model_paths import BUNDLED_MODEL_PATH, STARTER_MODEL_PATH
from fred.modeling import FRED, PointSetHead, register_component, registry
from fred.modeling.channels import adapt_channels, set_input_channels
from fred.modeling.instances import to_detections
from fred.modeling.model_file import (
    build_model_node,
    describe_model,
    load_model,
    read_model,
    read_tensors,
    save_model,
    write_model,
)
from fred.structures.model_info import ModelInfo
from fred.structures.pixel_scaling import PixelScaling

MODEL_PATH = Path("m.safetensors")


def test_format_1_gives_its_recorded_detections():
    detector = Detector.load(FORMAT_1_MODEL, "cpu", "fp32")
    recorded = json.loads(FORMAT_1_MODEL.with_suffix(".json").read_text())
    expected = Detections(
        *(np.array(recorded[key]) for key in ("corners", "scores", "labels")),
        recorded["class_names"],
    )
    actual = detector(FORMAT_1_MODEL.with_suffix(".png"))
    assert (
        actual.class_names == expected.class_names and compute_match_fraction(actual, expected) == 1
    )


def test_model_info_survives_a_round_trip(detector):
    info = ModelInfo(
        ["船", "7", "${x}", "d"],
        PixelScaling((1, 2, 3), (10.0, 900.0)),
        640,
        96,
        (0.2, 0.4),
        ("d",),
    )
    save_model(Path("m.safetensors"), load_model(FIXTURE_MODEL)[0], info)
    loaded = Detector.load("m.safetensors", precision="fp32")
    assert (
        loaded.info == info
        and compute_match_fraction(loaded(make_image()), detector(make_image()), 1e-6, 0) == 1
    )


class PickleWithSideEffect:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("truncated", "damaged"),
        ("flipped", "checksum"),
        ("pickle", "not a FRED model"),
        ("foreign", "not a FRED model"),
        ("newer", "format 3"),
        ("missing", "no such"),
    ],
)
def test_invalid_model_file_raises_input_error(fault, message):
    path, data = Path("m.safetensors"), FIXTURE_MODEL.read_bytes()
    tensors, metadata = read_tensors(FIXTURE_MODEL)
    {
        "truncated": lambda: path.write_bytes(data[:-100]),
        "flipped": lambda: path.write_bytes(data[:-9] + bytes([data[-9] ^ 1]) + data[-8:]),
        "pickle": lambda: torch.save(PickleWithSideEffect(), path),
        "foreign": lambda: save_file(tensors, path),
        "newer": lambda: save_file(tensors, path, metadata | {"fred_format": "3"}),
        "missing": lambda: None,
    }[fault]()
    with pytest.raises(InputError, match=f"m.safetensors: .*{message}"):
        Detector.load(path)
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"stem_fields": 10**6}, "do not fit"),
        ({"stage_blocks": [10**9] * 4}, "do not fit"),
        ({"_target_": "pathlib.Path.touch"}, "'pathlib.Path.touch', which is not registered"),
        ({"bottleneck": "${oc.env:HOME}"}, "interpolation"),
        ({"color": 1}, "damaged"),
    ],
)
def test_a_description_is_checked_before_anything_is_built(change, message):
    saved = read_model(FIXTURE_MODEL)
    saved.description["backbone"]["bottom_up"].update(change)
    write_model(MODEL_PATH, saved)
    with pytest.raises(InputError, match=f"m.safetensors: .*{message}"):
        load_model(MODEL_PATH)


@pytest.mark.parametrize(
    "path", [BUNDLED_MODEL_PATH, STARTER_MODEL_PATH], ids=lambda path: path.stem
)
def test_bundled_models_are_small_and_equivariant(path):
    assert path.stat().st_size <= 5e6
    image = make_image((301, 200))
    original, rotated = detect_images(load_model(path)[0], image, np.rot90(image))
    match_count, total = count_matches(
        original, rotated, (301, 200), 90, max_distance=0.05, score=0.001
    )
    assert match_count >= 0.99 * total > 5


@pytest.mark.parametrize("path", [FORMAT_1_MODEL, FIXTURE_MODEL])
def test_saving_a_loaded_model_preserves_it_in_format_2(path):
    model, info = load_model(path)
    save_model(MODEL_PATH, model, info)
    reloaded, reloaded_info = load_model(MODEL_PATH)
    assert read_tensors(MODEL_PATH)[1]["fred_format"] == "2" and reloaded_info == info
    assert (
        describe_model(reloaded) == describe_model(model)
        and reloaded.round_classes == info.round_ids
    )
    assert (
        compute_match_fraction(
            detect_images(reloaded, make_image())[0], detect_images(model, make_image())[0], 1e-6, 0
        )
        == 1
    )


@register_component
class ResNetFPN(FPN):
    """Detectron2's FPN, over one of its ResNets."""

    def __init__(self, channels, depth=18):
        stem = Conv2d(3, 64, 4, stride=4, norm=torch.nn.BatchNorm2d(64))
        stem.stride, stem.out_channels = 4, 64
        levels = ["res3", "res4", "res5"]
        stages = ResNet.make_default_stages(depth, norm="BN")
        super().__init__(ResNet(stem, stages, out_features=levels), levels, channels)


@register_component
class ScaledHead(PointSetHead):
    def __init__(self, *, temperature, **kwargs):
        super().__init__(**kwargs)
        self.temperature, self.shift = temperature, torch.nn.Parameter(torch.rand(()))

    def classify(self, dense, rows):
        return super().classify(dense, rows) / self.temperature + self.shift


def test_custom_backbone_and_head_survive_a_round_trip(monkeypatch):
    node = load_config("nano", ["model.head.num_classes=1", "model.head.gated=False"]).model
    node.head.update(_target_=ScaledHead, temperature=4.0, fields=8, normed=True)
    node.backbone = {"_target_": ResNetFPN, "channels": 64}
    model = instantiate(node).eval()
    save_model(MODEL_PATH, model, ModelInfo(["a"]))
    loaded = load_model(MODEL_PATH)[0]
    assert (type(loaded.backbone), type(loaded.head)) == (ResNetFPN, ScaledHead)
    image = make_image((70, 50))
    assert (
        compute_match_fraction(
            detect_images(loaded, image)[0], detect_images(model, image)[0], 1e-6, 0
        )
        == 1
    )
    monkeypatch.delitem(registry._COMPONENTS, "ScaledHead")
    with pytest.raises(InputError, match="'ScaledHead', which is not registered"):
        load_model(MODEL_PATH)


def test_describe_model_rejects_models_that_cannot_be_rebuilt():
    class UnregisteredHead(PointSetHead):
        pass

    arguments = dict(num_classes=3, fields=8, strides=[8, 16, 32], tower_depth=1)
    model = build_test_model()
    model.head.extra = torch.nn.Linear(1, 1)
    with pytest.raises(InputError, match="do not rebuild it"):
        describe_model(model)
    with pytest.raises(InputError, match="UnregisteredHead is not a registered component"):
        describe_model(FRED(backbone=model.backbone, head=UnregisteredHead(**arguments)))
    with pytest.raises(InputError, match="ScaledHead's temperature is a Tensor"):
        describe_model(
            FRED(backbone=model.backbone, head=ScaledHead(temperature=torch.ones(1), **arguments))
        )
    with pytest.raises(ValueError, match="already registered"):
        register_component(type("ReFPN", (torch.nn.Module,), {}))


@pytest.mark.parametrize("channels", [1, 3, 4, 16])
def test_adapt_channels_preserves_detections(trained_model, channels):
    saved = read_model(FIXTURE_MODEL)
    node = build_model_node(saved.description, load_config("R50").model)
    set_input_channels(node, channels)
    model = instantiate(node).eval()
    model.load_state_dict(adapt_channels(saved.tensors, model))
    rgb = make_image()
    image = np.dstack([rgb, np.random.randint(0, 256, (*rgb.shape[:2], 13))])[..., :channels]
    if channels == 1:
        rgb = image.repeat(3, 2)
    save_model(MODEL_PATH, model, saved.info)
    actual = detect_images(load_model(MODEL_PATH)[0], image.astype(np.float32))[0]
    expected = detect_images(trained_model, rgb)[0]
    if channels == 1:  # the border differs: it is padded with the mean gray, not the mean color
        assert (
            compute_match_fraction(
                actual[actual.scores > 0.3], expected[expected.scores > 0.3], 1, 0.05
            )
            > 0.9
        )
    else:
        assert compute_match_fraction(actual, expected) == 1
    sample = make_training_input((65, 65), [30, 30, 20, 10, 0])
    sample["image"] = torch.rand(channels, 65, 65) * 255
    assert sum(model.train()([sample]).values()).isfinite()


@pytest.mark.parametrize("scale", [1.0, 1.25])
def test_default_predictor_matches_detector(trained_model, detector, scale):
    save_model(MODEL_PATH, trained_model, replace(detector.info, scale=scale))
    cfg = get_cfg()
    add_fred_config(cfg)
    cfg.merge_from_list(["MODEL.DEVICE", "cpu", "MODEL.WEIGHTS", str(MODEL_PATH)])
    actual = to_detections(
        DefaultPredictor(cfg)(make_image()[..., ::-1])["instances"], list("abcd")
    )
    expected = Detector.load(MODEL_PATH, "cpu", "fp32")(make_image(), score=0.05, every_class=True)
    assert compute_match_fraction(actual, expected) == 1
