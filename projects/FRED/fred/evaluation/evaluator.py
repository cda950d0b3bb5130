"""Evaluation in Detectron2: a dataset of tiles, and an evaluator that merges their boxes."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.data import MetadataCatalog
from detectron2.evaluation import DatasetEvaluator
from detectron2.structures import Instances
from detectron2.utils import comm

from fred.data.catalog import get_samples
from fred.imagery.images import open_scene, open_scene_with_camera
from fred.imagery.resolution import compute_working_size, snap_aspect
from fred.imagery.scene import Scene
from fred.inference.merge import merge_tiles, suppress_cross_class_duplicates
from fred.inference.tiles import Tile, drop_on_nodata, plan_tiles
from fred.labels.classes import ClassRules
from fred.modeling.class_names import NAMES_FIELD, extend_class_names
from fred.modeling.instances import to_detections
from fred.outputs.dota import write_submissions
from fred.structures.detections import Detections
from fred.structures.model_info import ModelInfo
from fred.structures.sample import Sample
from fred.utils.errors import InputError

from .runner import ScoringOptions, evaluate_predictions, select_samples_to_score
from .scores import Scores

logger = logging.getLogger(__name__)

_DEFAULT_MERGE_IOU = 0.3  # for predictions that do not carry their model's NMS threshold


def should_score_difficult(dataset_name: str) -> bool:
    """Return whether a registered dataset's difficult objects are scored, as in DOTA-v1.5."""
    return MetadataCatalog.get(dataset_name).get("score_difficult", False)


class SceneTiles(torch.utils.data.Dataset):
    """The tiles that `Detector` would read from each scene, as model inputs.

    Args:
        stride: the network's largest stride.
        class_names: the dataset's classes, which the model's `pred_classes` will then index.
    """

    def __init__(
        self,
        samples: Sequence[Sample],
        info: ModelInfo,
        stride: int,
        class_names: Sequence[str] = (),
    ) -> None:
        self.scaling, self.class_names = info.scaling, class_names
        self.tiles: list[tuple[Sample, Tile]] = []
        self._open_scene: tuple[Sample, Scene] | None = None
        for sample in samples:
            with open_scene_with_camera(str(sample.image), info.scaling) as scene:
                gsd, aspect = scene.gsd, scene.aspect
                size = compute_working_size(scene.size, gsd, aspect, info.gsd, info.scale)
            tiles = plan_tiles(sample.size, [1], info.tile_size, info.tile_overlap, stride, size)
            self.tiles += [(sample, tile) for tile in tiles]

    def __len__(self) -> int:
        return len(self.tiles)

    def __getitem__(self, index: int) -> dict[str, Any]:
        sample, tile = self.tiles[index]
        if self._open_scene is None or self._open_scene[0] is not sample:
            if self._open_scene is not None:
                self._open_scene[1].close()
            self._open_scene = sample, open_scene(str(sample.image), self.scaling)
        values, valid = self._open_scene[1].read(tile.window, tile.size)
        image = torch.from_numpy(np.array(values, order="C")).permute(2, 0, 1)
        aspect = snap_aspect(self._open_scene[1].aspect)
        item = dict(image=image, valid=valid, tile=tile, aspect=aspect, image_id=sample.name)
        return item | {"class_names": self.class_names}


