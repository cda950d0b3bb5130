"""Extending the trainer with components, hooks and evaluators, as in Detectron2."""

import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from detectron2.config import LazyCall as L
from detectron2.engine import CallbackHook, HookBase, hooks
from detectron2.evaluation import DatasetEvaluator
from detectron2.layers import Conv2d
from detectron2.modeling import Backbone
from helpers import FIXTURE_MODEL, run_fred
from training_helpers import load_quick_config, read_last_checkpoint, run_quick_training

from fred.engine.run import train
from fred.engine.trainer import Trainer
from fred.evaluation.evaluator import DOTAEvaluator
from fred.modeling import PointSetHead, register_component
from fred.modeling.model_file import build_model_node, load_model, read_model, write_model
from fred.utils.errors import InputError


@register_component
class PatchBackbone(Backbone):
    def __init__(self, channels):
        super().__init__()
        self._out_feature_strides = {"p3": 8, "p4": 16, "p5": 32}
        self._out_features = list(self._out_feature_strides)
        self._out_feature_channels = dict.fromkeys(self._out_features, channels)
        self.levels = torch.nn.ModuleList(Conv2d(3, channels, 9, n, 4) for n in (8, 16, 32))

    def forward(self, images):
        return {k: level(images) for k, level in zip(self._out_features, self.levels, strict=True)}


@register_component
class ShiftedHead(PointSetHead):
    def __init__(self, **arguments):
        super().__init__(**arguments)
        self.shift = torch.nn.Parameter(torch.zeros(()))

    def classify(self, dense, rows):
        return super().classify(dense, rows) + self.shift


class StepCounter(HookBase):
    def __init__(self, start=0):
        self.count = start

    def after_step(self):
        self.count += 1

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


def load_fine_tuning_config(data):
    """Return a config for one step that barely changes the trained model."""
    cfg = load_quick_config(
        data, f"train.init_checkpoint={FIXTURE_MODEL}", "optimizer.lr=1e-6", steps=1
    )
    cfg.model = build_model_node(read_model(FIXTURE_MODEL).description, cfg.model)
    return cfg


def test_custom_backbone_and_head_train_resume_fine_tune_and_load(scenes):
    data = scenes / "train"
    cfg = load_quick_config(data, "data.val_fraction=0", steps=2)
    cfg.model.head.update(_target_=ShiftedHead, fields=8, normed=True)
    cfg.model.backbone = L(PatchBackbone)(channels=64)
    train(cfg)
    assert "Resuming at step 2 " in run_quick_training(data, "--resume", steps=3).err
    assert run_quick_training(scenes, "--weights", "out", "--output", "tuned", steps=1).status == 0
    model = load_model(Path("tuned/model.safetensors"))[0]
    assert (type(model.backbone), type(model.head)) == (
        PatchBackbone,
        ShiftedHead,
    ) and model.head.shift != 0
    assert run_fred("detect", scenes / "val/images", "--weights", "tuned").status == 0


def test_fred_components_names_the_modules_to_import(scenes, monkeypatch):
    Path("plugin_heads.py").write_text(
        "from fred.modeling import PointSetHead, register_component\n"
        "@register_component\n"
        "class PluginHead(PointSetHead): pass\n"
    )
    Path("plugin_hooks.py").touch()
    monkeypatch.syspath_prepend(Path.cwd())
    saved = read_model(FIXTURE_MODEL)
    saved.description["head"]["_target_"] = "PluginHead"
    write_model(Path("plugin.safetensors"), saved)
    command = "detect", scenes / "val/images", "--format=csv", "--weights"

    result = run_fred(*command, "plugin.safetensors")
    assert result.status == 1 and "'PluginHead'" in result.err and "FRED_COMPONENTS" in result.err
    monkeypatch.setenv("FRED_COMPONENTS", "plugin_haeds")
    result = run_fred(*command, "plugin.safetensors")
    assert result.status == 1 and "FRED_COMPONENTS names 'plugin_haeds'" in result.err
    monkeypatch.setenv("FRED_COMPONENTS", "plugin_hooks, plugin_heads")
    assert run_fred(*command, "plugin.safetensors", "--output", "actual").status == 0
    assert {"plugin_hooks", "plugin_heads"} <= sys.modules.keys()
    assert run_fred(*command, FIXTURE_MODEL, "--output", "expected").status == 0
    actual, expected = (Path(name, "S120000.csv").read_text() for name in ("actual", "expected"))
    assert actual == expected and len(actual.splitlines()) > 5


