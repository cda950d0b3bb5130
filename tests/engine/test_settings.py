"""Settings are resolved once, saved once, and never silently ignored."""

import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import FIXTURE_MODEL, QUICK_OVERRIDES, ROOT, make_image, run_fred, write_raster
from training_helpers import load_quick_config, read_last_checkpoint, run_quick_training

import fred
from fred.config import load_config
from fred.engine.run import evaluate, train
from fred.engine.settings import resolve_new_config
from fred.engine.trainer import Trainer
from fred.modeling.model_file import read_model
from fred.utils.errors import InputError

UNSCORED = "data.val_fraction=0"  # for a directory without a val split


def read_files(directory):
    return {
        p: p.read_bytes() for p in Path(directory).rglob("*") if p.is_file() and p.stem != "log"
    }


def test_epochs_and_optimizer_arguments_take_effect(scenes):
    options = "train.epochs=1", "optimizer.betas=[0.8,0.9]", UNSCORED
    assert run_quick_training(scenes / "train", *options, steps=None).status == 0
    saved = read_last_checkpoint()
    assert saved["iteration"] == 2  # six images, two at a time
    assert list(saved["optimizer"]["param_groups"][0]["betas"]) == [0.8, 0.9]
    assert not Path("out/run.json").exists()

    changes = "--resume", "train.max_iter=5", "optimizer.weight_decay=0.5", "optimizer.lr=0.125"
    assert run_fred("train", scenes / "train", "--output", "out", *changes).status == 0
    group = read_last_checkpoint()["optimizer"]["param_groups"][0]
    assert (group["weight_decay"], group["initial_lr"], group["betas"][0]) == (0.5, 0.125, 0.8)
    assert load_config("out/config.yaml").train.max_iter == 5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("train.maxiter=5", "did you mean train.max_iter?"),
        ("optimizer.beta=5", "did you mean optimizer.betas?"),
        ("optimizer.lr=high", "must be a number"),
        ("optimizer.betas=[2.0,2.0]", "Invalid beta"),
        ("train.epochs=1 train.max_iter=5", "train.max_iter or train.epochs"),
        ("train.max_iter=many", "train.max_iter must be a number"),
        ("train.compile=maybe", "one of auto, True, False"),
        ("train.cuda_graph=True", "train.cuda_graph=True requires a GPU"),
        ("train.amp=False", "use train.amp.enabled=False"),
        ("dataloader.evaluator.metric=area", "only in Detectron2's own scripts"),
        ("--unlabeled images", "requires --teacher"),
        ("--teacher missing", "missing: no such model file"),
        ("--teacher starter --unlabeled missing", "is not a directory of images"),
        ("--teacher starter --bands 3,2,1", "the teacher reads bands (1, 2, 3)"),
        ("--backbone resnet18.nope", "expected a name like resnet18"),
        ("--backbone resnet18 --weights starter", "cannot be used with --weights"),
        ("test.metric=coco", "one of voc07, area"),
        ("data.val=dota_v1.0_test", "no effect"),
        ("--weights none train.freeze_parts=2", "requires initial weights"),
        ("--weights none train.refit=0.5", "requires a second stage"),
        ("train.refit=2", "a number from 0 to 1, got 2"),
        ("data.scale=9", "a number from 0.01 to 8, got 9"),
        ("model.head.num_classes=9", "derived from the data"),
        ("--bands 3,2,1 data.bands=[1,2,3]", "set twice"),
        ("--heading silo", "must list names from"),
        ("--model R50 --weights bundled", "is a nano model"),
        ("--num-gpus 99", "torchrun"),
        ("--num-gpus 2 --device cpu", "torchrun"),
        ("--num-gpus 2 --device cuda:0", "CUDA_VISIBLE_DEVICES"),
        ("--device cuda:x", "unknown device"),
    ],
)
def test_invalid_or_ineffective_setting_is_rejected(scenes, options, message):
    result = run_fred("train", scenes, "--output", "out", *options.split())
    assert result.status == 1 and message in result.err
    assert not Path("out/config.yaml").exists()


