"""Extends the two Detectron2 classes that have no hook for a model's class names.

`DefaultPredictor` instantiates the stock `DetectionCheckpointer`, which passes no file name or
metadata to the model, and the stock `Visualizer` reads class names only from its dataset metadata.
Other models' checkpoints and predictions are passed to the original methods unchanged.
"""

from collections import OrderedDict
from dataclasses import asdict
from pathlib import Path
from typing import Any

from detectron2.checkpoint import DetectionCheckpointer
from detectron2.data import Metadata
from detectron2.structures import Instances
from detectron2.utils.colormap import colormap
from detectron2.utils.visualizer import VisImage, Visualizer

from .class_names import NAMES_FIELD, extend_class_names, renumber_classes
from .fred import FRED, INFO_KEY
from .model_file import MODEL_SUFFIX, read_model

_original_load_file = DetectionCheckpointer._load_file
_original_draw_predictions = Visualizer.draw_instance_predictions


def _load_file(self: DetectionCheckpointer, filename: str) -> dict[str, Any]:
    """Read model files too, and pass a file's `ModelInfo` to the model in the state dict."""
    if not isinstance(self.model, FRED):
        return _original_load_file(self, filename)
    if str(filename).endswith(MODEL_SUFFIX):
        saved = read_model(Path(filename))
        checkpoint = {"model": saved.tensors, "info": asdict(saved.info)}
    else:
        checkpoint = _original_load_file(self, filename)
    info = checkpoint.get("info")
    if isinstance(info, dict) and "class_names" in info:
        metadata = getattr(checkpoint["model"], "_metadata", {})
        checkpoint["model"] = OrderedDict(checkpoint["model"])
        vars(checkpoint["model"])["_metadata"] = {**metadata, "": {INFO_KEY: info}}
    return checkpoint


def _draw_instance_predictions(
    self: Visualizer, predictions: Instances, *args: Any, **kwargs: Any
) -> VisImage:
    """Label predictions by their class names, whichever classes `self.metadata` lists."""
    if not predictions.has(NAMES_FIELD) or not predictions.has("pred_classes"):
        return _original_draw_predictions(self, predictions, *args, **kwargs)
    metadata, model_classes = self.metadata, predictions.get(NAMES_FIELD).info.class_names
    class_names = extend_class_names(metadata.get("thing_classes") or [], model_classes)
    colors, palette = list(metadata.get("thing_colors") or []), colormap(rgb=True)
    if colors:
        colors += [palette[index % len(palette)] for index in range(len(colors), len(class_names))]
    fields = metadata.as_dict() if isinstance(metadata, Metadata) else metadata
    self.metadata = Metadata(**{**fields, "thing_classes": class_names, "thing_colors": colors})
    try:
        predictions = renumber_classes(predictions, class_names)
        return _original_draw_predictions(self, predictions, *args, **kwargs)
    finally:
        self.metadata = metadata


def patch_detectron2() -> None:
    """Install both methods. `DefaultPredictor` and user code instantiate the stock classes."""
    DetectionCheckpointer._load_file = _load_file
    Visualizer.draw_instance_predictions = _draw_instance_predictions
