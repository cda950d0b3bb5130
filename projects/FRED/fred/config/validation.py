"""Rejects settings that are invalid, that would have no effect, or that conflict with a run's."""

from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf

from fred.modeling import RotatedCopies
from fred.utils.errors import InputError

from .fallbacks import remove_fallbacks
from .loading import SWITCH_KEYS, get_overrides
from .serialization import flatten_config, to_container

READER_KEYS = "class_field", "classes", "ignore", "rename"  # in `data`, for `read_dataset`
DERIVED_KEYS = "model.head.num_classes", "model.head.headed", "model.round_classes"

# A resumed run cannot change keys with a frozen prefix, unless they also have a mutable one.
_FROZEN = (
    *("model.", "data.", "optimizer._target_", "optimizer.params"),
    *("train.init_", "train.freeze", "train.teacher"),
)
_MUTABLE = "model.test_", "model.criterion.", "data.root", *DERIVED_KEYS
_INTEGER_MINIMUMS = {
    "train.max_iter": 1,
    "train.log_period": 1,
    "train.checkpoint_period": 0,
    "train.checkpointer.period": 0,
    "train.checkpointer.max_to_keep": 1,
    "train.eval_period": 0,
    "train.freeze_parts": 0,
    "data.tile_size": 64,
    "data.tile_overlap": 0,
    "dataloader.total_batch_size": 1,
    "dataloader.train.total_batch_size": 1,
    "dataloader.num_workers": 0,
    "dataloader.mapper.crop_size": 1,
    "test.pictures": 0,
}
_NULLABLE_KEYS = "train.max_iter", "dataloader.num_workers", "dataloader.mapper.crop_size"
_NUMBER_RANGES = {
    **dict.fromkeys(["train.frozen_norms", "train.refit", "train.ema_decay"], (0, 1)),
    "dataloader.unlabeled_fraction": (0, 0.99),
    "data.scale": (0.01, 8),
}
_CHOICES = {
    **dict.fromkeys(SWITCH_KEYS, ("auto", True, False)),
    "train.amp.enabled": (True, False),
    "test.metric": ("voc07", "area"),
}


def has_rotated_copies(cfg: DictConfig) -> bool:
    """Return whether the model has a pretrained timm backbone."""
    target = OmegaConf.select(cfg, "model.backbone.bottom_up._target_")
    return isinstance(target, type) and issubclass(target, RotatedCopies)


def validate_config(cfg: DictConfig) -> None:
    """Raise `InputError` for a setting that is invalid or would have no effect."""
    remove_fallbacks(cfg)  # `cfg` may be from `LazyConfig.load`.
    if not isinstance(amp := cfg.train.amp, DictConfig):
        raise InputError(f"train.amp is a mapping, as in Detectron2; use train.amp.enabled={amp}")
    for key, minimum in _INTEGER_MINIMUMS.items():
        value = OmegaConf.select(cfg, key)
        valid = key in _NULLABLE_KEYS if value is None else type(value) is int and value >= minimum
        if not valid:
            raise InputError(f"{key} must be an integer >= {minimum}, got {value!r}")
    for key, (low, high) in _NUMBER_RANGES.items():
        value = OmegaConf.select(cfg, key, default=low)
        in_range = isinstance(value, int | float) and low <= value <= high
        if not in_range and (key, value) != ("data.scale", None):
            raise InputError(f"{key} must be a number from {low} to {high}, got {value!r}")
    for key, choices in _CHOICES.items():
        if (value := OmegaConf.select(cfg, key)) not in choices:
            raise InputError(f"{key} must be one of {', '.join(map(str, choices))}, got {value!r}")
    train, overrides = cfg.train, get_overrides(cfg)
    if train.epochs is not None:
        if train.max_iter is not None:
            raise InputError("set train.max_iter or train.epochs, and leave the other as None")
        if not isinstance(train.epochs, int | float) or not train.epochs > 0:
            raise InputError(f"train.epochs must be a number > 0, got {train.epochs!r}")
    if overrides.get("train.refit") and not OmegaConf.select(cfg, "model.head.roi_fields"):
        raise InputError("train.refit requires a second stage (model.head.roi_fields > 0)")
    if overrides.get("train.freeze_parts") and not (
        train.init_checkpoint or has_rotated_copies(cfg)
    ):
        raise InputError("train.freeze_parts requires initial weights in train.init_checkpoint")
    for key in overrides:
        if key.startswith(("dataloader.test", "dataloader.evaluator")):
            raise InputError(f"{key} has an effect only in Detectron2's own scripts; see test.*")
    if cfg.data.unlabeled and not train.teacher:
        raise InputError("--unlabeled (data.unlabeled) requires --teacher (train.teacher)")
    directory_keys = [f"data.{key}" for key in (*READER_KEYS, "val_fraction")]
    for key in ("data.train", "data.val") if cfg.data.root else directory_keys:
        if overrides.get(key):
            raise InputError(f"{key} has no effect with data.root={cfg.data.root}")


def check_resumable(cfg: DictConfig, saved: dict[str, Any], path: Path) -> None:
    """Raise `InputError` if the data or model of `cfg` differs from the config saved at `path`."""
    old, new = flatten_config(saved), flatten_config(to_container(cfg))
    overrides = get_overrides(cfg)
    old_root, new_root = (c["data.root"] and Path(c["data.root"]).resolve() for c in (old, new))
    # A missing directory may have been moved. The trainer then compares the images.
    if old_root != new_root and (not old_root or not new_root or old_root.exists()):
        raise InputError(
            f"{path.parent}: was trained on data.root={old_root}, so cannot resume on {new_root}"
        )
    for key, value in sorted(new.items()):
        if key not in overrides and (value is None or key.endswith(".in_channels")):
            continue  # The parent model or the data has not filled it in yet.
        if key not in old and not key.startswith(tuple(overrides)):
            continue  # The run is older than this setting.
        old_value = old.get(key)
        if key in ("train.init_checkpoint", "train.teacher"):
            old_value, value = (name and Path(name).resolve() for name in (old_value, value))
        if old_value != value and key.startswith(_FROZEN) and not key.startswith(_MUTABLE):
            raise InputError(
                f"{path.parent}: has {key}={old_value}, which a resumed run cannot change to "
                f"{value}. Start a new run, or resume with the settings in {path}."
            )
