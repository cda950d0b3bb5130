"""End-to-end training, and recovery from failures."""

import errno
import importlib.metadata
import json
import multiprocessing
import os
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from helpers import FIXTURE_MODEL, QUICK_OVERRIDES, ROOT, TRAIN_NET, run_fred, run_python
from safetensors.torch import save_file
from training_helpers import load_quick_config, read_last_checkpoint, run_quick_training

from fred.config import load_config
from fred.data.mapper import TileMapper
from fred.data.synthetic import write_scenes
from fred.engine.checkpoint import BACKBONE_PREFIX, read_weights
from fred.engine.run import train
from fred.engine.trainer import Trainer
from fred.modeling.model_file import load_model
from fred.utils.errors import InputError, TrainingError

UNSCORED_STEP = "train.max_iter=1", "data.val_fraction=0"
PAPER_CONFIGS = ROOT / "configs" / "paper"
REDUCED_NETWORK = (  # that of configs/demo.py
    "model.backbone.bottom_up.stem_stride=4",
    "model.backbone.bottom_up.stage_fields=[4,8,12,12]",
    "model.backbone.bottom_up.stage_blocks=[0,1,1,1]",
    "model.backbone.output_relu=True",
    "model.head.tower_depth=0",
    "model.head.initial_kernel=1",
)


def start_training(scenes, *options):
    """Start a long run in a new session, which saves a checkpoint after every step."""
    command = [sys.executable, "-m", "fred", "train", scenes, "--output", "out", *QUICK_OVERRIDES]
    command += ["--weights", "none", "train.max_iter=100000"]
    command += ["train.checkpoint_period=1", "train.eval_period=0"]
    return subprocess.Popen(
        [*command, *options], stderr=subprocess.PIPE, text=True, start_new_session=True
    )


def wait_for_step(process, step):
    deadline, pointer = time.monotonic() + 120, Path("out/last_checkpoint")
    while not pointer.exists() or int(pointer.read_text()[6:-4]) < step:
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.02)


def test_training_learns_and_writes_everything(scenes):
    options = (
        *REDUCED_NETWORK,
        "dataloader.total_batch_size=16",  # Smaller batches fail to learn with some seeds.
        "dataloader.mapper.crop_size=97",
        "dataloader.mapper.scale_range=[0.85,1.2]",
        "dataloader.mosaic_share=0",
        "train.frozen_norms=0.2",
    )
    baseline_options = "--output", "baseline", "train.max_iter=1", "test.pictures=0"
    assert run_fred("train", scenes, *options, *baseline_options).status == 0
    initial_score = json.loads(Path("baseline/scores.json").read_text())["AP50"]
    result = run_fred("train", scenes, *options, "train.max_iter=140", "test.pictures=2")
    assert result.status == 0, result.err
    assert "Classes: plane, ship, vehicle" in result.err and "AP50" in result.err
    directory = Path("runs/train")
    models = {"model.safetensors", "model_best.safetensors", "model_final.pth"}
    charts = {"losses.png", "precision_recall.png", "confusion.png"}
    assert models | charts <= set(os.listdir(directory))
    assert len(list(directory.glob("pictures/*.png"))) == 2
    assert list(directory.glob("events.out.tfevents*"))
    score = json.loads((directory / "scores.json").read_text())["AP50"]
    assert initial_score < 2 and score > initial_score + 20
    evaluation = run_fred("evaluate", scenes, "--weights", directory, "--json")
    assert json.loads(evaluation.out)["AP50"] == score
    assert all(load_model(path)[1].thresholds for path in directory.glob("*.safetensors"))


def test_new_run_never_overwrites_a_model(scenes):
    for _ in range(2):
        assert run_fred("train", scenes / "val", *QUICK_OVERRIDES, *UNSCORED_STEP).status == 0
    model = Path("runs/train/model.safetensors")
    mtime = model.stat().st_mtime_ns
    assert Path("runs/train2/model.safetensors").exists()
    result = run_fred("train", scenes, *QUICK_OVERRIDES, "--output", "runs/train")
    assert "earlier run" in result.err
    with pytest.raises(InputError, match="earlier run"):
        train(load_config("nano", [f"data.root={scenes}", "train.output_dir=runs/train"]))
    assert model.stat().st_mtime_ns == mtime


