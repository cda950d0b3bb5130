"""Optional dependencies, the shipped configs, and the API reference."""

import inspect
import pkgutil
import re

import pytest
from helpers import ROOT, run_python

import fred
from fred.config import load_config

PACKAGE = ROOT / "projects" / "FRED" / "fred"
LIGHT_PACKAGES = [
    "utils",
    "geometry",
    "structures",
    "imagery",
    "labels",
    "visualization",
    "inference",
    "outputs",
    "evaluation",
]
# These modules import Detectron2, in packages that otherwise need no PyTorch.
DETECTRON2_MODULES = {"inference/drawing.py", "evaluation/evaluator.py"}


def format_import_blocker(*packages):
    """Return a line of Python that makes importing `packages` fail."""
    return f"import sys; sys.modules.update(dict.fromkeys({packages}))\n"


TRAINING_DEPENDENCIES = "torch", "detectron2", "escnn", "safetensors", "onnx", "omegaconf", "fvcore"


def test_the_light_packages_and_commands_need_neither_pytorch_nor_detectron2(scenes):
    paths = (
        path.relative_to(PACKAGE)
        for name in LIGHT_PACKAGES
        for path in (PACKAGE / name).rglob("*.py")
    )
    modules = [
        ".".join(("fred", *path.with_suffix("").parts))
        for path in paths
        if path.as_posix() not in DETECTRON2_MODULES
    ]
    script = f"""
import importlib
from fred.cli.main import main
data, image = {str(scenes)!r}, {str(min((scenes / "val" / "images").iterdir()))!r}
main(["detect", image, "--output", "detections"])
assert not {{"scipy", "matplotlib", "pyogrio", "av"}} & set(sys.modules), "slow imports"
main(["check", data])
main(["split", data, "tiles"])
main(["convert", data, "converted", "--format", "yolo"])
main(["evaluate", data, "--classes", "plane,ship"])
for name in {modules}:
    importlib.import_module(name)
main(["train", data])
"""
    result = run_python("-c", format_import_blocker(*TRAINING_DEPENDENCIES) + script)
    assert "[train" in result.err.splitlines()[-1] and "AP50" in result.out + result.err, result.err


def test_training_imports_without_gis_video_or_onnx_packages():
    optional = (
        "rasterio",
        "pyogrio",
        "pyproj",
        "av",
        "onnx",
        "onnxscript",
        "onnxruntime",
        "openvino",
    )
    script = """
import fred.cli.train, fred.pipelines.train, fred.engine.trainer
import fred
from fred.config import load_config
load_config("nano")
assert {"torch", "detectron2"} <= set(sys.modules)
"""
    result = run_python("-c", format_import_blocker(*optional) + script)
    assert result.status == 0, result.err


@pytest.mark.parametrize(
    "path",
    [p for p in sorted((ROOT / "configs").rglob("*.py")) if p.parent.name != "common"],
    ids=lambda p: p.stem,
)
def test_every_config_is_complete(path):
    assert set(load_config(path)) >= {
        "model",
        "data",
        "dataloader",
        "optimizer",
        "lr_multiplier",
        "train",
        "test",
    }


# Each heading of the API reference that is a dotted name, with the text up to the next heading.
API_SECTIONS = dict(
    re.findall(
        r"^#+ `(fred[\w.]+)`\n(.*?)(?=^#+ |\Z)",
        (ROOT / "docs" / "api.md").read_text(),
        re.MULTILINE | re.DOTALL,
    )
)


@pytest.mark.parametrize("name", sorted({*API_SECTIONS, *(f"fred.{n}" for n in fred.__all__)}))
def test_api_reference_has_each_public_name_and_its_parameters(name):
    assert name in API_SECTIONS
    target = pkgutil.resolve_name(name)
    if target is fred.Detector:  # Its constructor is internal.
        assert {f"{name}.load", f"{name}.__call__"} <= API_SECTIONS.keys()
        return
    expected = set(inspect.signature(target).parameters) - {"self"}
    code = " ".join(re.findall(r"`+([^`]+)`+", API_SECTIONS[name]))
    assert expected <= set(re.findall(r"\w+", code))


def test_api_reference_has_each_name_that_the_manual_imports():
    manual = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    imports = re.findall(r"^from (fred[\w.]*) import (.+)", manual, re.MULTILINE)
    expected = {f"{module}.{name}" for module, names in imports for name in names.split(", ")}
    assert expected <= API_SECTIONS.keys()
