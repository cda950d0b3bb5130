"""Atomic checkpoints, and the loading of initial weights."""

import io
import logging
import pickle
from pathlib import Path
from typing import Any, NamedTuple

import torch
from detectron2.checkpoint import DetectionCheckpointer
from torch import Tensor

from fred.modeling import FRED
from fred.modeling.channels import adapt_channels
from fred.modeling.model_file import (
    read_checkpoint,
    read_model,
    read_tensors,
    select_network_tensors,
)
from fred.structures.model_info import ModelInfo
from fred.structures.sample import normalize_class_name
from fred.utils.errors import InputError
from fred.utils.files import create_atomic_path, write_text

from .run_directory import LAST_CHECKPOINT

logger = logging.getLogger(__name__)

BACKBONE_PREFIX = "backbone.bottom_up."
PER_CLASS_TENSORS = {f"head.{a}classifier.{b}" for a in ("", "roi.") for b in ("weight", "bias")}
_HEADING_PREFIX = "head.front_vectors."


class AtomicCheckpointer(DetectionCheckpointer):
    """Updates `last_checkpoint` once a file is complete, and only then deletes older ones."""

    def __init__(
        self, model: FRED, save_dir: str, max_to_keep: int, **checkpointables: Any
    ) -> None:
        super().__init__(model, save_dir, **checkpointables)
        self.max_to_keep = max_to_keep
        self.metadata: dict[str, Any] = {}  # serializable data for every checkpoint

    def save(self, name: str, **extras: Any) -> None:
        if not self.save_to_disk:
            return
        state = {key: part.state_dict() for key, part in self.checkpointables.items()}
        check_serializable(state.get("trainer"))
        buffer = io.BytesIO()  # A full disk then raises OSError instead of a PyTorch error.
        torch.save({"model": self.model.state_dict(), **state, **self.metadata, **extras}, buffer)
        directory = Path(self.save_dir)
        with create_atomic_path(directory / f"{name}.pth", durable=True) as partial_path:
            partial_path.write_bytes(buffer.getbuffer())
        write_text(directory / LAST_CHECKPOINT, f"{name}.pth", durable=True)
        older_paths = sorted(p for p in directory.glob("model_[0-9]*.pth") if p.stem != name)
        for path in older_paths[: max(len(older_paths) - self.max_to_keep + 1, 0)]:
            path.unlink()

    def _load_file(self, filename: str) -> dict[str, Any]:
        return read_checkpoint(filename)

    def restore_state(self, saved: dict[str, Any]) -> None:
        """Load a checkpoint's state, but keep this run's optimizer settings and precision."""
        groups = self.checkpointables["optimizer"].state_dict()["param_groups"]
        saved = saved | {"optimizer": saved["optimizer"] | {"param_groups": groups}}
        self.model.load_state_dict(saved["model"])
        for key, part in self.checkpointables.items():
            if saved.get(key):  # The scaler's state is empty unless the run was in fp16.
                part.load_state_dict(saved[key])


def check_same_run(
    path: Path, saved: dict[str, Any], model: FRED, dataset_info: ModelInfo, max_iter: int
) -> ModelInfo:
    """Return a checkpoint's metadata, if this model, data and `max_iter` can resume from it."""
    info, state = ModelInfo.from_dict(saved["info"]), model.state_dict()
    shapes = [{k: v.shape for k, v in tensors.items()} for tensors in (saved["model"], state)]
    if info.class_names != dataset_info.class_names or shapes[0] != shapes[1]:
        raise InputError(f"{path}: cannot be resumed with different classes or a different model")
    old, new = ({entry.split()[0] for entry in i.trained_on} for i in (info, dataset_info))
    if old.isdisjoint(new):  # An entry is an image's fingerprint, optionally followed by an area.
        raise InputError(f"{path}: was trained on other images than this run's")
    if (step_count := saved["iteration"] + 1) > max_iter:
        raise InputError(f"{path}: has {step_count} steps, which exceeds train.max_iter={max_iter}")
    return info


def check_serializable(trainer_state: Any) -> None:
    """Raise `InputError` if a hook has state that `read_checkpoint` would not load."""
    buffer = io.BytesIO()
    try:
        torch.save(trainer_state, buffer)
        torch.load(io.BytesIO(buffer.getvalue()), map_location="cpu", weights_only=True)
    except (pickle.PickleError, AttributeError, TypeError) as error:
        raise InputError(
            "a hook's state_dict holds an object that cannot be loaded without running code; "
            "use only tensors and Python's numbers, strings, lists and dicts"
        ) from error


class Weights(NamedTuple):
    """The contents of a checkpoint, a model file, or a converted backbone, which has no info."""

    path: Path
    tensors: dict[str, Tensor]
    info: ModelInfo | None = None
    description: dict[str, Any] | None = None  # FRED 0.1's checkpoints have none


def read_weights(path: Path) -> Weights:
    if path.suffix == ".pth":
        saved = read_checkpoint(path)
        if not isinstance(saved, dict) or "info" not in saved:
            raise InputError(f"{path}: is not a FRED checkpoint")
        info = ModelInfo.from_dict(saved["info"])
        return Weights(path, select_network_tensors(saved["model"]), info, saved.get("description"))
    tensors, _ = read_tensors(path)
    if tensors and all(name.startswith(BACKBONE_PREFIX) for name in tensors):
        return Weights(path, tensors)
    description, tensors, info = read_model(path)
    return Weights(path, tensors, info, description)


def load_initial_weights(model: FRED, class_names: list[str], initial: Weights) -> None:
    """Load weights, matching classes by name. New classes keep their random initialization."""
    path, info = initial.path, initial.info
    state = {name: tensor.to("cpu", copy=True) for name, tensor in model.state_dict().items()}
    weights = dict(adapt_channels(initial.tensors, model))
    if info:
        parent_ids = {normalize_class_name(name): i for i, name in enumerate(info.class_names)}
        keys = map(normalize_class_name, class_names)
        id_map = {i: parent_ids[key] for i, key in enumerate(keys) if key in parent_ids}
        for name in state.keys() & weights.keys() & PER_CLASS_TENSORS:
            if state[name].shape[1:] == weights[name].shape[1:]:
                state[name][list(id_map)] = weights[name][list(id_map.values())].float()
                weights[name] = state[name]
        logger.info(f"Starting from {path}, with {len(id_map)} of {len(class_names)} class(es)")
    # Fine-tuning may add or remove the heading layer, and a subclass may add other layers.
    weights = {k: v for k, v in weights.items() if k in state or not k.startswith(_HEADING_PREFIX)}
    for name, tensor in weights.items():
        if name not in state or tensor.shape != state[name].shape:
            raise InputError(f"{path}: has a different architecture than the config, at {name}")
    expected = [
        name for name in select_network_tensors(state) if info or name.startswith(BACKBONE_PREFIX)
    ]
    if missing := [k for k in expected if k not in weights and not k.startswith(_HEADING_PREFIX)]:
        logger.warning(f"{path}: {len(missing)} tensor(s) such as {missing[0]} start untrained")
    model.load_state_dict(weights, strict=False)