class DOTAEvaluator(DatasetEvaluator):
    """Scores a registered dataset as `fred evaluate` does, and writes DOTA's submission files.

    Inputs are full images, or tiles from `SceneTiles`, with their scene's "image_id". Classes are
    matched by `pred_class_names`. That field also supplies the model's score thresholds, heading
    classes, NMS threshold and training image fingerprints.

    Args:
        output_dir: where to write `Task1.zip` and `Task2.zip`.
        class_names: the names that `pred_classes` index in predictions without
            `pred_class_names`. The default is the dataset's classes.
        metric: "voc07" or "area".
        merge_iou: the threshold of the NMS that joins tiles, overriding the model's.
        trained_on: fingerprints of images or areas to exclude, in addition to the model's.
        every_class: keep a box for each class that an object scores in, as `Detector` can.
        score: one score threshold for the counts, overriding the model's per-class thresholds.
        rename: maps old to new class names, in both the labels and the predictions.

    Attributes:
        detections: after `evaluate`, each scene's merged boxes.
        scores: after `evaluate`, all metrics, including counts and headings.
    """

    def __init__(
        self,
        dataset_name: str,
        output_dir: str | Path | None = None,
        *,
        class_names: Sequence[str] | None = None,
        metric: str = "voc07",
        merge_iou: float | None = None,
        trained_on: Sequence[str] = (),
        every_class: bool = False,
        score: float | None = None,
        rename: Mapping[str, str] | None = None,
    ) -> None:
        samples, dataset_classes = get_samples(dataset_name)
        self._rules = ClassRules(rename or {}, (), ())
        self.samples = [self._rules.apply(sample) for sample in samples]
        self._dataset_name, self._image_ids = dataset_name, {sample.name for sample in samples}
        self._dataset_classes = [self._rules.rename_class(name) for name in dataset_classes]
        self._default_info = ModelInfo(list(class_names or dataset_classes))
        self._output_dir, self._metric, self._merge_iou = output_dir, metric, merge_iou
        self._trained_on, self._every_class, self._score = trained_on, every_class, score
        self.reset()

    def reset(self) -> None:
        self._parts: list[tuple[str, float, Tile, Detections]] = []
        self._model: tuple[ModelInfo, float] | None = None  # its metadata and NMS threshold
        self.detections: dict[str, Detections] = {}
        self.scores: Scores | None = None

    def process(self, inputs: list[dict[str, Any]], outputs: list[dict[str, Any]]) -> None:
        for item, output in zip(inputs, outputs, strict=True):
            if (image_id := str(item["image_id"])) not in self._image_ids:
                raise InputError(f"image_id {image_id!r} is not in dataset {self._dataset_name!r}")
            info = self._record_model(output["instances"])
            # A box of a class that the dataset lacks can still suppress a lower-scoring class.
            groups = [output[key] for key in ("instances", "other_instances") if key in output]
            parts = [to_detections(instances, info.class_names) for instances in groups]
            detections = Detections.join(parts, info.class_names)
            detections = detections[np.argsort(-detections.scores, kind="stable")]
            detections = drop_on_nodata(detections, item.get("valid"))
            tile = item.get("tile") or Tile.from_size(output["instances"].image_size[::-1])
            self._parts.append((image_id, item.get("aspect", 1.0), tile, detections))

    def _record_model(self, instances: Instances) -> ModelInfo:
        """Return the metadata of the predicting model, which must be the same for all inputs."""
        names = instances.get_fields().get(NAMES_FIELD)
        info = self._default_info if names is None else names.info
        if self._model is None:
            self._model = info, _DEFAULT_MERGE_IOU if names is None else names.nms_threshold
        if info.class_names != self._model[0].class_names:
            raise InputError(
                f"predictions have the classes {info.class_names}, but earlier ones had "
                f"{self._model[0].class_names}; call reset() before evaluating another model"
            )
        return info

    def evaluate(self) -> dict[str, dict[str, float]]:
        """Return {"obb": {"AP50", "AP75", "AP", "AP50-<class>"...}}.

        The result is empty on ranks other than the main one, and for a dataset without labels.
        """
        ranks = [rank for rank in comm.gather((self._model, self._parts)) if rank[0] is not None]
        if not ranks:
            return {}
        info, nms_threshold = ranks[0][0]
        merge_iou = nms_threshold if self._merge_iou is None else self._merge_iou
        by_scene = defaultdict(list)
        for _, parts in ranks:
            for name, aspect, tile, detections in parts:
                by_scene[name, aspect].append((tile, detections))
        merged = {}
        for (name, aspect), parts in by_scene.items():
            boxes = merge_tiles(parts, info.class_names, merge_iou, aspect=aspect)
            merged[name] = boxes if self._every_class else suppress_cross_class_duplicates(boxes)
        score_difficult = should_score_difficult(self._dataset_name)
        trained_on = [*info.trained_on, *self._trained_on]
        samples, seen = select_samples_to_score(self.samples, trained_on, score_difficult)
        min_score = -np.inf  # The model has applied its `test_score_thresh`.
        options = ScoringOptions(
            self._metric, score_difficult, self._score, min_score, self._rules, self._every_class
        )
        result = evaluate_predictions(samples, merged, self._dataset_classes, info, seen, options)
        self.detections, self.scores = result.detections, result.scores
        if self._output_dir is not None:
            model_classes = [self._rules.rename_class(name) for name in info.class_names]
            class_names = extend_class_names(model_classes, self._dataset_classes)
            write_submissions(Path(self._output_dir), self.detections, class_names)
            logger.info(f"Wrote Task1.zip and Task2.zip to {self._output_dir}")
        if self.scores is None:
            return {}
        logger.info("\n" + self.scores.table())
        return {"obb": self.scores.to_scalars()}