def test_head_subclass_loads_the_base_class_weights(scenes):
    cfg = load_fine_tuning_config(scenes)
    cfg.model.head._target_ = ShiftedHead
    assert train(cfg)["obb"]["AP50"] > 50


def test_unserializable_model_is_rejected_before_the_first_step(scenes):
    class Unregistered(PointSetHead):
        pass

    cfg = load_quick_config(scenes)
    cfg.model.head._target_ = Unregistered
    with pytest.raises(InputError, match="Unregistered is not a registered component"):
        Trainer(cfg)


def test_a_hook_in_a_config_keeps_its_state_when_resumed(scenes):
    cfg = load_quick_config(scenes / "train", "data.val_fraction=0", steps=2)
    cfg.train.hooks = [L(StepCounter)(start=100)]
    train(cfg)
    assert run_quick_training(scenes / "train", "--resume", steps=3).status == 0
    assert read_last_checkpoint()["trainer"]["hooks"]["StepCounter"] == {"count": 103}


def test_resume_restores_the_optimizer_the_schedule_and_a_registered_hook(scenes):
    def record_rate(trainer):
        rates.append(trainer.optimizer.param_groups[0]["lr"])

    def build_trainer():
        trainer = Trainer(load_quick_config(scenes, "train.checkpoint_period=3", steps=5))
        trainer.register_hooks([CallbackHook(before_step=record_rate)])
        return trainer

    rates, first, counter = [], build_trainer(), StepCounter()
    hook_types = (
        hooks.EvalHook,
        hooks.PeriodicCheckpointer,
        hooks.BestCheckpointer,
        hooks.LRScheduler,
    )
    assert all(any(isinstance(hook, cls) for hook in first._hooks) for cls in hook_types)
    first.register_hooks([StepCounter()])
    first.train()
    Path("out/last_checkpoint").write_text("model_0000002.pth")
    second, saved = build_trainer(), read_last_checkpoint()
    second.resume_or_load()
    second.register_hooks([counter])
    assert counter.count == 3
    torch.testing.assert_close(second.optimizer.state_dict()["state"], saved["optimizer"]["state"])
    torch.testing.assert_close(dict(second.bare_model.state_dict()), dict(saved["model"]))
    second.train()
    assert saved["optimizer"]["state"] and rates[5:] == pytest.approx(rates[3:5])


def test_unserializable_hook_state_is_rejected_before_the_first_step(scenes):
    trainer = Trainer(load_quick_config(scenes))
    trainer.register_hooks([StepCounter(np.zeros(3))])
    with pytest.raises(InputError, match="a hook's state_dict"):
        trainer.train()
    assert not Path("out/last_checkpoint").exists()


class TileCounter(DatasetEvaluator):
    def reset(self):
        self.tiles = 0

    def process(self, inputs, outputs):
        self.tiles += len(outputs)

    def evaluate(self):
        return {"custom": {"tiles": self.tiles}}


def test_trainer_runs_builtin_and_custom_evaluators(scenes):
    class CountingTrainer(Trainer):
        @classmethod
        def build_evaluator(cls, cfg, dataset_name):
            assert len(DOTAEvaluator(dataset_name).samples) == 2
            return TileCounter()

    cfg = load_fine_tuning_config(scenes)
    trainer = CountingTrainer(cfg)
    trainer.resume_or_load()
    before = Trainer.test(cfg, trainer.model)
    results = trainer.train()
    assert before["obb"]["AP50"] > 50 and results["custom"] == {"tiles": 2}
    assert trainer.storage.latest()["custom/tiles"][0] == 2
    assert Trainer.test(cfg, trainer.model) == {"obb": results["obb"]}
    assert Trainer.test(cfg, trainer.model, [TileCounter()]) == {"custom": {"tiles": 2}}
    assert trainer.bare_model.info == load_model(Path("out/model.safetensors"))[1]


def test_directory_is_read_once_and_its_samples_bypass_the_catalog(scenes, monkeypatch):
    class SubclassedTrainer(Trainer):
        @classmethod
        def test(cls, cfg, model, evaluators=None):  # Detectron2's signature
            return super().test(cfg, model, evaluators)

    trainer = SubclassedTrainer(load_quick_config(scenes, steps=1))
    monkeypatch.delattr("fred.engine.data.read_datasets")
    monkeypatch.delattr("fred.engine.data.get_samples")
    assert "AP50" in trainer.train()["obb"]
