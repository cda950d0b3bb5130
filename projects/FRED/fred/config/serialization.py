"""Saves a config as YAML, and loads one safely from an untrusted directory.

Detectron2's loader imports and calls whatever the file names. This one imports nothing that the
file names, and accepts only the components of a training run.
"""

import functools
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml
from detectron2.config import LazyConfig
from detectron2.engine import HookBase
from fvcore.common.param_scheduler import ParamScheduler
from omegaconf import DictConfig, ListConfig, OmegaConf

from fred.modeling.registry import resolve_components
from fred.utils.errors import InputError
from fred.utils.files import write_text

from .fallbacks import remove_fallbacks

CONFIGS = Path(__file__).parents[1] / "configs"
_NAME_TAG = "tag:yaml.org,2002:python/name:"
_KEY_REFERENCE = re.compile(r"\$\{[\w.]+\}")  # Any other interpolation calls a resolver.
_EXPONENT_FLOAT = re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$")
_TRUSTED_BASES = torch.optim.Optimizer, ParamScheduler, HookBase


class ImportPath(str):
    """The import path of a class or function."""


class _Loader(yaml.SafeLoader):
    def compose_node(self, parent: Any, index: Any) -> Any:
        if self.check_event(yaml.AliasEvent):  # A few nested aliases can exhaust memory.
            raise yaml.YAMLError("YAML aliases are not allowed")
        return super().compose_node(parent, index)


class _Dumper(yaml.SafeDumper):
    pass


for _class in (_Loader, _Dumper):  # By default, PyYAML parses 1e-4 as a string.
    _class.add_implicit_resolver("tag:yaml.org,2002:float", _EXPONENT_FLOAT, list("-+0123456789"))
_Loader.add_multi_constructor(_NAME_TAG, lambda loader, name, node: ImportPath(name))
_Dumper.add_representer(
    ImportPath, lambda dumper, name: dumper.represent_scalar(_NAME_TAG + name, "")
)


