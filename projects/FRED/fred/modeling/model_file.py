"""Model files: safetensors, with the model's description as JSON in its metadata.

Loading runs no code from the file, and allocates memory only in proportion to its tensors.
"""

import hashlib
import itertools
import json
import pickle
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import torch
from detectron2.config import instantiate
from omegaconf import DictConfig
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor
from torch.nn.modules.module import register_module_parameter_registration_hook

from fred.structures.model_info import ModelInfo
from fred.utils.errors import InputError
from fred.utils.files import create_atomic_path

from .fred import FRED
from .registry import TARGET, describe_component, resolve_components

FORMAT_VERSION = 2
MODEL_SUFFIX = ".safetensors"
_LOAD_ERRORS = AssertionError, AttributeError, LookupError, TypeError, ValueError, RuntimeError


class SavedModel(NamedTuple):
    description: dict[str, Any]
    tensors: dict[str, Tensor]
    info: ModelInfo


def describe_model(model: FRED) -> dict[str, Any]:
    """Return a model's components, normalization and decoding settings as JSON values.

    Raises:
        InputError: if the model cannot be saved. Call this before training it.
    """
    attribute_names = "backbone", "head", "test_score_thresh", "test_nms_thresh", "test_voting"
    description = describe_component(
        model,
        **{name: getattr(model, name) for name in attribute_names},
        pixel_mean=model.pixel_mean.cpu().flatten().tolist(),
        pixel_std=model.pixel_std.cpu().flatten().tolist(),
        criterion=None,
        round_classes=[],  # the model's info has these two
        test_scale=1.0,
    )
    description.pop("test_dataset", None)  # a setting of one evaluation, not of the weights
    try:
        _check_shapes(description, _get_state_dict(model))
    except _LOAD_ERRORS as error:
        raise InputError(
            f"this model cannot be saved, because its arguments do not rebuild it ({error})"
        ) from error
    return description


def build_model_node(description: dict[str, Any], base: DictConfig) -> DictConfig:
    """Build a config's `model` node from a saved `description`, with the criterion of `base`."""
    node = DictConfig(resolve_components(description), flags={"allow_objects": True})
    node.criterion, node.test_scale = base.criterion, None  # the scale is `ModelInfo.scale`
    return node


def select_network_tensors(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return a state dict without the modules that only training uses."""
    return {k: v for k, v in state.items() if not k.startswith(("criterion.", "distiller."))}


def _get_state_dict(model: FRED) -> dict[str, Tensor]:
    return select_network_tensors(model.state_dict())


def _check_shapes(description: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    """Build the network on the meta device, and compare its shapes with those of `tensors`."""
    mismatch_error = ValueError("its tensors do not fit its architecture")
    counter = itertools.count()

    def count_parameter(*_: Any) -> None:  # billions of meta layers would exhaust memory
        if next(counter) > 4 * len(tensors):
            raise mismatch_error

    with register_module_parameter_registration_hook(count_parameter), torch.device("meta"):
        expected = _get_state_dict(instantiate(resolve_components(description)))
    if {k: v.shape for k, v in expected.items()} != {k: v.shape for k, v in tensors.items()}:
        raise mismatch_error


def _compute_checksum(tensors: dict[str, Tensor], metadata: dict[str, str]) -> str:
    digest = hashlib.sha256(json.dumps(metadata, sort_keys=True).encode())
    for name in sorted(tensors):
        digest.update(name.encode() + tensors[name].numpy().tobytes())
    return digest.hexdigest()


def save_model(path: Path, model: FRED, info: ModelInfo, half: bool = False) -> None:
    """Write a model file. With `half`, large tensors are stored in fp16; statistics stay fp32."""

    def convert_tensor(tensor: Tensor) -> Tensor:
        dtype = torch.float16 if half and tensor.numel() > 512 else torch.float32
        return tensor.to("cpu", dtype if tensor.is_floating_point() else None, copy=True)

    tensors = {k: convert_tensor(v).contiguous() for k, v in _get_state_dict(model).items()}
    write_model(path, SavedModel(describe_model(model), tensors, info))


def write_model(path: Path, saved: SavedModel) -> None:
    fields = {"fred_format": FORMAT_VERSION, "model": saved.description, **asdict(saved.info)}
    metadata = {key: json.dumps(value) for key, value in fields.items()}
    metadata["sha256"] = _compute_checksum(saved.tensors, metadata)
    with create_atomic_path(path, durable=True) as temporary_path:
        temporary_path.write_bytes(save(saved.tensors, metadata))


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Read the tensors and metadata of any safetensors file."""
    if not path.is_file():
        raise InputError(f"{path}: no such model file")
    try:
        with safe_open(path, "pt") as file:
            return {name: file.get_tensor(name) for name in file.keys()}, file.metadata() or {}  # noqa: SIM118
    except (SafetensorError, OSError) as error:
        raise InputError(
            f"{path}: is damaged, or is not a FRED model file such as the model.safetensors that "
            f"training writes ({error})"
        ) from error


def read_checkpoint(path: str | Path) -> dict[str, Any]:
    """Load a checkpoint with `weights_only=True`, so that it cannot execute code."""
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except FileNotFoundError as error:
        raise InputError(f"{path}: no such checkpoint") from error
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError) as error:
        raise InputError(f"{path}: is damaged, or is not a checkpoint of plain tensors") from error


def _convert_format_1(fields: dict[str, Any]) -> dict[str, Any]:
    """Convert format 1, which stored the arguments of three fixed components for RGB input."""
    architecture = fields["architecture"]
    resnet = {TARGET: "ReResNet", "in_channels": 3, **architecture["resnet"]}
    return {
        TARGET: "FRED",
        "backbone": {TARGET: "ReFPN", "bottom_up": resnet, **architecture["fpn"]},
        "head": {TARGET: "PointSetHead", "gated": False, "headed": False, **architecture["head"]},
        "test_score_thresh": 0.05,
        "test_nms_thresh": architecture["nms_threshold"],
        "test_voting": architecture["voting"],
        "round_classes": [],
    }


def read_model(path: Path) -> SavedModel:
    """Read a model file of any format, and validate its checksum and tensor shapes."""
    tensors, metadata = read_tensors(path)
    version = metadata.get("fred_format")
    if version is None:
        raise InputError(f"{path}: is a safetensors file, but not a FRED model")
    if version not in ("1", str(FORMAT_VERSION)):
        raise InputError(
            f"{path}: has format {version}, expected at most {FORMAT_VERSION}; upgrade FRED"
        )
    try:
        if metadata.pop("sha256") != _compute_checksum(tensors, metadata):
            raise ValueError("its checksum does not match")
        fields = {key: json.loads(value) for key, value in metadata.items()}
        description = _convert_format_1(fields) if version == "1" else fields["model"]
        info = ModelInfo.from_dict(fields)
        description["round_classes"] = info.round_ids
        _check_shapes(description, tensors)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    except _LOAD_ERRORS as error:
        raise InputError(f"{path}: is damaged ({str(error).partition(chr(10))[0]})") from error
    return SavedModel(description, tensors, info)


def load_model(path: Path) -> tuple[FRED, ModelInfo]:
    """Rebuild a network for inference, on the CPU."""
    saved = read_model(path)
    model = instantiate(resolve_components(saved.description))
    model.load_state_dict(saved.tensors)
    model.load_info(saved.info)
    model.test_scale = None  # the scale is `ModelInfo.scale`
    return model.eval(), saved.info
