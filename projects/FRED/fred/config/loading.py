"""Loads lazy configs and applies overrides to them.

A loaded config also has a `command` node. `command.model` is the built-in size that it came from,
if any, and `command.settings` holds the user's overrides by key.
"""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from detectron2.config import LazyConfig, instantiate
from detectron2.utils.file_io import PathManager
from detectron2.utils.registry import locate
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from fred.utils.errors import InputError

from .fallbacks import remove_fallbacks
from .serialization import (
    CONFIGS,
    build_config,
    escape_interpolations,
    get_target,
    read_saved_config,
)

# These hold names and paths, so their values are not parsed as numbers or lists.
_STRING_KEYS = {
    *("data.root", "data.train", "data.val", "data.class_field", "data.unlabeled"),
    *("train.output_dir", "train.init_checkpoint", "train.teacher"),
}
SWITCH_KEYS = "train.kernels", "train.cuda_graph", "train.compile"  # True, False or "auto"
_LENGTH_KEYS = "train.max_iter", "train.epochs"

PathManager.set_logging(False)  # iopath's telemetry fails and prints a traceback.


def load_config(source: str | Path, overrides: Sequence[str] = ()) -> DictConfig:
    """Load a config and apply "key=value" overrides.

    Args:
        source: "nano", "small", "R50", a Python config, or the `config.yaml` of a run.
    """
    builtin_path = CONFIGS / f"fred_{source}.py"
    path = builtin_path if builtin_path.is_file() else Path(source)
    if not path.is_file():
        raise InputError(f"{source}: no such config file")
    if path.suffix == ".py":
        cfg = remove_fallbacks(LazyConfig.load(str(path)))
        cfg.command = {"model": str(source) if path is builtin_path else None}
    else:
        cfg = build_config(read_saved_config(path), path)
    cfg.command.settings = {}
    return apply_overrides(cfg, overrides)


def instantiate_with(node: DictConfig, *args: Any, **kwargs: Any) -> Any:
    """Instantiate `node` with extra arguments that do not belong in a config, such as a model."""
    keys = [str(key) for key in node if key != "_target_" and key not in kwargs]
    return _locate_target(node)(*args, **{key: instantiate(node[key]) for key in keys}, **kwargs)


def parse_overrides(overrides: Sequence[str]) -> dict[str, Any]:
    """Parse "key=value" strings, whose values are YAML."""
    values: dict[str, Any] = {}
    for override in overrides:
        key, separator, text = override.partition("=")
        if not separator:
            raise InputError(f"expected an override of the form key=value, got {override!r}")
        if key in _STRING_KEYS and text != "null":
            values[key] = text
            continue
        try:
            parsed: Any = OmegaConf.to_container(OmegaConf.from_dotlist([f"value={text}"]))
        except (OmegaConfBaseException, YAMLError) as error:
            raise InputError(f"{key} must be a YAML value, got {text!r}") from error
        values[key] = parsed["value"]
    return values


def apply_overrides(cfg: DictConfig, overrides: Sequence[str] | Mapping[str, Any]) -> DictConfig:
    """Apply the user's "key=value" strings or values by key, and record them in `cfg.command`."""
    values = dict(overrides) if isinstance(overrides, Mapping) else parse_overrides(overrides)
    set_values(cfg, values)
    recorded = escape_interpolations(get_overrides(cfg) | values)
    OmegaConf.update(cfg, "command.settings", recorded, merge=False)
    return cfg


def get_overrides(cfg: DictConfig) -> dict[str, Any]:
    """Return the user's overrides by key. A config from `LazyConfig.load` has none."""
    node = OmegaConf.select(cfg, "command.settings")
    overrides: Any = OmegaConf.to_container(node, resolve=True) if node else {}
    return overrides


def set_values(cfg: DictConfig, values: Mapping[str, Any]) -> None:
    """Set values by key. Unlike Detectron2, reject an unknown key instead of adding it."""
    for key, value in values.items():
        current = _get_value(cfg, key)
        is_number = isinstance(current, int | float) and key not in SWITCH_KEYS
        if is_number and not isinstance(value, int | float | None):
            raise InputError(f"{key} must be a number or boolean such as {current}, got {value!r}")
        try:
            OmegaConf.update(cfg, key, escape_interpolations(value))
        except (OmegaConfBaseException, TypeError) as error:
            raise InputError(f"{key} cannot be set to {value!r}") from error
    # The length of a run is in iterations or in epochs, so setting one clears the other.
    for key, other_key in (_LENGTH_KEYS, _LENGTH_KEYS[::-1]):
        if values.get(key) is not None and other_key not in values:
            OmegaConf.update(cfg, other_key, None)


def _locate_target(node: DictConfig) -> Any:
    target = get_target(node)
    return locate(target) if isinstance(target, str) else target


def _get_parameter_defaults(target: Any) -> dict[str, Any]:
    """Return a callable's defaults by name, including those of bases that receive `**kwargs`."""
    defaults: dict[str, Any] = {}
    for function in target.__mro__[:-1] if inspect.isclass(target) else [target]:
        parameters = inspect.signature(function).parameters.values()
        named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        defaults = {p.name: p.default for p in named} | defaults
        if not any(p.kind is p.VAR_KEYWORD for p in parameters):
            break
    return defaults


def _iter_settings(node: DictConfig, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield every key and value, including arguments that a lazy call leaves at their defaults."""
    defaults = _get_parameter_defaults(_locate_target(node)) if "_target_" in node else {}
    explicit = {str(key): value for key, value in node.items_ex(resolve=False)}
    for key, value in (defaults | explicit).items():
        if f"{prefix}{key}" != "command":
            yield f"{prefix}{key}", value
            if isinstance(value, DictConfig) and key != "_target_":
                yield from _iter_settings(value, f"{prefix}{key}.")


def _get_value(cfg: DictConfig, key: str) -> Any:
    values = dict(_iter_settings(cfg))
    if key not in values:
        suffix = "." + key.rpartition(".")[2]
        similar = [k for k in values if k.endswith(suffix)] or get_close_matches(key, values)
        hint = f"; did you mean {similar[0]}?" if similar else ""
        raise InputError(f"the config has no setting {key}{hint}")
    return values[key]
