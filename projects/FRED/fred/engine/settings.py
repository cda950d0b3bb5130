"""Resolves a run's settings. In increasing precedence: config, parent model, data, user.

The user's overrides are applied once, before the data is read, because they say how to read it.
Values from the parent model and the data then go only to keys that the user did not set.
"""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from detectron2.config import LazyCall
from detectron2.utils import comm
from omegaconf import DictConfig, OmegaConf

from fred.config.loading import apply_overrides, get_overrides, load_config, set_values
from fred.config.serialization import build_config, flatten_config, to_container
from fred.config.validation import DERIVED_KEYS, validate_config
from fred.inference.model_paths import STARTER_MODEL_PATH
from fred.modeling.channels import set_input_channels
from fred.modeling.model_file import build_model_node
from fred.modeling.rotated_copies import RotatedCopies, resolve_timm_name
from fred.structures.model_info import ModelInfo
from fred.structures.sample import Sample
from fred.utils.errors import InputError

from .auto_config import choose_model_size, choose_settings
from .checkpoint import Weights, read_weights
from .data import Splits, get_splits, read_data_root
from .dataset_metadata import compute_dataset_metadata
from .run_directory import CONFIG_FILE, find_last_checkpoint, read_run_config
from .teacher import inherit_teacher_preprocessing

logger = logging.getLogger(__name__)

BACKBONE_KEY = "model.backbone.bottom_up.name"  # the override that `--backbone` sets


def _set_pretrained_backbone(model: DictConfig, name: str) -> None:
    """Give a built-in `model` node a timm backbone, four levels and a second stage."""
    import timm

    statistics: Any = timm.get_pretrained_cfg(resolve_timm_name(name))
    model.pixel_mean = [255 * value for value in statistics.mean]
    model.pixel_std = [255 * value for value in statistics.std]
    model.backbone.bottom_up = LazyCall(RotatedCopies)(
        name=name, fields=[8, 24, 24, 24], in_channels=3
    )
    model.backbone.update(max_level=6, detail=True)
    model.head.update(strides=[8, 16, 32, 64], roi_fields="${..backbone.bottom_up.fields.0}")


def resolve_new_config(
    size: str | None, overrides: dict[str, Any], device: torch.device
) -> tuple[DictConfig, Splits]:
    """Return the validated config and the splits of a new `fred train` run."""
    changes_network = any(key.startswith(("model.backbone", "model.head")) for key in overrides)
    uses_starter = size in (None, "nano") and not changes_network
    parent_path = overrides.get(
        "train.init_checkpoint", str(STARTER_MODEL_PATH) if uses_starter else ""
    )
    parent = read_weights(Path(parent_path)) if parent_path else None
    cfg = load_config(choose_model_size(size, device, parent))
    set_values(cfg, {"train.init_checkpoint": parent_path or ""})
    if backbone_name := overrides.get(BACKBONE_KEY):
        if parent:
            raise InputError("--backbone cannot be used with --weights, whose model has a backbone")
        _set_pretrained_backbone(cfg.model, backbone_name)
    elif parent and parent.description:
        cfg.model = build_model_node(parent.description, cfg.model)
    validate_config(apply_overrides(cfg, overrides))
    if parent and parent.info and parent.info.heading_classes and cfg.data.heading_classes is None:
        logger.info("Headings are not kept. If your labels start at the front, use --heading.")

    inherit_teacher_preprocessing(cfg)
    dataset = read_data_root(cfg)
    logger.info(f"Classes: {', '.join(dataset.class_names)}")
    # Ranks may have different hardware, so all of them use rank 0's values.
    automatic = comm.all_gather(choose_settings(dataset, cfg, device, comm.get_world_size()))[0]
    user_keys = flatten_config(overrides).keys() | (["train.max_iter"] if cfg.train.epochs else [])
    set_values(cfg, {key: value for key, value in automatic.items() if key not in user_keys})
    return cfg, get_splits(cfg, dataset)


def resolve_resumed_config(
    size: str | None, overrides: dict[str, Any], run_directory: Path
) -> DictConfig:
    """Return the saved config of a `fred train` run, with new overrides applied."""
    cfg = build_config(read_run_config(run_directory), run_directory / CONFIG_FILE)
    if size not in (None, cfg.command.model):
        saved = f"a {cfg.command.model} model" if cfg.command.model else "a config file's model"
        raise InputError(f"{run_directory}: trains {saved}, so cannot resume with --model {size}")
    return apply_overrides(cfg, overrides)


def resolve_model_settings(cfg: DictConfig, splits: Splits) -> tuple[list[Sample], ModelInfo]:
    """Set the parent model's bands and the data's classes in `cfg`, as every trainer does.

    Returns:
        The training samples and the metadata for the model file.
    """
    path = find_last_checkpoint(Path(cfg.train.output_dir)) or Path(cfg.train.init_checkpoint or "")
    inherits_bands = cfg.data.bands is None and "data.bands" not in get_overrides(cfg)
    if inherits_bands and path.is_file() and (parent_info := read_weights(path).info):
        cfg.data.bands = parent_info.scaling.bands
    inherit_teacher_preprocessing(cfg)
    samples, info = compute_dataset_metadata(cfg.data, splits)
    _set_derived_keys(cfg, info)
    return samples, info


def resolve_evaluation_settings(cfg: DictConfig, weights: Weights) -> ModelInfo:
    """Set `cfg.model` to a trained model, and return its metadata with the changes in `cfg`."""
    info, overrides = weights.info, get_overrides(cfg)
    assert info is not None
    defaults = flatten_config(to_container(load_config("R50")))
    changed = {
        key: value
        for key, value in flatten_config(to_container(cfg)).items()
        if key in overrides or value != defaults.get(key)
    }
    if weights.description:
        cfg.model = build_model_node(weights.description, cfg.model)
        model_values = {k: v for k, v in overrides.items() if k.startswith("model.")}
        model_values |= {k: v for k, v in changed.items() if k.startswith("model.test_")}
        set_values(cfg, model_values)
    _set_derived_keys(cfg, info)

    fields: dict[str, Any] = {
        name: tuple(value) if isinstance(value := changed[key], list) else value
        for name in ("tile_size", "tile_overlap", "scale", "gsd", "bands", "value_range")
        if (key := f"data.{name}") in changed
    }
    if isinstance(fields.get("gsd"), int | float):
        fields["gsd"] = (fields["gsd"],) * 2
    if "tile_size" in fields:
        fields.setdefault("tile_overlap", min(info.tile_overlap, fields["tile_size"] // 3))
    scaling = {name: fields.pop(name) for name in ("bands", "value_range") if name in fields}
    return replace(info, scaling=replace(info.scaling, **scaling), **fields)


def _set_derived_keys(cfg: DictConfig, info: ModelInfo) -> None:
    """Set the keys of `cfg.model` that the data determines."""
    values = len(info.class_names), bool(info.heading_classes), info.round_ids
    overrides = get_overrides(cfg)
    for key, value in zip(DERIVED_KEYS, values, strict=True):
        if key in overrides and overrides[key] != value:
            raise InputError(f"{key} is derived from the data as {value}, got {overrides[key]}")
        OmegaConf.update(cfg, key, value)
    set_input_channels(cfg.model, info.scaling.channels)
