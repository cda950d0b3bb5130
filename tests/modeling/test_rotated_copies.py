"""Pretrained timm backbones on four rotated copies."""

import socket
from pathlib import Path

import pytest
import timm
import torch
from helpers import QUICK_OVERRIDES, compute_match_fraction, make_image, run_fred

from fred import Detector, InputError
from fred.modeling import RotatedCopies
from fred.modeling.model_file import load_model, read_model, write_model

RESNET = "timm/resnet18.a1_in1k"


@pytest.mark.parametrize("name", ["test_resnet", "test_convnext", "test_efficientnet"])
@pytest.mark.parametrize("size", [(65, 65), (33, 97)])
@torch.no_grad()
def test_maps_are_equivariant_to_90_degree_rotations(name, size):
    backbone, images = RotatedCopies(name=name, fields=[1, 2, 3, 2]), torch.randn(2, 3, *size)
    maps, rotated_maps = backbone.train()(images), backbone(images.rot90(1, (2, 3)))
    for key, shape in backbone.output_shape().items():
        assert maps[key].shape == (2, shape.channels, *(side // shape.stride + 1 for side in size))
        expected = maps[key].rot90(1, (2, 3)).unflatten(1, (-1, 8)).roll(2, 2).flatten(1, 2)
        torch.testing.assert_close(rotated_maps[key], expected, atol=1e-4, rtol=1e-4)
        assert maps[key].std((2, 3)).min() > 1e-3


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("test_vit", "has maps of strides"),
        ("swin_tiny_patch4_window7_224", "does not accept images of any size"),
        ("hf-hub:someone/resnet18", "has no architecture"),
        ("local-dir:models", "has no architecture"),
    ],
)
def test_unsuitable_architecture_is_rejected(name, message):
    with torch.device("meta"), pytest.raises(ValueError, match=message):
        RotatedCopies(name=name)


def test_freeze_stops_at_the_requested_map():
    backbone = RotatedCopies(name="test_resnet")
    backbone.freeze(3)
    trainable = {k.split(".")[0] for k, p in backbone.network.named_parameters() if p.requires_grad}
    assert trainable == {"layer3", "layer4"}


def test_failed_download_names_the_model(monkeypatch):
    def fail_download(*_, **__):
        raise OSError("no route to host")

    monkeypatch.setattr("timm.models._builder.load_state_dict_from_hf", fail_download)
    with pytest.raises(InputError, match="cannot download the weights of test_resnet: no route"):
        RotatedCopies(name="test_resnet").load_pretrained()


def train_with_backbone(data, *options):
    settings = *QUICK_OVERRIDES, "data.val_fraction=0", "train.max_iter=2", "train.refit=0"
    result = run_fred("train", data, "--backbone", RESNET, "--output", "out", *settings, *options)
    assert result.status == 0, result.err
    return Path("out/model.safetensors")


def test_model_file_holds_the_pretrained_weights_and_loads_offline(scenes, monkeypatch):
    path = train_with_backbone(scenes / "train", "train.freeze_parts=4")
    expected = timm.create_model(RESNET.removeprefix("timm/"), pretrained=True).state_dict()
    monkeypatch.setattr(socket.socket, "connect", None)
    monkeypatch.setattr("timm.models._builder.load_pretrained", None)
    actual = load_model(path)[0].backbone.bottom_up.network.state_dict()
    changed = {key for key in actual if not torch.equal(actual[key], expected[key])}
    assert {key.split(".")[0] for key in changed} == {"layer4"}
    assert not any("running" in key for key in changed)
    groups = torch.load("out/model_final.pth")["optimizer"]["param_groups"]
    assert [group["initial_lr"] for group in groups] == pytest.approx([0.006 * 0.15, 0.006])

    options = *QUICK_OVERRIDES, "data.val_fraction=0", "train.max_iter=1", "train.refit=0"
    assert run_fred("train", scenes / "val", "--weights", path, *options).status == 0

    saved = read_model(path)
    saved.description["backbone"]["bottom_up"]["name"] = "hf-hub:someone/resnet18"
    write_model(path, saved)
    with pytest.raises(InputError, match="has no architecture"):
        load_model(path)


@pytest.mark.slow
def test_exported_graph_matches_the_model(scenes):
    path = train_with_backbone(scenes / "train")
    assert run_fred("export", path).status == 0
    image = make_image((150, 100))
    actual, expected = (
        Detector.load(path, "cpu", "fp32", runtime)(image, score=0.005)
        for runtime in ("onnxruntime", "torch")
    )
    assert compute_match_fraction(actual, expected) > 0.9
