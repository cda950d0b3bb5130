"""Files that the first release with model format 2 wrote still open and resume.

The fixtures are tiny two-stage networks, trained on generated scenes. They are never regenerated.
"""

import json
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from detectron2.config import get_cfg
from detectron2.engine import DefaultPredictor
from helpers import FORMAT_1_MODEL, ROOT, compute_match_fraction, run_fred
from training_helpers import read_last_checkpoint

from fred import Detections, Detector, add_fred_config
from fred.config import load_config
from fred.engine.run import train
from fred.modeling.model_file import read_model

MODEL = ROOT / "tests/fixtures/format_2.safetensors"
RUN_DIRECTORY = Path("runs/train")


@pytest.fixture
def interrupted_run():
    """A run that was killed after step 3 of 4. Its checkpoint is from after step 2."""
    with zipfile.ZipFile(ROOT / "tests/fixtures/run_format_2.zip") as archive:
        archive.extractall()
    path = RUN_DIRECTORY / "config.yaml"
    path.write_text(path.read_text().replace("WORKING_FOLDER", str(Path.cwd())))
    return read_last_checkpoint(RUN_DIRECTORY)


def test_model_file_gives_its_recorded_detections():
    recorded = json.loads(MODEL.with_suffix(".json").read_text())
    arrays = (np.array(recorded[key]) for key in ("corners", "scores", "labels"))
    expected = Detections(*arrays, recorded["class_names"])
    detector = Detector.load(MODEL, "cpu", "fp32")
    actual = detector(FORMAT_1_MODEL.with_suffix(".png"), score=0.05)
    assert actual.class_names == expected.class_names
    assert compute_match_fraction(actual, expected) == 1
    np.testing.assert_allclose(actual.headings, np.array(recorded["headings"], float), atol=0.5)
    assert detector.info.thresholds == recorded["thresholds"]


@pytest.mark.parametrize("method", ["same command", "--resume", "config"])
def test_interrupted_run_resumes(interrupted_run, method):
    if method == "config":
        train(load_config(RUN_DIRECTORY / "config.yaml"), resume=True)
    else:
        original_options = (
            "--weights none --heading vehicle dataloader.mapper.crop_size=65 "
            "dataloader.total_batch_size=2 test.pictures=0 train.max_iter=4 train.eval_period=2 "
            "train.checkpoint_period=2 model.backbone.bottom_up.stem_fields=1 "
            "model.backbone.bottom_up.stage_fields=[1,1,1,1] model.backbone.fields=1 "
            "model.backbone.detail=True model.head.roi_fields=1"
        )
        options = [method] if method == "--resume" else original_options.split()
        result = run_fred("train", "data", *options)
        assert result.status == 0 and "Resuming at step 2 of 4" in result.err, result.err
    checkpoint = read_last_checkpoint(RUN_DIRECTORY)
    assert checkpoint["iteration"] == 3 and checkpoint["optimizer"]["state"][0]["step"] == 4
    assert checkpoint["info"]["trained_on"] == interrupted_run["info"]["trained_on"]
    info = read_model(RUN_DIRECTORY / "model.safetensors").info
    assert (info.class_names, info.heading_classes, info.scale) == (["vehicle"], ("vehicle",), 1.4)


def test_checkpoint_loads_in_the_default_predictor(interrupted_run):
    cfg = get_cfg()
    add_fred_config(cfg)
    cfg.MODEL.DEVICE, cfg.MODEL.WEIGHTS = "cpu", str(RUN_DIRECTORY / "model_0000001.pth")
    model = DefaultPredictor(cfg).model
    assert model.info.class_names == ["vehicle"]
    torch.testing.assert_close(model.state_dict(), interrupted_run["model"])
