"""Tests that need a CUDA device. `make gpu-check` runs them on a GPU; CI emulates one."""

import gc
import json
import sys
import warnings
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from detectron2.engine import CallbackHook
from helpers import FIXTURE_MODEL, compute_match_fraction, make_image, run_fred
from training_helpers import load_quick_config, read_last_checkpoint, run_quick_training

from fred import Detector, InputError
from fred.data.synthetic import write_scenes
from fred.engine.checkpoint import read_weights
from fred.engine.trainer import Trainer
from fred.inference.model_paths import STARTER_MODEL_PATH
from fred.modeling.devices import can_compile, select_device

emulator = sys.modules.get("emulated_cuda")
CAPABILITY = {"bf16": 8, "fp16": 7}
TWO_STAGES = ["model.backbone.detail=True", "model.head.roi_fields=4"]
# Emulation takes time in proportion to the number of operators.
FEW_LAYERS = ["model.backbone.bottom_up.stage_blocks=[0,1,1,1]", "model.head.tower_depth=0"]


def set_fastest_precision(name, monkeypatch):
    """Make `name`, "bf16" or "fp16", the fastest dtype of the GPU."""
    if emulator:
        emulator.set_device_properties(major=CAPABILITY[name])
    elif name == "fp16":
        monkeypatch.setattr("fred.engine.trainer.get_fastest_dtype", lambda _: torch.float16)
    elif torch.cuda.get_device_capability()[0] < CAPABILITY[name]:
        pytest.skip("this GPU has no bf16")


@pytest.fixture(autouse=True)
def default_device():
    assert torch.cuda.is_available()
    if emulator:
        emulator.set_device_properties()


@pytest.fixture(params=CAPABILITY)
def precision(request, monkeypatch):
    set_fastest_precision(request.param, monkeypatch)
    return request.param


@contextmanager
def count_syncs():
    """Count host synchronizations and blocking uploads by source line.

    A real GPU reports both as synchronizations.
    """
    syncs, uploads = Counter(), Counter()
    if emulator:
        emulator.stats.reset()
        yield syncs, uploads
        syncs.update(emulator.stats.syncs)
        uploads.update(emulator.stats.uploads)
        return
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield syncs, uploads
        finally:
            torch.cuda.set_sync_debug_mode("default")
    syncs.update(f"{w.filename}:{w.lineno}" for w in caught if "synchronizing" in str(w.message))


@pytest.mark.parametrize(
    "precision", ["bf16", pytest.param("fp16", marks=pytest.mark.slow)], indirect=True
)
def test_fine_tuning_evaluation_and_detection_match_the_cpu(scenes, precision, detector):
    fine_tuning_options = "--weights", FIXTURE_MODEL, "--heading", "ship", "optimizer.lr=1e-6"
    result = run_quick_training(scenes, *fine_tuning_options, steps=2)
    assert result.status == 0 and "1 x cuda" in result.err, result.err
    assert bool(read_last_checkpoint()["scaler"]) == (precision == "fp16")
    training_ap50 = json.loads(Path("out/scores.json").read_text())["AP50"]
    options = "--weights", "out", "--device", "cuda", "--precision", precision
    evaluation_ap50 = json.loads(run_fred("evaluate", scenes, *options, "--json").out)["AP50"]
    assert training_ap50 > 50 and evaluation_ap50 == pytest.approx(training_ap50, abs=3)
    assert run_fred("detect", scenes / "val/images", *options, "--format", "csv").status == 0
    gpu_detections = Detector.load(FIXTURE_MODEL, "cuda", precision)(make_image(), score=0.4)
    expected = detector(make_image(), score=0.4)
    assert (
        compute_match_fraction(gpu_detections, expected, pixel_tolerance=1.5, score_tolerance=0.1)
        > 0.8
    )


@pytest.mark.slow
def test_export_accepts_a_model_that_was_trained_on_the_gpu(scenes, monkeypatch):
    pytest.importorskip("onnxscript")
    set_fastest_precision("fp16", monkeypatch)
    options = "--model", "nano", "data.val_fraction=0", *FEW_LAYERS
    result = run_quick_training(scenes / "train", *options, steps=1)
    assert result.status == 0 and "1 x cuda" in result.err, result.err
    assert run_fred("export", "out", "--output", "model.onnx", "--size", "64,64").status == 0


