"""Lets Detectron2's yacs entry points, such as `DefaultPredictor`, use configs and model files."""

from pathlib import Path
from typing import Any

from detectron2.config import CfgNode, instantiate
from detectron2.modeling import BACKBONE_REGISTRY, META_ARCH_REGISTRY

from fred.modeling.model_file import MODEL_SUFFIX, build_model_node, read_checkpoint, read_model

from .loading import apply_overrides, load_config


def add_fred_config(cfg: CfgNode) -> None:
    """Make a yacs config describe FRED.

    If `MODEL.WEIGHTS` is a model file, the network is the one that it describes. Otherwise
    `MODEL.FRED.CONFIG` is "nano", "small", "R50" or the path of a lazy config. If that is empty,
    the network is the one in the checkpoint `MODEL.WEIGHTS`, or else R50.
    `MODEL.FRED.OVERRIDES` holds "key=value" changes to any of these.
    """
    cfg.MODEL.FRED = CfgNode({"CONFIG": "", "OVERRIDES": []})
    cfg.MODEL.META_ARCHITECTURE = "FRED"
    cfg.MODEL.BACKBONE.NAME = "build_refpn_backbone"
    cfg.INPUT.FORMAT = "RGB"
    cfg.INPUT.MIN_SIZE_TEST = 0  # images keep their size


def build_lazy_model(cfg: CfgNode) -> Any:
    """Return the model node of the lazy config that a yacs config names."""
    lazy, weights = load_config(cfg.MODEL.FRED.CONFIG or "R50"), Path(cfg.MODEL.WEIGHTS)
    if weights.suffix == MODEL_SUFFIX:
        lazy.model = build_model_node(read_model(weights).description, lazy.model)
    elif weights.suffix == ".pth" and weights.is_file():
        checkpoint = read_checkpoint(weights)
        if "description" in checkpoint and not cfg.MODEL.FRED.CONFIG:
            lazy.model = build_model_node(checkpoint["description"], lazy.model)
        if info := checkpoint.get("info"):  # The trainer derives these from the dataset.
            lazy.model.head.num_classes = len(info["class_names"])
            lazy.model.head.headed = bool(info.get("heading_classes"))
            lazy.model.round_classes = None
    if cfg.DATASETS.TEST:
        lazy.model.test_dataset = cfg.DATASETS.TEST[0]
    return apply_overrides(lazy, cfg.MODEL.FRED.OVERRIDES).model


@META_ARCH_REGISTRY.register()
def FRED(cfg: CfgNode) -> Any:
    """Build the model of `cfg`. Detectron2 finds this function by `MODEL.META_ARCHITECTURE`."""
    return instantiate(build_lazy_model(cfg))


@BACKBONE_REGISTRY.register()
def build_refpn_backbone(cfg: CfgNode, input_shape: Any = None) -> Any:
    return instantiate(build_lazy_model(cfg).backbone)