def test_rejected_resume_changes_no_file(scenes):
    data = Path(shutil.copytree(scenes / "train", "data"))
    assert run_quick_training(data, UNSCORED, steps=2).status == 0
    before = read_files("out")
    for arguments, message in (
        ([data, "--model", "small"], "trains a nano model"),
        ([scenes], "was trained on"),
        ([data, "--weights", FIXTURE_MODEL], "train.init_checkpoint"),
        ([data, "--bands", "3,2,1"], "data.bands"),
        ([data, "--rename", "ship=boat"], "data.rename"),
        ([data, "model.head.vector_field=argmax"], "cannot change to argmax"),
        ([data, "train.max_iter=1"], "has 2 steps"),
    ):
        result = run_fred("train", *arguments, "--output", "out", "--resume")
        assert result.status == 1 and message in result.err
    with pytest.raises(InputError, match="out/config.yaml"):
        train(load_quick_config(data, "data.tile_size=512"), resume=True)
    assert read_files("out") == before

    data.rename("moved")
    assert "other images" in run_fred("train", scenes / "val", "--output", "out", "--resume").err
    assert "Resuming at step 2 " in run_quick_training("moved", "--resume", steps=3).err


@pytest.mark.slow
def test_run_killed_during_scoring_repeats_only_the_scoring(scenes, monkeypatch):
    def exit_as_killed(*_):
        raise SystemExit(137)

    command = "train", scenes, *QUICK_OVERRIDES, "train.max_iter=3"
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "test", exit_as_killed)
        assert run_fred(*command).status == 137
    weights = read_model(Path("runs/train/model.safetensors")).tensors
    assert "Resuming at step 3 of 3" in run_fred(*command).err
    assert Path("runs/train/scores.json").exists() and not Path("runs/train2").exists()
    torch.testing.assert_close(read_model(Path("runs/train/model.safetensors")).tensors, weights)
    assert read_last_checkpoint("runs/train")["iteration"] == 2


def test_eval_only_uses_the_model_settings_unless_overridden(scenes):
    def evaluate_boxes(*overrides):
        cfg = load_quick_config(scenes, f"train.init_checkpoint={FIXTURE_MODEL}", *overrides)
        cfg.test.pictures = 0
        detections = evaluate(cfg).evaluation.detections
        return np.concatenate([part.corners for part in detections.values()])

    default_boxes = evaluate_boxes()
    assert np.array_equal(default_boxes, evaluate_boxes("optimizer.lr=1"))
    for override in (
        "model.test_voting=False",
        "model.test_score_thresh=0.6",
        "data.tile_size=128",
        "data.bands=[3,2,1]",
    ):
        assert not np.array_equal(default_boxes, evaluate_boxes(override)), override
    with pytest.raises(InputError, match="different architecture"):
        evaluate_boxes("model.head.tower_depth=3")


def test_user_config_file_is_not_overwritten(scenes):
    Path("out").mkdir()
    Path("out/config.yaml").write_text("mine: 1\n")
    assert "not a config that FRED saved" in run_quick_training(scenes).err
    assert Path("out/config.yaml").read_text() == "mine: 1\n"


@pytest.mark.parametrize("method", ["same command", "--resume", "config", "fred.train"])
def test_format_1_run_resumes(method):
    """FRED 0.1 was killed after step 3 of 4, and had saved after step 2."""
    zipfile.ZipFile(ROOT / "tests/fixtures/run_format_1.zip").extractall()
    directory = Path("runs/train")
    for path in (directory / "run.json", directory / "config.yaml"):
        path.write_text(path.read_text().replace("WORKING_FOLDER", str(Path.cwd())))
    (directory / "scores.json").write_text("{}")  # as in a finished run that is extended
    overrides = json.loads((directory / "run.json").read_text())["command"]["overrides"]
    if method == "config":
        train(load_config(directory / "config.yaml"), resume=True)
    elif method == "fred.train":
        assert "AP50" in fred.train("data", resume=True).scores
    else:
        result = run_fred("train", "data", *([method] if method == "--resume" else overrides))
        assert result.status == 0 and "Resuming at step 2 of 4" in result.err
    saved = read_last_checkpoint(directory)
    assert saved["iteration"] == 3 and saved["optimizer"]["state"][0]["step"] == 4
    assert saved["trainer"]["hooks"]["BestModel"]["best_iter"] is None  # The old best is kept.
    assert (directory / "scores.json").read_text() == "{}"
    assert "AP50" in (directory / "scores-2.json").read_text()
    assert fred.Detector.load(directory).class_names == ["ship"]


