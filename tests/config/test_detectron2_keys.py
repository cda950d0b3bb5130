"""The config keys that Detectron2's own training script reads."""

from pathlib import Path

import pytest
import torch
from detectron2.checkpoint import DetectionCheckpointer
from detectron2.config import LazyConfig, instantiate
from detectron2.engine import SimpleTrainer, hooks
from detectron2.engine.defaults import create_ddp_model
from detectron2.evaluation import inference_on_dataset
from detectron2.utils.collect_env import collect_env_info
from helpers import FIXTURE_MODEL, QUICK_OVERRIDES, ROOT

from fred import InputError
from fred.config import load_config
from fred.config.serialization import to_container
from fred.config.validation import validate_config
from fred.data.synthetic import write_scenes
from fred.modeling.model_file import build_model_node, read_model


@pytest.mark.parametrize("name", ["fred_R50.py", "fred_nano.py", "paper/dota_v1_0.py"])
def test_detectron2_gets_constants_where_fred_chooses_at_run_time(name):
    path = ROOT / "configs" / name
    cfg, has_gpu = LazyConfig.load(str(path)), torch.cuda.is_available()
    assert type(cfg.train.max_iter) is type(cfg.dataloader.train.num_workers) is int
    assert (cfg.train.device, cfg.train.amp.enabled) == ("cuda" if has_gpu else "cpu", has_gpu)
    validate_config(cfg)  # as `Trainer` does
    assert (cfg.train.device, cfg.train.amp.enabled) == ("auto", True)
    assert cfg.train.max_iter == (10000 if "nano" in name else None)
    assert to_container(cfg)["train"] == to_container(load_config(path))["train"]


def test_detectron2_instantiates_trains_and_evaluates_a_config():
    scenes = Path("data")
    for split, seed in ("train", 1), ("val", 2):
        write_scenes(scenes / split, 3, (256, 256), seed, tanks=True)
    cfg = LazyConfig.load(str(ROOT / "configs/fred_nano.py"))
    overrides = [f"data.root={scenes}", "dataloader.train.num_workers=0", "optimizer.lr=1e-6"]
    cfg = LazyConfig.apply_overrides(cfg, [*QUICK_OVERRIDES, *overrides, "train.output_dir=."])
    with pytest.raises(InputError, match="requires model.head.num_classes=4, got 15"):
        instantiate(cfg.dataloader.train)
    cfg.model = build_model_node(read_model(FIXTURE_MODEL).description, cfg.model)
    assert "PyTorch" in collect_env_info()  # `default_setup` logs this.
    model = create_ddp_model(instantiate(cfg.model).to(cfg.train.device), **cfg.train.ddp)
    checkpointer = DetectionCheckpointer(model, cfg.train.output_dir)
    checkpointer.load(str(FIXTURE_MODEL))
    cfg.optimizer.params.model = model
    trainer = SimpleTrainer(model, instantiate(cfg.dataloader.train), instantiate(cfg.optimizer))
    schedule = hooks.LRScheduler(scheduler=instantiate(cfg.lr_multiplier))
    trainer.register_hooks(
        [schedule, hooks.PeriodicCheckpointer(checkpointer, **cfg.train.checkpointer)]
    )
    trainer.train(0, 2)
    loader, evaluator = instantiate(cfg.dataloader.test), instantiate(cfg.dataloader.evaluator)
    assert inference_on_dataset(model, loader, evaluator)["obb"]["AP50"] > 50
    assert checkpointer.get_checkpoint_file().endswith("model_final.pth")