@pytest.mark.slow
def test_sigkill_at_random_times_loses_no_checkpoint(scenes):
    """FRED_KILLS sets the number of kills."""
    rng, step = random.Random(0), -1
    for _ in range(int(os.environ.get("FRED_KILLS", 2))):
        with start_training(scenes) as process:
            try:
                wait_for_step(process, step + 1)
                time.sleep(rng.uniform(0, 0.4))
            finally:
                process.kill()
            assert step < 0 or f"Resuming at step {step + 1} " in process.stderr.read()
        previous, step = step, read_last_checkpoint()["iteration"]
        assert step > previous
    result = run_fred("train", scenes, "--output", "out", "--resume", f"train.max_iter={step + 3}")
    assert result.status == 0 and read_last_checkpoint()["iteration"] == step + 2
    assert not list(Path("out").glob(".partial*"))


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_to_the_process_group_saves_before_exit(scenes, signal_number):
    with start_training(scenes, "dataloader.num_workers=2", "train.checkpoint_period=3") as process:
        try:
            wait_for_step(process, 2)
            saved_config = Path("out/config.yaml").read_text()
            assert "another run" in run_quick_training(scenes, "--resume").err
            assert Path("out/config.yaml").read_text() == saved_config
        finally:
            os.killpg(process.pid, signal_number)
        message = process.stderr.read()  # This returns only when the workers have exited too.
    assert process.returncode == 130 and "Traceback" not in message, message
    assert "FutureWarning" not in message
    assert f"Saved after step {read_last_checkpoint()['iteration'] + 1};" in message


def test_worker_error_leaves_no_child_process(scenes, monkeypatch):
    def raise_os_error(*_):
        raise OSError("unreadable tile")

    monkeypatch.setattr(TileMapper, "crop", raise_os_error)
    with pytest.raises(TrainingError, match="unreadable tile"):
        train(load_quick_config(scenes, "dataloader.num_workers=1"))
    assert not multiprocessing.active_children()


@pytest.mark.parametrize("labels", ["", "10 10 50 10 50 30 10 30 ship 1\n", None])
def test_unscorable_val_split_does_not_stop_training(scenes, labels):
    """The split has no object, only difficult ones, or only copies of training images."""
    data = Path(shutil.copytree(scenes / "train", "data/train")).parent
    shutil.copytree(scenes / ("train" if labels is None else "val"), data / "val")
    for path in data.glob("val/labelTxt/*") if labels is not None else ():
        path.write_text(labels)
    assert run_quick_training(data, "train.eval_period=1", steps=2).status == 0
    # Training images are held out instead of an empty split. Copies give no thresholds.
    assert bool(load_model(Path("out/model.safetensors"))[1].thresholds) == (labels is not None)


def test_training_writes_a_submission_for_an_unlabeled_split(scenes, monkeypatch):
    monkeypatch.setenv("DETECTRON2_DATASETS", "store")
    shutil.copytree(scenes / "train", "store/dota_v1.0/train")
    shutil.copytree(scenes / "val/images", "store/dota_v1.0/test/images")
    for path in Path("store").glob("*/train/labelTxt/*"):
        path.write_text(path.read_text().replace("vehicle", "small-vehicle"))
    cfg = load_quick_config("null", "data.val=dota_v1.0_test", "train.eval_period=1", steps=2)
    assert train(cfg) == {}
    assert Path("out/submission/Task1.zip").exists() and Path("out/model.safetensors").exists()


@pytest.mark.slow
def test_single_raster_is_scored_on_a_held_out_region():
    write_scenes(Path("data"), 1, (1536, 1536), seed=3)
    result = run_quick_training("data", "--weights", FIXTURE_MODEL, "optimizer.lr=1e-6", steps=1)
    scores = json.loads(Path("out/scores.json").read_text())
    label_count = len(next(Path("data/labelTxt").iterdir()).read_text().splitlines())
    scored_count = sum(row["objects"] for row in scores["per_class"].values())
    assert result.status == 0 and 0 < scored_count < label_count / 2 and scores["AP50"] > 50


def test_full_disk_keeps_the_last_valid_checkpoint(scenes, monkeypatch):
    write_bytes = Path.write_bytes

    def write_until_full(path, data):
        if path.name.endswith("model_0000003.pth"):
            write_bytes(path, data[:1000])
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return write_bytes(path, data)

    monkeypatch.setattr(Path, "write_bytes", write_until_full)
    result = run_quick_training(scenes, "train.checkpoint_period=2", steps=9)
    assert result.status == 1 and "No space left" in result.err
    assert "model_0000001.pth" in result.err
    assert read_last_checkpoint()["iteration"] == 1 and len(list(Path("out").glob("*.pth"))) == 1