@pytest.mark.filterwarnings("ignore:.*geotransform")
@pytest.mark.parametrize(
    ("bands", "expected_bands"), [("4,3,2", (4, 3, 2)), ("all", (1, 2, 3, 4, 5))]
)
def test_fine_tuning_keeps_the_parents_bands_and_decoding(bands, expected_bands):
    Path("data").mkdir()
    pixels = make_image((96, 96)).astype(np.uint16) * 12
    write_raster("data/a.tif", np.dstack([pixels, pixels[..., :2]]))
    Path("data/a.txt").write_text("10 10 50 10 50 30 10 30 ship\n")
    first = "--bands", bands, "--weights", FIXTURE_MODEL, "model.test_nms_thresh=0.125"
    assert run_quick_training("data", *first, UNSCORED, steps=1).status == 0
    second = "--weights", "out", "--output", "tuned"
    assert run_quick_training("data", *second, UNSCORED, steps=1).status == 0
    saved = read_model(Path("tuned/model.safetensors"))
    assert saved.info.scaling.bands == expected_bands and len(saved.tensors["pixel_mean"]) == len(
        expected_bands
    )
    assert saved.description["test_nms_thresh"] == 0.125
    assert run_fred("detect", "data/a.tif", "--weights", "tuned").status == 0


def test_train_function_matches_the_command(scenes):
    options = "--classes ship,craft --rename plane=craft --ignore vehicle --heading Ship"
    assert run_quick_training(scenes, *options.split(), "--weights", "none", steps=2).status == 0
    settings = dict(item.split("=") for item in [*QUICK_OVERRIDES, "train.max_iter=2"])
    run = fred.train(
        scenes,
        weights="none",
        classes=["ship", "craft"],
        rename={"plane": "craft"},
        ignore=["vehicle"],
        heading=["Ship"],
        settings={key: int(value) for key, value in settings.items()},
    )
    actual, expected = read_model(run.model), read_model(Path("out/model.safetensors"))
    assert sorted(actual.info.class_names) == ["craft", "ship"]
    assert actual.info.heading_classes == ("ship",) and actual.info == expected.info
    torch.testing.assert_close(actual.tensors, expected.tensors)
    assert run.scores["AP50"] == json.loads(Path("out/scores.json").read_text())["AP50"]


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({}, (257, 0.003, True)),
        ({"dataloader.mapper.crop_size": 65, "optimizer.lr": 0.5}, (65, 0.5, True)),
        ({"dataloader": {"mapper": {"crop_size": 65}}, "train.epochs": 2}, (65, 0.003, False)),
    ],
)
def test_overrides_take_precedence_over_automatic_settings(scenes, overrides, expected):
    cfg, _ = resolve_new_config(None, {"data.root": str(scenes), **overrides}, torch.device("cpu"))
    assert (cfg.dataloader.mapper.crop_size, cfg.optimizer.lr, bool(cfg.train.max_iter)) == expected
    assert (cfg.train.epochs is None) != (cfg.train.max_iter is None)


@pytest.mark.parametrize("entry_point", [Trainer, train, evaluate])
def test_entry_points_validate_before_reading_data(entry_point):
    with pytest.raises(InputError, match="test.metric must be one of"):
        entry_point(load_quick_config("missing", "test.metric=coco"))
