"""The training step on several threads, and with non-finite losses and gradients."""

import os
from pathlib import Path

import pytest
import torch
from detectron2.engine import CallbackHook
from helpers import ROOT, run_python
from training_helpers import load_quick_config, read_last_checkpoint

from fred.engine.trainer import Trainer
from fred.modeling.model_file import read_model
from fred.utils.errors import TrainingError

THREADED_TRAINING = """
import os, sys, torch
sys.path.insert(0, sys.argv[2])
from training_helpers import load_quick_config
from fred.engine.trainer import Trainer

def compute_gradients(thread_count):
    torch.set_num_threads(thread_count)
    overrides = "data.val_fraction=0", "optimizer.lr=0", "dataloader.num_workers=0"
    overrides += ("train.amp.enabled=False",)
    trainer = Trainer(load_quick_config(sys.argv[1], *overrides, steps=2))
    trainer.train()
    return torch.cat([p.grad.flatten() for p in trainer.model.parameters() if p.grad is not None])

expected = compute_gradients(1)
for thread_count in 2, os.cpu_count() + 1:
    print(((compute_gradients(thread_count) - expected).norm() / expected.norm()).item())
"""


def test_gradients_do_not_depend_on_thread_count_under_dynamic_openmp(scenes, monkeypatch):
    # With more threads than cores, a dynamic runtime starts fewer than requested at any load.
    monkeypatch.setenv("OMP_DYNAMIC", "true")
    monkeypatch.setenv("OMP_WAIT_POLICY", "passive")
    monkeypatch.setenv("MKL_DYNAMIC", "false")
    monkeypatch.setenv("OMP_NUM_THREADS", str(os.cpu_count() + 1))
    result = run_python("-c", THREADED_TRAINING, scenes / "train", ROOT / "tests")
    assert result.status == 0, result.err
    errors = [float(line) for line in result.out.split()]
    assert len(errors) == 2 and all(error < 0.01 for error in errors), errors


def build_failing_trainer(scenes, source, failing_steps, step_count):
    """Return a trainer with a NaN `source` at `failing_steps`, and its state after each step."""
    trainer = Trainer(load_quick_config(scenes / "train", "data.val_fraction=0", steps=step_count))
    model, states = trainer.bare_model, []

    def inject_nan(tensor):
        return tensor * torch.nan if trainer.iter in failing_steps else tensor

    def record_state(_):
        states.append(torch.cat([tensor.flatten() for tensor in model.state_dict().values()]))

    if source == "gradient":
        model.head.classifier.weight.register_hook(inject_nan)
    else:
        model.backbone.bottom_up.stem.register_forward_hook(
            lambda _, __, output: inject_nan(output)
        )
    trainer.register_hooks([CallbackHook(after_step=record_state)])
    return trainer, states


@pytest.mark.parametrize(
    "source, message", [("gradient", "gradient of head.classifier.weight"), ("activation", "loss_")]
)
def test_isolated_non_finite_steps_leave_the_model_unchanged(scenes, source, message, monkeypatch):
    warnings = []
    monkeypatch.setattr("fred.engine.train_loop.logger.warning", warnings.append)
    trainer, states = build_failing_trainer(scenes, source, {1, 2, 3, 5}, 7)
    trainer.train()
    changed = [not torch.equal(*pair) for pair in zip(states, states[1:], strict=False)]
    assert changed == [False, False, False, True, False, True] and states[-1].isfinite().all()
    assert len(warnings) == 4 and all(message in warning for warning in warnings)


def test_consecutive_non_finite_steps_stop_training(scenes):
    trainer, _ = build_failing_trainer(scenes, "gradient", range(1, 20), 20)
    with pytest.raises(TrainingError, match=r"step 4: .*classifier.weight.* 4 consecutive steps"):
        trainer.train()
    assert not Path("out/model.safetensors").exists()


def test_weight_average_is_scored_saved_and_resumed(scenes):
    class RecordingTrainer(Trainer):
        def run_step(self):
            super().run_step()
            weights.append(self.model.head.classifier.weight.detach().clone())

        @classmethod
        def test(cls, cfg, model, evaluators=None):
            scored.append(model.head.classifier.weight.detach().clone())
            return {"obb": {"AP50": -len(scored)}}

    def train(resume):
        settings = "train.ema_decay=0.15", "train.checkpoint_period=3", "train.eval_period=3"
        trainer = RecordingTrainer(load_quick_config(scenes, *settings, steps=5))
        trainer.resume_or_load(resume)
        trainer.train()

    weights, scored, name = [], [], "head.classifier.weight"
    train(resume=False)
    Path("out/last_checkpoint").write_text("model_0000002.pth")
    assert torch.equal(read_last_checkpoint()["model"][name], weights[2])
    del weights[3:]
    train(resume=True)
    averages = [weights[0]]
    for weight, rate in zip(weights[1:], (1 / 1.1, 0.85, 0.85, 0.85), strict=True):
        averages.append(averages[-1].lerp(weight, rate))
    best, final = (
        read_model(Path(f"out/model{k}.safetensors")).tensors[name] for k in ("_best", "")
    )
    torch.testing.assert_close([scored[0], best], [averages[2]] * 2, atol=1e-7, rtol=0)
    torch.testing.assert_close([scored[-1], final], [averages[4]] * 2, atol=1e-7, rtol=0)
    assert not torch.allclose(final, weights[4], atol=1e-6, rtol=0)
