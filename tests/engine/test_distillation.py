"""Training with a teacher, and on images without labels."""

import copy
import itertools
import shutil
from pathlib import Path

import pytest
import torch
from helpers import FIXTURE_MODEL, make_image
from model_helpers import build_test_model, make_training_input
from training_helpers import load_quick_config, read_last_checkpoint, run_quick_training

from fred.data.synthetic import write_scenes
from fred.engine.trainer import Trainer
from fred.labels.fingerprints import compute_fingerprint
from fred.modeling.distillation import Distiller
from fred.modeling.model_file import read_model


def compute_teacher_losses(student, teacher, class_names):
    student.criterion = build_test_model().criterion
    student.distiller = Distiller(teacher, student, class_names, 1.0, 1.0)
    image = torch.tensor(make_image((160, 128))).permute(2, 0, 1)
    student.train().backbone.eval()  # The norms keep the teacher's statistics.
    for module in student.head.children():
        module.eval()
    losses = student([make_training_input((128, 160), []) | {"image": image}])
    return {name: loss for name, loss in losses.items() if "teacher" in name}


@torch.no_grad()
def test_scores_are_matched_by_class_name_and_pixel_statistics(trained_model):
    names, student = trained_model.info.class_names, copy.deepcopy(trained_model)
    student.pixel_std *= 2  # The next line compensates for this.
    student.backbone.bottom_up.stem.coefficients *= 2
    for tensor in student.head.classifier.parameters():
        tensor.copy_(tensor.flip(0))
    matched, mismatched = (
        compute_teacher_losses(student, trained_model, order)["loss_teacher_scores"]
        for order in ([name.upper() for name in names[::-1]], names)
    )
    assert matched < 1e-4 and mismatched > 0.1
    new_names = [f"new {name}" for name in names]
    assert [*compute_teacher_losses(student, trained_model, new_names)] == ["loss_teacher_features"]


def test_teacher_losses_alone_train_a_student_with_other_levels(trained_model):
    levels = "model.backbone.max_level=6", "model.head.strides=[8,16,32,64]"
    layers = "model.backbone.bottom_up.stage_blocks=[0,1,1,1]", "model.head.tower_depth=0"
    student, names = build_test_model("nano", *levels, *layers), trained_model.info.class_names[:3]
    student.distiller = Distiller(trained_model, student, names, 1.0, 1.0)
    images, _ = student.preprocess([torch.tensor(make_image((128, 128))).permute(2, 0, 1)])
    optimizer, history = torch.optim.Adam(student.parameters(), 0.01), []
    for _ in range(15):
        optimizer.zero_grad()
        losses = student.distiller(student, images, student.forward_dense(images))
        sum(losses.values()).backward()
        optimizer.step()
        history.append([loss.item() for loss in losses.values()])
    assert all(last < 0.6 * first for first, last in zip(history[0], history[-1], strict=True))
    assert all(parameter.grad is None for parameter in trained_model.parameters())


def test_unlabeled_crops_have_their_fraction_and_no_background(scenes):
    write_scenes(Path("extra"), 2, (128, 128), seed=3)
    shutil.copytree(scenes / "val/images", "extra/images", dirs_exist_ok=True)
    options = f"train.teacher={FIXTURE_MODEL}", "data.unlabeled=extra", "dataloader.mosaic_share=0"
    trainer = Trainer(load_quick_config(scenes, *options, "dataloader.num_workers=0"))
    fingerprints = {
        path.name: compute_fingerprint(path) in trainer.info.trained_on
        for path in Path("extra/images").iterdir()
    }
    val_names = {path.name for path in (scenes / "val/images").iterdir()}
    assert all(is_used == (name not in val_names) for name, is_used in fingerprints.items())

    batches = itertools.islice(trainer.build_train_loader(trainer.cfg), 60)
    crops = list(itertools.chain.from_iterable(batches))
    unlabeled = [c for c in crops if (c["instances"].gt_boxes.area() == 65**2).any()]
    assert len(unlabeled) / len(crops) == pytest.approx(0.3, abs=0.08)
    losses = trainer.bare_model(unlabeled[:2])
    assert losses["loss_cls"] == 0 < losses["loss_teacher_scores"]


def test_distilled_run_resumes_and_its_model_omits_the_adapters(scenes):
    options = scenes / "train", "--teacher", FIXTURE_MODEL, "data.val_fraction=0"
    assert run_quick_training(*options, steps=1).status == 0
    assert "Resuming at step 1 " in run_quick_training(*options, "--resume", steps=2).err
    assert any(key.startswith("distiller.") for key in read_last_checkpoint()["model"])
    saved = read_model(Path("out/model.safetensors"))
    assert not any(key.startswith("distiller.") for key in saved.tensors)
    assert set(read_model(FIXTURE_MODEL).info.trained_on) < set(saved.info.trained_on)
    tuning = "--weights", "out/model_final.pth", "--output", "tuned", "data.val_fraction=0"
    assert run_quick_training(scenes / "val", *tuning, steps=1).status == 0