@pytest.mark.slow
def test_training_resumes_in_another_precision_and_on_the_cpu(scenes, monkeypatch):
    options = "--model", "nano", "data.val_fraction=0", *FEW_LAYERS, "--resume"
    for steps, name in enumerate(("bf16", "fp16", "bf16", "cpu"), 1):
        with monkeypatch.context() as patch:
            if name != "cpu":
                set_fastest_precision(name, patch)
            device = "cpu" if name == "cpu" else "cuda:0"
            result = run_quick_training(scenes / "train", *options, "--device", device, steps=steps)
        assert result.status == 0, result.err
        assert steps == 1 or f"Resuming at step {steps - 1} " in result.err
        assert all(tensor.isfinite().all() for tensor in read_last_checkpoint()["model"].values())


def test_fp16_skips_a_step_whose_gradients_overflow(scenes, monkeypatch):
    set_fastest_precision("fp16", monkeypatch)
    cfg = load_quick_config(scenes / "train", "data.val_fraction=0", *FEW_LAYERS, steps=3)
    trainer = Trainer(cfg)
    scaler, has_stepped = trainer.checkpointer.checkpointables["scaler"], []

    def set_scale(_):
        scaler.scale(torch.ones((), device="cuda"))
        scaler.update(2.0**100 if trainer.iter == 0 else 1.0)

    def record_step(_):
        has_stepped.append(bool(trainer.optimizer.state))

    trainer.register_hooks([CallbackHook(before_step=set_scale, after_step=record_step)])
    trainer.train()
    assert has_stepped == [False, True, True]


def test_fp32_is_not_rounded_to_tf32(detector):
    detections = Detector.load(FIXTURE_MODEL, "cuda", "fp32")(make_image())
    assert (
        compute_match_fraction(
            detections, detector(make_image()), pixel_tolerance=0.002, score_tolerance=5e-5
        )
        == 1
    )
    assert torch.backends.cudnn.allow_tf32  # the caller's setting is restored


@pytest.mark.parametrize(
    ("precision", "stages"), [("bf16", []), ("fp16", TWO_STAGES)], indirect=["precision"]
)
def test_training_step_synchronizes_once(scenes, precision, stages):
    class SyncCountingTrainer(Trainer):
        def run_step(self):
            with count_syncs() as self.sync_counts:
                super().run_step()

    settings = "data.val_fraction=0", "data.heading_classes=[ship]", "dataloader.total_batch_size=4"
    trainer = SyncCountingTrainer(load_quick_config(scenes / "train", *settings, *stages, steps=2))
    trainer.train()
    syncs, uploads = trainer.sync_counts
    print(f"\n| Syncs in a {precision} training step | {syncs.total()} | 1 |")
    assert syncs.total() == 1 and not uploads, (syncs, uploads)


@pytest.mark.parametrize(
    "precision", ["bf16", pytest.param("fp16", marks=pytest.mark.slow)], indirect=True
)
def test_cuda_graphs_give_the_gradients_of_eager_steps(scenes, precision, monkeypatch):
    """The steps alternate between two padded sizes, and the last two have frozen norms."""

    def train(graph):
        def record_step(_):
            gradients = [p.grad for p in trainer.model.parameters() if p.grad is not None]
            statistics = trainer.model.backbone.bottom_up.stem.norms[0].running_var
            steps.append([torch.cat([g.flatten() for g in gradients]).cpu(), statistics.cpu()])

        slot_counts = iter([16, 16, 24, 24] * 2 + [16] * 10)  # of objects, then of ignored ones
        monkeypatch.setattr("fred.modeling.targets.count_slots", lambda *_: next(slot_counts))
        settings = "data.val_fraction=0", "optimizer.lr=0", "dataloader.num_workers=0"
        settings += f"train.cuda_graph={graph}", "train.frozen_norms=0.3", "train.clip_norm=null"
        cfg = load_quick_config(scenes / "train", *settings, *FEW_LAYERS, steps=7)
        trainer, steps = Trainer(cfg), []
        trainer.checkpointer.checkpointables["scaler"]._init_scale = 1.0  # no overflow in fp16
        trainer.register_hooks([CallbackHook(after_step=record_step)])
        trainer.train()
        return steps

    replay = torch.cuda.CUDAGraph.replay
    with mock.patch.object(
        torch.cuda.CUDAGraph, "replay", autospec=True, side_effect=replay
    ) as spy:
        expected_steps, actual_steps = train(False), train(True)
    assert spy.call_count == 4
    for expected, actual in zip(sum(expected_steps, []), sum(actual_steps, []), strict=True):
        assert (actual - expected).norm() <= 0.05 * expected.norm()


