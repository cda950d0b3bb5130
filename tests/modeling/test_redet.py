"""tools/convert_redet.py, against a network built with e2cnn."""

import runpy
import warnings
from pathlib import Path

import pytest
import torch
from detectron2.config import instantiate
from helpers import ROOT
from safetensors.torch import load_file

from fred.config import load_config
from fred.engine.checkpoint import BACKBONE_PREFIX


@pytest.fixture(scope="module")
def reference():
    """Return the state dict of a small e2cnn ReResNet, an input image and the network's output."""
    from e2cnn import gspaces, nn

    torch.manual_seed(0)
    space, network = gspaces.Rot2dOnR2(8), torch.nn.Module()

    def add_conv_and_norm(parent, conv, norm, source, count, kernel, stride=1):
        target = nn.FieldType(space, [space.regular_repr] * count)
        layers = (
            nn.R2Conv(
                source,
                target,
                kernel,
                kernel // 2,
                stride,
                bias=False,
                frequencies_cutoff=lambda r: 3 * r,
            ),
            nn.InnerBatchNorm(target),
        )
        for tensor in layers[1].state_dict().values():
            if tensor.is_floating_point():
                tensor.uniform_(0.5, 1.5)
        parent.add_module(conv, layers[0]), parent.add_module(norm, layers[1])
        return lambda x: layers[1].eval()(layers[0](nn.GeometricTensor(x, source))).tensor, target

    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        image = torch.randn(1, 3, 33, 33)
        stem, field_type = add_conv_and_norm(
            network, "conv1", "bn1", nn.FieldType(space, [space.trivial_repr] * 3), 2, 7, 2
        )
        x = torch.nn.functional.max_pool2d(stem(image).relu(), 3, 2, 1)
        for stage, (width, stride) in enumerate([(4, 1), (8, 2)], 1):
            block = torch.nn.ModuleDict({"downsample": torch.nn.Module()})
            network.add_module(f"layer{stage}", torch.nn.Sequential(block))
            shortcut = add_conv_and_norm(block.downsample, "0", "1", field_type, width, 1, stride)[
                0
            ](x)
            for n, shape in enumerate([(width // 4, 1), (width // 4, 3, stride), (width, 1)], 1):
                layer, field_type = add_conv_and_norm(
                    block, f"conv{n}", f"bn{n}", field_type, *shape
                )
                x = (layer(x) + (shortcut if n == 3 else 0)).relu()
    return network.state_dict(), image, x


@pytest.fixture
def run_tool(monkeypatch):
    """Return a function that runs tools/convert_redet.py, with R50 reduced to the test's size."""
    monkeypatch.setattr("fred.config.load_config", load_small_config)

    def run_script(*args):
        monkeypatch.setattr("sys.argv", ["convert_redet.py", *args])
        runpy.run_path(str(ROOT / "tools" / "convert_redet.py"), run_name="__main__")

    return run_script


def load_small_config(name):
    config = load_config(name)
    config.model.backbone.bottom_up.update(stem_fields=2, stage_fields=[4, 8], stage_blocks=[1, 1])
    return config


@pytest.mark.parametrize("is_wrapped", [False, True])
def test_the_converted_backbone_gives_the_same_features(reference, run_tool, is_wrapped):
    state, image, expected = reference
    if is_wrapped:  # as MMClassification saves it
        state = {f"backbone.{name}": value for name, value in state.items()}
        state = {"meta": {"epoch": 100}, "state_dict": state | {"head.fc.bias": torch.zeros(3)}}
    torch.save(state, "redet.pth")
    run_tool("redet.pth")
    tensors = load_file("pretrained/re_resnet50.safetensors")
    assert all(name.startswith(BACKBONE_PREFIX) for name in tensors)
    backbone = instantiate(load_small_config("R50").model.backbone.bottom_up)
    backbone.load_state_dict({name.removeprefix(BACKBONE_PREFIX): v for name, v in tensors.items()})
    with torch.no_grad():
        assert (backbone.eval()(image)["res3"] - expected).abs().max() < 1e-4 * expected.abs().max()


@pytest.mark.parametrize(
    ("write_checkpoint", "message"),
    [
        (lambda path: None, "no such checkpoint"),
        (lambda path: path.write_text("<html>"), "is damaged"),
        (lambda path: torch.save({"conv1.weight": torch.zeros(3)}, path), "not a C8 ReResNet"),
        (lambda path: torch.save(torch.zeros(3), path), "expected a state dict"),
    ],
)
def test_an_invalid_checkpoint_gets_a_clear_error(run_tool, write_checkpoint, message):
    write_checkpoint(Path("redet.pth"))
    with pytest.raises(SystemExit, match=message):
        run_tool("redet.pth", "--output", "backbone.safetensors")
    assert not Path("backbone.safetensors").exists()
