"""The registry of model components, and the descriptions that reference them.

A description is a lazy config in JSON: `{"_target_": "ReFPN", "fields": 8, ...}`. Its targets
are registered names, never import paths, so that a file cannot execute arbitrary code.
"""

import functools
import importlib
import inspect
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from torch import nn

from fred.utils.errors import InputError

TARGET = "_target_"
_COMPONENTS: dict[str, type] = {}


def register_component[Component: type[nn.Module]](cls: Component) -> Component:
    """Register a module class, such as a backbone or a head, so that model files can name it.

    Each instance records its constructor arguments. They must be numbers, strings,
    lists, dicts or other registered modules.
    """
    # A lazy config that defines a class runs again, in a new package, each time it is loaded.
    existing = _COMPONENTS.get(cls.__name__, cls)
    if existing.__module__.rpartition(".")[2] != cls.__module__.rpartition(".")[2]:
        raise ValueError(f"another component is already registered as {cls.__name__}")
    original_init = cls.__init__

    @functools.wraps(original_init)
    def init_and_record(self: Any, *args: Any, **kwargs: Any) -> None:
        original_init(self, *args, **kwargs)
        self._init_arguments = args, kwargs  # a subclass's `__init__` overwrites this last

    setattr(cls, "__init__", init_and_record)  # noqa: B010
    setattr(cls, "_registered", cls)  # noqa: B010
    _COMPONENTS[cls.__name__] = cls
    return cls


def describe_component(module: nn.Module, **overrides: Any) -> dict[str, Any]:
    """Return the name and constructor arguments of a registered module, with `overrides`."""
    cls = type(module)
    if getattr(cls, "_registered", None) is not cls or "_init_arguments" not in vars(module):
        raise InputError(
            f"this model cannot be saved, because {cls.__name__} is not a registered component; "
            "decorate the class with @fred.modeling.register_component"
        )
    args, kwargs = vars(module)["_init_arguments"]
    signature = inspect.signature(cls.__init__)
    bound = signature.bind(module, *args, **kwargs).arguments
    description = {TARGET: cls.__name__}
    arguments: dict[str, Any] = {}
    for name, parameter in list(signature.parameters.items())[1:]:
        if parameter.kind is parameter.VAR_KEYWORD:
            arguments |= bound.get(name, {})
        elif name in bound:
            arguments[name] = bound[name]
        elif parameter.default is not parameter.empty:
            with suppress(InputError):  # a default that is not serializable is omitted
                description[name] = _serialize_value(parameter.default, name)
    for name, value in (arguments | overrides).items():
        description[name] = _serialize_value(value, f"{cls.__name__}'s {name}")
    return description


def _serialize_value(value: Any, argument_name: str) -> Any:
    if isinstance(value, nn.Module):
        return describe_component(value)
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {key: _serialize_value(item, argument_name) for key, item in value.items()}
    if isinstance(value, Sequence):
        return [_serialize_value(item, argument_name) for item in value]
    raise InputError(
        f"this model cannot be saved, because {argument_name} is a {type(value).__name__}; "
        "expected numbers, strings, lists, dicts or registered components"
    )


def resolve_components(description: Any) -> Any:
    """Replace the names in a description by classes, for Detectron2's `instantiate`."""
    if isinstance(description, dict):
        return {
            key: _get_component(value) if key == TARGET else resolve_components(value)
            for key, value in description.items()
        }
    if isinstance(description, list):
        return [resolve_components(item) for item in description]
    if isinstance(description, str) and "${" in description:  # a config would evaluate it
        raise InputError(f"a model's arguments cannot hold an interpolation: {description!r}")
    return description


def _get_component(name: str) -> type:
    for module in os.environ.get("FRED_COMPONENTS", "").replace(",", " ").split():
        try:
            importlib.import_module(module)
        except (ImportError, TypeError) as error:  # TypeError: a relative name such as "./a.py"
            raise InputError(
                f"FRED_COMPONENTS names {module!r}, which cannot be imported ({error}); expected "
                "the name of a module that is installed or on PYTHONPATH"
            ) from error
    if name not in _COMPONENTS:
        raise InputError(
            f"the model needs the component {name!r}, which is not registered; import the module "
            "that registers it, or name that module in the environment variable FRED_COMPONENTS"
        )
    return _COMPONENTS[name]