@pytest.mark.slow
def test_accelerated_distillation_with_a_second_stage_keeps_the_accuracy(scenes):
    options = "--weights", FIXTURE_MODEL, "--teacher", "starter", *TWO_STAGES, "optimizer.lr=1e-6"
    options += "train.cuda_graph=True", "train.kernels=auto", "train.ema_decay=0.9", "data.scale=1"
    result = run_quick_training(scenes, *options, steps=3)
    assert result.status == 0, result.err
    assert json.loads(Path("out/scores.json").read_text())["AP50"] > 50


@pytest.mark.slow
def test_refit_updates_the_second_stage(precision):
    write_scenes(Path("data"), 1, (128, 128), seed=1)
    options = "--weights", "starter", "optimizer.lr=0", "train.refit=1", "data.val_fraction=0"
    result = run_quick_training(
        "data", *options, "data.scale=1", "dataloader.mapper.crop_size=129", steps=2
    )
    assert result.status == 0, result.err
    name = "head.roi.hidden.weight"
    change = read_last_checkpoint()["model"][name] - read_weights(STARTER_MODEL_PATH).tensors[name]
    assert 0 < change.abs().max() < 0.1


@pytest.mark.parametrize(
    "model", [FIXTURE_MODEL, STARTER_MODEL_PATH], ids=["one stage", "two stages"]
)
def test_detection_batch_synchronizes_at_most_4_times(precision, model):
    backend = Detector.load(model, "cuda", precision).backend
    tiles = [make_image((128, 128), seed) for seed in range(8)]
    backend(tiles[:1], 0.3)
    with count_syncs() as (syncs, uploads):
        detections = backend(tiles, 0.3)
    print(f"\n| Syncs in a {precision} detection batch | {syncs.total()} | at most 4 |")
    assert sum(map(len, detections)) >= 8 and backend.batch_size >= 8
    assert 1 <= syncs.total() <= 4 and not uploads, (syncs, uploads)


@pytest.mark.skipif(not emulator, reason="changes the memory")
def test_batch_size_scales_with_gpu_memory():
    gc.collect()
    batch_pixels, baseline = [], emulator.stats.allocated_bytes
    for memory in 80 << 30, 1 << 30, 24 << 20:
        emulator.set_device_properties(memory=baseline + memory)
        backend = Detector.load(FIXTURE_MODEL, "cuda", "fp32").backend
        batch_pixels.append(backend.info.tile_size**2 * backend.batch_size)
    large, medium, small = batch_pixels
    assert large >= medium > small == large / 8
    emulator.stats.reset()
    assert len(backend([np.zeros((192, 192, 3), np.uint8)] * 8, 0.3)) == 8
    assert emulator.stats.peak_bytes < baseline + memory


def test_select_device_rejects_a_missing_gpu():
    with pytest.raises(InputError, match="cuda:77"):
        select_device("cuda:77")


@pytest.mark.skipif(not emulator, reason="changes the compute capability")
def test_compilation_requires_compute_capability_7(scenes, monkeypatch):
    monkeypatch.setattr("fred.modeling.devices.find_spec", lambda name: name)
    assert can_compile(torch.device("cuda"))
    emulator.set_device_properties(major=6)
    monkeypatch.setattr("fred.engine.acceleration._MIN_STEPS_TO_COMPILE", 1)
    options = "--model", "nano", "data.val_fraction=0", *FEW_LAYERS
    assert (
        "requires Triton"
        in run_quick_training(scenes / "train", *options, "train.compile=True").err
    )
    result = run_quick_training(scenes / "train", *options, steps=1)
    assert result.status == 0 and "Compiling" not in result.err


@pytest.mark.skipif(bool(emulator) or torch.cuda.device_count() < 2, reason="needs two real GPUs")
def test_training_runs_on_two_gpus(scenes):
    assert run_quick_training(scenes, "--model", "nano", "--num-gpus", 2).status == 0
    assert Path("out/scores.json").exists()