def test_non_finite_loss_keeps_the_last_valid_checkpoint(scenes, monkeypatch):
    def inject_nan(trainer):
        if trainer.iter == 3:
            trainer.bare_model.head.box_tower[0].coefficients.data.fill_(torch.nan)
        Trainer.__mro__[1].before_step(trainer)

    monkeypatch.setattr(Trainer, "before_step", inject_nan)
    result = run_quick_training(scenes, "train.checkpoint_period=2", steps=4)
    assert result.status == 1 and "not finite" in result.err and "model_0000001.pth" in result.err
    assert not list(Path("out").glob("*.safetensors"))
    assert all(tensor.isfinite().all() for tensor in read_last_checkpoint()["model"].values())


def test_fine_tuning_keeps_the_network_and_shared_classes(scenes):
    data = Path(shutil.copytree(scenes, "data"))
    for path in data.glob("*/labelTxt/*"):
        path.write_text(path.read_text().replace("plane", "tower").replace("vehicle", "tower"))
    assert run_quick_training(data, "--weights", FIXTURE_MODEL, "optimizer.lr=1e-6").status == 0
    scores = json.loads(Path("out/scores.json").read_text())["per_class"]
    assert scores["ship"]["AP50"] > 50 > scores["tower"]["AP50"]


def test_the_bundled_model_can_be_fine_tuned_by_name(scenes):
    result = run_quick_training(
        scenes / "train", "--weights", "bundled", "data.val_fraction=0", steps=1
    )
    assert result.status == 0 and "with 2 of 3 class" in result.err and "academic" in result.err


@pytest.mark.parametrize(
    ("options", "from_starter"),
    [("", True), ("--weights none", False), ("model.head.tower_depth=2", False)],
)
def test_cpu_training_defaults_to_the_starter_model(scenes, options, from_starter):
    settings = *QUICK_OVERRIDES, *UNSCORED_STEP, *options.split()
    result = run_fred("train", scenes / "train", *settings)
    assert result.status == 0 and "academic" not in result.err
    assert ("starter.safetensors, with 3 of 3 class" in result.err) == from_starter


def test_frozen_norms_keep_their_statistics_while_the_weights_learn(scenes):
    options = "--weights", FIXTURE_MODEL, "train.frozen_norms=1", "data.val_fraction=0"
    assert run_quick_training(scenes / "train", *options, steps=2).status == 0
    before, after = read_weights(FIXTURE_MODEL).tensors, read_last_checkpoint()["model"]
    norm = "backbone.bottom_up.stem.norms.0"
    assert torch.equal(before[f"{norm}.running_mean"], after[f"{norm}.running_mean"])
    assert not torch.equal(before[f"{norm}.weight"], after[f"{norm}.weight"])


def test_help_works_and_training_prints_the_install_command_without_pytorch(scenes):
    script = "import sys; sys.modules['torch'] = None; import fred.__main__"
    assert "--heading" in run_python("-c", script, "train", "--help").out
    result = run_python("-c", script, "train", scenes)
    assert result.status == 1 and "make env" in result.err and "Traceback" not in result.err


def test_train_net_prints_the_install_command_without_detectron2():
    script = "import runpy, sys; sys.modules['detectron2'] = None; "
    result = run_python("-c", script + f"runpy.run_path({str(TRAIN_NET)!r}, run_name='__main__')")
    assert result.status == 1 and len(result.err.splitlines()) == 1, result.err
    assert "detectron2 is not installed" in result.err and "make env" in result.err


def test_training_prints_the_install_command_without_escnn(scenes, monkeypatch):
    monkeypatch.setitem(sys.modules, "escnn", None)
    # No other test builds this kernel size, so its basis is not cached.
    result = run_quick_training(scenes, "model.backbone.bottom_up.stem_kernel=13")
    assert result.status == 1 and "pip install --no-deps escnn==1.0.11" in result.err


def test_version_option_prints_the_package_version():
    result = run_fred("--version")
    assert (result.status, result.out) == (0, f"fred {importlib.metadata.version('fred')}\n")


