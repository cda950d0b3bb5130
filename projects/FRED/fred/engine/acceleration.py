"""Resolves the settings that speed up a training step: kernels, CUDA graphs and compilation."""

from typing import NamedTuple

from detectron2.utils import comm
from omegaconf import DictConfig

from fred.modeling import FRED, SoftLabelAssigner
from fred.modeling.devices import can_compile
from fred.utils.errors import InputError

_MIN_STEPS_TO_COMPILE = 5000
_TRITON_REQUIREMENT = "Triton, a C compiler and compute capability >= 7.0"


class Acceleration(NamedTuple):
    """The resolved values of the `train` keys of these names."""

    kernels: bool
    cuda_graph: bool
    compile: bool


def _resolve_setting(cfg: DictConfig, key: str, requirements: dict[str, bool]) -> bool:
    """Return whether `train.<key>` is on. "auto" is on if all `requirements` are met."""
    missing = [name for name, is_met in requirements.items() if not is_met]
    if cfg.train[key] is True and missing:
        raise InputError(f"train.{key}=True requires {missing[0]}")
    return bool(cfg.train[key]) and not missing


def choose_acceleration(cfg: DictConfig, model: FRED, remaining_steps: int) -> Acceleration:
    is_gpu, has_triton = model.device.type == "cuda", can_compile(model.device)
    has_fixed_size = bool(cfg.dataloader.mapper.crop_size)
    assigner = getattr(model.criterion, "assigner", None)
    kernels = _resolve_setting(cfg, "kernels", {"a GPU": is_gpu, _TRITON_REQUIREMENT: has_triton})
    graph_requirements = {
        "a GPU": is_gpu,
        "a single rank": comm.get_world_size() == 1,
        "dataloader.mapper.crop_size": has_fixed_size,
        "SoftLabelAssigner, which has fixed shapes": isinstance(assigner, SoftLabelAssigner),
        "a model that does not override FRED.forward": type(model).forward is FRED.forward,
    }
    cuda_graph = _resolve_setting(cfg, "cuda_graph", graph_requirements)
    if cfg.train.compile == "auto":
        # Compilation takes minutes, once for each size. A graph removes the launches in a second.
        is_worthwhile = has_fixed_size and remaining_steps >= _MIN_STEPS_TO_COMPILE
        return Acceleration(kernels, cuda_graph, has_triton and is_worthwhile and not cuda_graph)
    compiled = _resolve_setting(cfg, "compile", {_TRITON_REQUIREMENT: has_triton or not is_gpu})
    return Acceleration(kernels, cuda_graph, compiled)
