"""The baseline, Ultralytics YOLO26-OBB: offline loading, training options and scoring."""

import importlib
import os
from pathlib import Path
from typing import Any

import numpy as np
import torch
from baseline_graph import TILE_SIZE
from timing import print_row

from fred import Detections
from fred.evaluation.average_precision import MIN_EVALUATION_SCORE, score_detections
from fred.evaluation.scores import Scores
from fred.labels.dataset import Dataset
from fred.structures.sample import Sample

DETECTION_OPTIONS = dict(imgsz=TILE_SIZE, device="cpu", verbose=False, nms=False, max_det=1000)


def _load_checkpoint_network(path: Path) -> torch.nn.Module:
    """Load the network of an Ultralytics checkpoint, unpickling only `nn.Module` classes."""
    names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    layers = [n.rpartition(".") for n in names if n.startswith(("torch.nn.", "ultralytics.nn."))]
    objects = [getattr(importlib.import_module(module), name) for module, _, name in layers]
    allowed = [c for c in objects if isinstance(c, type) and issubclass(c, torch.nn.Module)]
    with torch.serialization.safe_globals(allowed):
        return torch.load(path, map_location="cpu", weights_only=True)["model"].float().eval()


def load_yolo(size: str, work_directory: Path, weights: Path | None = None) -> Any:
    """Return YOLO26-OBB, or None if Ultralytics is not installed.

    Args:
        work_directory: for Ultralytics' settings and exports.
        weights: a checkpoint such as yolo26n-obb.pt, or an exported model. By default, random.
    """
    os.environ.update(
        YOLO_OFFLINE="true",
        YOLO_AUTOINSTALL="false",
        YOLO_VERBOSE="false",
        YOLO_CONFIG_DIR=str(work_directory),
        ORT_DISABLE_TELEMETRY="1",
    )
    threads = torch.get_num_threads()
    try:
        from ultralytics import YOLO, settings, utils
    except ImportError:
        print_row(f"YOLO26{size}-OBB", "not installed")
        return None
    settings.update(sync=False)
    (work_directory / "Ultralytics" / "Arial.ttf").touch()  # or it tries to download one
    utils.torch_utils.cpu_threads = lambda _: threads  # the same thread count as FRED
    if weights and weights.suffix != ".pt":
        return YOLO(str(weights), task="obb")
    baseline = YOLO(f"yolo26{size}-obb.yaml")
    if weights:
        baseline.model = _load_checkpoint_network(weights)
        baseline.model.task, baseline.model.pt_path = "obb", str(work_directory / weights.name)
        baseline.ckpt = {"model": baseline.model}  # or training would start from random weights
    return baseline


def export_yolo(baseline: Any, work_directory: Path) -> Path:
    """Export a model from `load_yolo` to ONNX, and return the graph's path."""
    baseline.model.pt_path = str(work_directory / "baseline.pt")
    # OpenVINO rejects the operator that Ultralytics' `_gather` is exported as.
    type(baseline.model.model[-1])._gather = lambda _, table, index: table[0][index[0]][None]
    return Path(baseline.export(format="onnx", simplify=False, **DETECTION_OPTIONS))


def build_training_options(
    root: Path, samples: list[Sample], class_names: list[str]
) -> dict[str, Any]:
    """Write the samples under `root` in YOLO's layout, and return the options to train on them."""
    for directory in ("images", "labels"):
        (root / directory).mkdir(parents=True)
    for index, sample in enumerate(samples):
        image = root / "images" / f"{index}{sample.image.suffix}"
        image.symlink_to(sample.image.resolve())
        ids = [class_names.index(name) for name in sample.classes]
        table = np.column_stack([ids, (sample.corners / sample.size).clip(0, 1).reshape(-1, 8)])
        np.savetxt(root / "labels" / f"{index}.txt", table, "%.6g")
    (root / "val.txt").write_text(str(image))  # its trainer always validates
    (root / "data.yaml").write_text(
        f"path: {root}\ntrain: images\nval: val.txt\nnames: {class_names}"
    )
    return dict(
        data=str(root / "data.yaml"),
        project=str(root),
        imgsz=max(samples[0].size),
        cache="ram",
        val=False,
        plots=False,
        pretrained=False,
    )


def score_baseline(baseline: Any, val: Dataset, size: int | None = None) -> Scores:
    """Return area AP by FRED's evaluator, with images resized to `size` if it is set."""
    options, detections = dict(conf=MIN_EVALUATION_SCORE, max_det=2000, verbose=False), {}
    for sample in val.samples:
        result = baseline.predict(sample.image, imgsz=size or max(sample.size), **options)[0]
        boxes, names = result.obb.cpu().numpy(), list(result.names.values())
        detections[sample.name] = Detections(
            boxes.xyxyxyxy, boxes.conf, boxes.cls.astype(int), names
        )
    return score_detections(val.samples, detections, val.class_names, "area")