def test_images_that_a_model_or_its_parent_trained_on_are_not_scored(scenes):
    def count_objects(scores):
        return sum(row["objects"] for row in json.loads(scores)["per_class"].values())

    assert run_quick_training(scenes / "train").status == 0
    held_out = count_objects(Path("out/scores.json").read_text())
    tuning_options = "--weights", "out", "--output", "tuned", *UNSCORED_STEP
    assert run_fred("train", scenes / "val", *tuning_options, *QUICK_OVERRIDES).status == 0
    for path in Path(shutil.copytree(scenes / "train", "copy")).glob("*/*"):
        path.rename(path.with_stem(f"other-{path.stem}"))
    for model in ("out/model.safetensors", "tuned/model.safetensors"):
        result = run_fred("evaluate", "copy", "--weights", model, "--json")
        assert count_objects(result.out) == held_out
    assert "trained on all" in run_fred("evaluate", scenes, "--weights", model).err


def test_round_classes_are_inferred_from_axis_aligned_squares(scenes):
    data = Path(shutil.copytree(scenes / "train", "data"))
    for path in data.glob("labelTxt/*"):
        tanks = [f"{x} 9 {x + 20} 9 {x + 20} 30 {x} 30 tank\n" for x in (5, 50, 100)]
        roofs = [f"{x} 50 {x + 9} 59 {x} 68 {x - 9} 59 roof\n" for x in (15, 50, 100)]
        path.write_text(path.read_text() + "".join(tanks + roofs))
    assert run_quick_training(data, steps=1).status == 0
    model, info = load_model(Path("out/model.safetensors"))
    assert [info.class_names[index] for index in model.round_classes] == ["tank"]
    assert (
        "round_classes must list names" in run_fred("train", data, "data.round_classes=[silo]").err
    )


def test_a_checkpoint_cannot_run_code():
    torch.save({"model": os.getcwd}, "a.pth")
    with pytest.raises(InputError, match="plain tensors"):
        read_weights(Path("a.pth"))


def test_paper_config_requires_its_backbone_and_freezes_only_pretrained_weights(scenes):
    def load_paper_config(*overrides):
        options = [
            f"data.root={scenes}",
            "train.output_dir=out",
            "dataloader.num_workers=0",
            "dataloader.total_batch_size=1",
            "model.backbone.bottom_up.stage_fields=[4,4,4,4]",
            "model.backbone.fields=2",
        ]
        return load_config(
            PAPER_CONFIGS / "dota_v1_5.py",
            [*options, "train.max_iter=2", "test.pictures=0", *overrides],
        )

    with pytest.raises(InputError, match="pretrained/re_resnet50.safetensors"):
        train(load_paper_config())
    cfg = load_paper_config("train.init_checkpoint=")
    Path("out").mkdir()
    trainer = Trainer(cfg)
    trainer.resume_or_load()
    assert all(p.requires_grad for p in trainer.bare_model.parameters())

    weights = {
        k: v for k, v in trainer.bare_model.state_dict().items() if k.startswith(BACKBONE_PREFIX)
    }
    save_file(weights, "backbone.safetensors")
    train(load_paper_config("train.init_checkpoint=backbone.safetensors"))
    trained = read_last_checkpoint()["model"]
    frozen = {name for name in weights if torch.equal(weights[name], trained[name])}
    assert frozen >= {name for name in weights if ".stem." in name or ".stages.0." in name}
    assert not any(".stages.1.0.convs.0" in name for name in frozen)


def test_two_ranks_one_without_objects_equal_one_large_batch():
    result = run_python(ROOT / "tests" / "two_ranks.py", ranks=2)
    assert result.status == 0 and result.out.count("agrees") == 2, result.err


@pytest.mark.parametrize(
    "command",
    [
        [TRAIN_NET, "--config-file", "nano", "data.root=data", "train.output_dir=out"],
        ["-m", "fred", "train", "data", "--output", "out"],
    ],
)
@pytest.mark.slow
def test_training_under_torchrun(scenes, command):
    Path("data").symlink_to(scenes)
    result = run_python(
        *command, *QUICK_OVERRIDES, "train.max_iter=4", "train.eval_period=2", ranks=2
    )
    assert result.status == 0 and Path("out/model.safetensors").exists(), result.err
    assert result.err.count("mean (voc07)") == 2 and "FutureWarning" not in result.err