def escape_interpolations(value: Any) -> Any:
    """Escape `value` so that OmegaConf evaluates only its references to other keys."""
    if isinstance(value, dict):
        return {key: escape_interpolations(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [escape_interpolations(item) for item in value]
    if isinstance(value, Path):
        value = str(value)
    if type(value) is str and not _KEY_REFERENCE.fullmatch(value):
        return re.sub(r"(\\*)\$\{", r"\1\1\\${", value)
    return value


def get_target(node: DictConfig) -> Any:
    """Return a lazy call's target or its name. OmegaConf stores a dataclass as a typed node."""
    target = node._target_
    return OmegaConf.get_type(target) if isinstance(target, DictConfig) else target


def to_container(cfg: DictConfig) -> dict[str, Any]:
    """Convert a config to dicts, lists and scalars, with import paths for classes and functions."""

    def convert_value(raw: Any, value: Any) -> Any:
        if isinstance(raw, str) and _KEY_REFERENCE.fullmatch(raw):
            return raw
        if isinstance(value, DictConfig):
            raw_items = raw if isinstance(raw, dict) else dict.fromkeys(value)
            node = {k: convert_value(raw_items[k], value[k]) for k in value if k != "_target_"}
            if "_target_" in value:
                node["_target_"] = str(convert_value(None, get_target(value)))
            return node
        if isinstance(value, ListConfig | list | tuple):
            raw_values = raw if isinstance(raw, list) else [None] * len(value)
            return list(map(convert_value, raw_values, value))
        if isinstance(value, np.generic):
            return value.item()
        if value is None or isinstance(value, bool | int | float):
            return value
        if isinstance(value, str | Path):
            return str(value)
        if hasattr(value, "__qualname__"):
            return ImportPath(f"{value.__module__}.{value.__qualname__}")
        return ImportPath(f"{type(value).__module__}.{type(value).__qualname__}.instance")

    return convert_value(OmegaConf.to_container(cfg), cfg)


def flatten_config(node: Any, key: str = "") -> dict[str, Any]:
    """Return a container's leaves by dotted key. An import path is reduced to its last part."""
    if isinstance(node, dict):
        children = (flatten_config(v, f"{key}.{k}" if key else k) for k, v in node.items())
        return {leaf_key: leaf for child in children for leaf_key, leaf in child.items()}
    if isinstance(node, str) and (isinstance(node, ImportPath) or key.endswith("_target_")):
        return {key: node.rpartition(".")[2]}  # A class can have several import paths.
    return {key: node}


def save_config(path: Path, cfg: DictConfig) -> None:
    text = yaml.dump(to_container(cfg), Dumper=_Dumper, default_flow_style=None, allow_unicode=True)
    write_text(path, text, durable=True)


def read_saved_config(path: Path) -> dict[str, Any]:
    """Read and migrate a saved config, in the form of `to_container`. No name is resolved."""
    try:
        saved = yaml.load(path.read_bytes(), _Loader)
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        cause = " ".join(str(error).split())
        raise InputError(f"{path}: is not a config that FRED saved ({cause})") from error
    sections = "data", "dataloader", "model", "optimizer", "train", "test"
    if not isinstance(saved, dict) or not all(isinstance(saved.get(k), dict) for k in sections):
        raise InputError(f"{path}: is not a config that FRED saved; expected the keys {sections}")
    return _migrate_config(saved)


def _migrate_config(saved: dict[str, Any]) -> dict[str, Any]:
    """Move the settings of earlier releases to their current keys, and add the missing ones."""
    if "command" not in saved:  # FRED 0.1 saved train.epochs even if train.max_iter replaced it.
        saved["command"] = {"model": None, "settings": {}}
        saved["data"].setdefault("heading_classes", [])
        if saved["train"].get("max_iter") is not None:
            saved["train"]["epochs"] = None
    if "_target_" in (loader := saved["dataloader"]):  # Until 0.3, it was the training loader.
        references = {key: f"${{..{key}}}" for key in loader}
        loader["train"] = references | {"_target_": loader.pop("_target_")}
        saved["train"]["amp"] = {"enabled": saved["train"].get("amp", True)}
        if "train.amp" in (overrides := saved["command"]["settings"]):
            overrides["train.amp.enabled"] = overrides.pop("train.amp")
    defaults = _load_builtin_configs()[0]
    return saved | {key: defaults[key] | saved[key] for key in ("data", "train", "test")}


def build_config(saved: dict[str, Any], path: Path) -> DictConfig:
    """Build a config from the result of `read_saved_config(path)`."""

    def build_value(value: Any, key: Any = None) -> Any:
        if key == "_target_" or isinstance(value, ImportPath):
            return _resolve_trusted_target(str(value), path)
        if isinstance(value, dict):
            return {key: build_value(item, key) for key, item in value.items()}
        if isinstance(value, list):
            return [build_value(item) for item in value]
        return escape_interpolations(value)

    return DictConfig(build_value(saved), flags={"allow_objects": True})


@functools.cache
def _load_builtin_configs() -> list[Any]:
    """Load the default config and the paper's, which together use every built-in component."""
    names = "fred_R50.py", "paper/dota_v1_0.py"
    configs = (remove_fallbacks(LazyConfig.load(str(CONFIGS / name))) for name in names)
    return [OmegaConf.to_container(cfg) for cfg in configs]


def _iter_callables(value: Any, key: Any = None) -> Iterator[Any]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _iter_callables(item, key)
    elif callable(value):
        yield value
    elif key == "_target_":
        yield _find_imported_object(value)


def _find_imported_object(name: str) -> Any:
    module, _, attribute = name.rpartition(".")
    return vars(sys.modules[module]).get(attribute) if module in sys.modules else None


def _resolve_trusted_target(name: str, path: Path) -> Any:
    """Return the callable at the import path `name`, if a saved config is allowed to call it."""
    # Loading the built-in configs also registers the built-in components.
    builtin_targets = [item for cfg in _load_builtin_configs() for item in _iter_callables(cfg)]
    with suppress(InputError):  # This also imports the modules in FRED_COMPONENTS.
        return resolve_components({"_target_": name.rpartition(".")[2]})["_target_"]
    target = _find_imported_object(name)
    user_modules = os.environ.get("FRED_COMPONENTS", "").replace(",", " ").split()
    if callable(target) and (
        target in builtin_targets
        or (isinstance(target, type) and issubclass(target, _TRUSTED_BASES))
        or target.__module__ in user_modules
    ):
        return name if is_dataclass(target) else target  # OmegaConf treats a dataclass as a schema.
    raise InputError(
        f"{path}: names {name}, which a saved config may not call. If it is your code, add its "
        "module to the environment variable FRED_COMPONENTS, or use the run's Python config."
    )
