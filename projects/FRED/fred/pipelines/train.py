"""`fred.train`, which `fred train` calls: trains a model on a dataset directory."""

import json
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from detectron2.utils import comm

from fred.config.loading import set_values
from fred.engine import run
from fred.engine.auto_config import MAX_BACKBONE_ELEMENTS, choose_model_size
from fred.engine.distributed import join_torchrun_group, launch_ranks, select_rank_device
from fred.engine.run_directory import CONFIG_FILE, is_finished, read_run_config
from fred.engine.settings import BACKBONE_KEY, resolve_new_config, resolve_resumed_config
from fred.inference.model_paths import MODEL_FILE, resolve_model_path
from fred.modeling.devices import select_device
from fred.outputs.store import Store
from fred.utils.errors import InputError
from fred.utils.files import find_unused_directory

logger = logging.getLogger(__name__)

_DEFAULT_OUTPUT = Path("runs/train")


@dataclass(frozen=True)
class Run:
    """A finished run."""

    folder: Path
    model: Path  # the file for `Detector.load`
    scores: dict[str, Any] | None  # the contents of scores.json; None if nothing could be scored


@dataclass(frozen=True)
class _Request:
    size: str | None
    overrides: dict[str, Any]  # the user's options and settings, by config key
    device: str
    resume: bool
    rank_context: Callable[[], AbstractContextManager[Any]]


def train(
    data: str | Path | Sequence[str | Path],
    *,
    model: str | None = None,
    weights: str | Path | None = None,
    backbone: str | None = None,
    teacher: str | Path | None = None,
    unlabeled: str | Path | None = None,
    sam: bool = False,
    output: str | Path | None = None,
    resume: bool = False,
    heading: Sequence[str] | None = None,
    classes: Sequence[str] | None = None,
    ignore: Sequence[str] | None = None,
    rename: Mapping[str, str] | None = None,
    class_field: str | None = None,
    bands: Sequence[int] | str | None = None,
    device: str = "auto",
    num_gpus: int = 1,
    settings: Mapping[str, Any] | None = None,
    rank_context: Callable[[], AbstractContextManager[Any]] = nullcontext,
) -> Run:
    """Train on a directory in any supported format. The arguments are those of `fred train`.

    Args:
        data: a directory, or several, which are merged. Later labels replace earlier ones in their
            labeled area.
        weights: a model file, a run directory, "bundled" or "starter" to fine-tune, or "none" for
            random weights. By default, nano starts from "starter".
        backbone: the name of a pretrained timm model, which replaces the backbone.
        teacher: a model to distill, named as for `weights`.
        unlabeled: a directory of images that only `teacher` supervises.
        sam: also use SAM 2.1 for the boxes of points and lines.
        heading: the classes whose labels start with their front edge.
        settings: config overrides, such as `{"train.max_iter": 1000}`.
        rank_context: entered in each training process, for example to configure its logging.
    """
    if model not in (None, *MAX_BACKBONE_ELEMENTS):
        raise InputError(f"model must be one of {', '.join(MAX_BACKBONE_ELEMENTS)}, got {model!r}")
    names = {"heading_classes": heading, "classes": classes, "ignore": ignore}
    directories = [data] if isinstance(data, str | os.PathLike) else data
    root, *extra_roots = (str(Path(directory).resolve()) for directory in directories)
    options = {
        "data.root": root,
        "data.extra_roots": extra_roots or None,
        "train.init_checkpoint": weights and _resolve_weights_path(weights),
        BACKBONE_KEY: backbone,
        "train.teacher": teacher and _resolve_weights_path(teacher),
        "data.unlabeled": unlabeled and str(Path(unlabeled).resolve()),
        "data.sam": sam or None,
        "train.output_dir": output and str(output),
        "train.device": None if device == "auto" else device,
        "data.bands": bands if isinstance(bands, str | None) else list(bands),
        "data.class_field": class_field,
        "data.rename": rename and dict(rename),
        **{f"data.{k}": v and ([v] if isinstance(v, str) else list(v)) for k, v in names.items()},
    }
    overrides = dict(settings or {})
    if initial_weights := overrides.get("train.init_checkpoint"):
        overrides["train.init_checkpoint"] = _resolve_weights_path(initial_weights)
    for key, value in options.items():
        if value is not None and overrides.setdefault(key, value) != value:
            raise InputError(f"{key} is set twice, to {value} and to {overrides[key]}")
    output, device = overrides.pop("train.output_dir", None), overrides.pop("train.device", "auto")
    request = _Request(model, overrides, device, resume, rank_context)
    with join_torchrun_group(gpus=device != "cpu"):
        directory, resume = comm.all_gather(_find_run_directory(request, output))[0]
        launch_ranks(_train_rank, (request, directory, resume), num_gpus, device)
    # The file has a numbered name if scores.json was edited, or was written by FRED 0.1.
    path = Store(directory).find_unchanged("scores.json")
    return Run(directory, directory / MODEL_FILE, json.loads(path.read_bytes()) if path else None)


def _resolve_weights_path(weights: str | Path) -> str:
    return "" if str(weights) == "none" else str(resolve_model_path(weights).resolve())


def _find_run_directory(request: _Request, output: str | Path | None) -> tuple[Path, bool]:
    """Return the run directory and whether to resume it.

    A run is resumed on request, or if the same command left it unfinished.
    """
    configs = _DEFAULT_OUTPUT.parent.glob(f"{_DEFAULT_OUTPUT.name}*/{CONFIG_FILE}")
    newest_first = sorted(configs, key=lambda path: -path.stat().st_mtime)
    for directory in [Path(output)] if output else [path.parent for path in newest_first]:
        try:
            saved = read_run_config(directory)
        except (InputError, FileNotFoundError):
            continue
        if request.resume and (output or saved["data"]["root"] == request.overrides["data.root"]):
            return directory, True
        if saved["command"]["settings"] == request.overrides and not is_finished(directory):
            if saved["train"]["init_checkpoint"] and not request.size:
                return directory, True  # The parent model determines the size.
            device = select_device(request.device)
            if saved["command"]["model"] == choose_model_size(request.size, device):
                return directory, True
    return Path(output or find_unused_directory(_DEFAULT_OUTPUT)), False


def _train_rank(request: _Request, directory: Path, resume: bool) -> None:
    with request.rank_context():
        if request.resume and not resume:
            logger.info("There is no run to resume, so a new one starts.")
        device = select_rank_device(request.device)
        if resume:
            cfg, splits = resolve_resumed_config(request.size, request.overrides, directory), None
        else:
            cfg, splits = resolve_new_config(request.size, request.overrides, device)
        set_values(cfg, {"train.output_dir": str(directory), "train.device": request.device})
        size, devices = cfg.command.model or "custom", f"{comm.get_world_size()} x {device.type}"
        logger.info(f"Model: {size}, on {devices}, into {directory}")
        run.train(cfg, resume=resume, progress_bar=True, splits=splits)
