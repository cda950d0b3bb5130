"""The meta-architecture: pre-processing, and the switch between training and inference."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

import torch
import torch.nn.functional as F
from detectron2.data import MetadataCatalog
from detectron2.modeling import Backbone
from detectron2.structures import Instances
from torch import Tensor, nn
from torch.fx.experimental import _config as shape_config

from fred.inference.canvas import compute_canvas_size
from fred.inference.postprocessing import (
    Boxes,
    Decoding,
    RawPredictions,
    decode_rectangles,
    postprocess_boxes,
)
from fred.structures.model_info import ModelInfo
from fred.structures.sample import normalize_class_name
from fred.utils.errors import InputError

from .box_frames import BoxFrames
from .channels import get_pixel_statistics
from .class_names import NAMES_FIELD, ClassNames, renumber_classes
from .compilation import use_compiled_geometry
from .criterion import PointSetCriterion, compute_loss_mask
from .dense import DenseOutput
from .head import PointSetHead
from .instances import resample_image, to_instances
from .location_selection import find_peaks, select_rows_above, select_top_rows
from .openmp import disable_dynamic_threads
from .preprocessing import build_canvases
from .registry import register_component
from .roi_head import combine_scores
from .roi_losses import RoISamples, compute_roi_losses, make_roi_samples, sample_roi_rows
from .targets import TrainingBatch, gather_ground_truth

INFO_KEY = "fred_info"  # the key of `ModelInfo` in the metadata of a state dict
_ROIS_PER_IMAGE = 64  # sampled for the second stage in each training step
_LOCATIONS_PER_ROI = 8  # With static shapes, the second stage gets one box per this many locations.


@register_component
class FRED(nn.Module):
    """The fully rotation-equivariant detector of Lee et al., AAAI 2024.

    Args:
        backbone: outputs one map for each of the head's strides, finest first.
        criterion: needed for training only.
        pixel_mean, pixel_std: of values from 0 to 255. By default they suit the backbone's
            `in_channels`, or RGB if it has no such attribute.
        test_score_thresh: the minimum score of a box.
        test_nms_thresh: IoU above which the lower-scoring of two boxes of a class is suppressed.
        test_voting: average the boxes that neighboring locations predict for one object, and pass
            only the best to NMS. A head with a second stage does not vote.
        round_classes: the classes whose round objects get axis-aligned squares. None takes them
            from the loaded weights.
        test_scale: `forward` resamples images by this to detect. None uses `info.scale`, as
            `Detector` does. Boxes are in the pixels of the original.
        test_dataset: the registered dataset whose `thing_classes` are indexed by `pred_classes`.

    Attributes:
        info: the class names, score thresholds and other metadata of the weights, or None if they
            are unknown. The state dict stores it, so it is saved and loaded with the weights.
        distiller: a `Distiller` whose losses are added in training, or None. A model file omits it.
    """

    pixel_mean: Tensor
    pixel_std: Tensor

    def __init__(
        self,
        *,
        backbone: Backbone,
        head: PointSetHead,
        criterion: PointSetCriterion | None = None,
        pixel_mean: Sequence[float] | None = None,
        pixel_std: Sequence[float] | None = None,
        test_score_thresh: float = 0.05,
        test_nms_thresh: float = 0.3,
        test_voting: bool = False,
        round_classes: Sequence[int] | None = None,
        test_scale: float | None = None,
        test_dataset: str | None = None,
    ) -> None:
        super().__init__()
        strides = tuple(shape.stride for shape in backbone.output_shape().values())
        if strides != head.input_strides:
            raise ValueError(f"the head has strides {head.input_strides}, the backbone {strides}")
        self.backbone, self.head, self.criterion = backbone, head, criterion
        mean, std = get_pixel_statistics(getattr(backbone, "in_channels", 3))
        self.register_buffer("pixel_mean", torch.tensor(list(pixel_mean or mean)).view(-1, 1, 1))
        self.register_buffer("pixel_std", torch.tensor(list(pixel_std or std)).view(-1, 1, 1))
        self._compiled: dict[bool, Callable[[FRED, Tensor], DenseOutput]] = {}  # by self.training
        self.test_score_thresh = test_score_thresh
        self.test_nms_thresh = test_nms_thresh
        self.test_voting = test_voting
        self.test_scale = test_scale
        self.test_dataset = test_dataset
        self.round_classes = list(round_classes or ())
        self._round_classes_from_info = round_classes is None
        self.distiller: nn.Module | None = None
        self.info: ModelInfo | None = None
        self._loaded_info: ModelInfo | None = None
        self.register_state_dict_post_hook(_save_info)
        self.register_load_state_dict_pre_hook(_load_info)

    def load_info(self, info: ModelInfo) -> None:
        """Adopt the metadata of loaded weights. It is valid until the next training step."""
        self.info = self._loaded_info = info
        if self._round_classes_from_info:
            self.round_classes = info.round_ids

    @property
    def device(self) -> torch.device:
        return self.pixel_mean.device

    @property
    def decoding(self) -> Decoding:
        voting = self.test_voting and self.head.roi is None
        return Decoding(self.head.strides, self.test_nms_thresh, voting, self.round_classes)

    def forward(
        self, batched_inputs: Sequence[dict[str, Any]], score_thresh: float | None = None
    ) -> Any:
        """Compute the losses in training, or else the predictions.

        Args:
            batched_inputs: one dict for each image, with
                "image": (C, H, W) RGB or other bands, from 0 to 255;
                "instances", in training: `gt_boxes` (`RotatedBoxes`), `gt_classes`, and optionally
                `gt_ignored` for objects that are neither positives nor background;
                "height" and "width", optionally: the size to scale the output to;
                "class_names", optionally: the dataset's classes, overriding `test_dataset`'s;
                "tile", from `SceneTiles`: the image has already been resampled.
            score_thresh: overrides `test_score_thresh`.

        Returns:
            In training, a dict of losses. Otherwise, for each image, a dict whose "instances" has
            `pred_boxes` (`RotatedBoxes`), `scores`, `pred_classes`, `pred_corners` (P, 4, 2),
            `pred_points` (P, K, 2) and, if `info` is set, `pred_class_names`. If the dataset's
            classes are known too, `pred_classes` index those, and predictions of any other class
            are in "other_instances".
        """
        if self.training:
            if self.info is self._loaded_info and torch.is_grad_enabled():
                self.info = None  # `gt_classes` now define the IDs; FRED's trainer sets a new info
            return self.compute_losses(self.prepare_batch(batched_inputs))
        threshold = self.test_score_thresh if score_thresh is None else score_thresh
        scale = self.test_scale or (self.info.scale if self.info else 1.0)
        images = [resample_image(s["image"], 1 if "tile" in s else scale) for s in batched_inputs]
        results = zip(self.detect(images, threshold), images, batched_inputs, strict=True)
        return [
            self._build_output(to_instances(boxes, image.shape[1:], sample, self.device), sample)
            for boxes, image, sample in results
        ]

    def _build_output(self, instances: Instances, sample: dict[str, Any]) -> dict[str, Instances]:
        """Build one image's output dict, with class names and the dataset's class IDs."""
        if self.info is None:
            return {"instances": instances}
        labels = instances.pred_classes.cpu().numpy().copy()
        instances.set(NAMES_FIELD, ClassNames(labels, self.info, self.test_nms_thresh))
        class_names = sample.get("class_names") or self._get_test_classes(self.info)
        if not class_names:
            return {"instances": instances}
        instances = renumber_classes(instances, class_names)
        in_dataset = instances.pred_classes >= 0
        return {"instances": instances[in_dataset], "other_instances": instances[~in_dataset]}

    def _get_test_classes(self, info: ModelInfo) -> list[str]:
        """Return the `thing_classes` of `test_dataset`, or [] if there are none."""
        if self.test_dataset is None:
            return []
        names = MetadataCatalog.get(self.test_dataset).get("thing_classes") or []
        if names and set(map(normalize_class_name, names)).isdisjoint(
            map(normalize_class_name, info.class_names)
        ):
            raise InputError(
                f"the test dataset {self.test_dataset!r} (DATASETS.TEST, model.test_dataset) has "
                f"none of the model's classes: {', '.join(info.class_names)}"
            )
        return names

    def preprocess(self, images: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
        """Normalize and center images on one canvas. Return (N, C, H, W) and (N, 2) origins."""
        disable_dynamic_threads()  # per thread, and every eager path to the network starts here
        return build_canvases(images, self.pixel_mean, self.pixel_std, self.head.strides[-1])

    def forward_dense(self, batch: Tensor) -> DenseOutput:
        """Run the backbone and the dense part of the head. This compiles as one graph."""
        if multiple := self.backbone.size_divisibility:  # ordinary backbones may need even sides
            batch = F.pad(batch, (0, -batch.shape[3] % multiple, 0, -batch.shape[2] % multiple))
        return self.head(list(self.backbone(batch).values()))

    def compile_network(self) -> None:
        """Use `torch.compile` in the current mode, with static shapes only in training."""
        if self.training in self._compiled:
            return
        compiled = torch.compile(FRED.forward_dense, dynamic=not self.training)
        # Without these options, square images and dimensions of size 1 would be specialized.
        # cuDNN's memory format selection still guards on N > 1, so a GPU has two graphs at most.
        with_dynamic_shapes = shape_config.patch(use_duck_shape=False, backed_size_oblivious=True)  # type: ignore[attr-defined]
        self._compiled[self.training] = compiled if self.training else with_dynamic_shapes(compiled)

    def _run_network(self, batch: Tensor) -> DenseOutput:
        return self._compiled.get(self.training, FRED.forward_dense)(self, batch)

    def prepare_batch(self, batched_inputs: Sequence[dict[str, Any]]) -> TrainingBatch:
        """Copy the inputs of `forward` to the device, and pad their objects."""
        images, origins = self.preprocess([sample["image"] for sample in batched_inputs])
        instances = [sample["instances"] for sample in batched_inputs]
        return TrainingBatch(
            images, *gather_ground_truth(instances, origins, self.head.num_classes)
        )

    def compute_losses(self, batch: TrainingBatch) -> dict[str, Tensor]:
        """Return the losses by name. With the default assigner, this can be a CUDA graph."""
        if self.criterion is None:
            raise ValueError("training requires a criterion, but the model has criterion=None")
        images, objects, ignored = batch
        # Autocast's cache would keep weights that were cast without gradient, and train with those.
        head, device_type = self.head, self.device.type
        enabled = torch.is_autocast_enabled(device_type)
        with torch.autocast(device_type, enabled=enabled, cache_enabled=False):
            dense = self._run_network(images)
            with use_compiled_geometry(self.training in self._compiled and images.is_cuda):
                loss_mask = compute_loss_mask(dense, ignored, head.num_classes)
                losses, assignment = self.criterion(head, dense, objects, loss_mask)
                if head.roi is not None:
                    scores, count = (
                        dense.logits.sigmoid() * loss_mask,
                        _ROIS_PER_IMAGE * len(images),
                    )
                    is_positive = assignment.compute_positive_mask(len(scores))
                    rows = sample_roi_rows(scores, count, is_positive)
                    targets = dense.logits[rows], loss_mask[rows], objects, self.round_classes
                    samples = make_roi_samples(head, dense, rows, *targets)
                    losses |= compute_roi_losses(head.roi, samples)
            if self.distiller is not None:
                losses |= self.distiller(self, images, dense)
        return losses

    @torch.no_grad()
    def collect_roi_samples(
        self, sample: dict[str, Any], min_score: float, count: int
    ) -> RoISamples:
        """Sample up to `count` boxes over `min_score` from a training input, in evaluation mode."""
        images, objects, ignored = self.prepare_batch([sample])
        head, dense = self.head, self.forward_dense(images)
        rows, scores, _ = self._select_candidates(dense, min_score)
        loss_mask = compute_loss_mask(dense, ignored, head.num_classes)
        rows = rows[sample_roi_rows(scores * loss_mask[rows], count)]
        targets = head.classify(dense, rows), loss_mask[rows], objects, self.round_classes
        return make_roi_samples(head, dense, rows, *targets)

    def _select_candidates(
        self, dense: DenseOutput, min_score: float | Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return the (R,) candidate rows, their (R, C) scores, and any (9, R) voting neighbors."""
        rows, caps = dense.get_all_rows(), self.head.compute_score_caps(dense)
        rows = rows if min_score is None else select_rows_above(caps, min_score)
        scores = self.head.compute_scores(dense, rows, caps[rows])
        if min_score is not None:
            passed = select_rows_above(scores.amax(1), min_score)
            rows, scores = rows[passed], scores[passed]
        neighbors = dense.grid.find_neighbors(rows, caps.shape[0])
        if self.head.roi is None:
            return rows, scores, neighbors if self.decoding.voting else None
        # The second stage gets one location of each object.
        best = scores.amax(1)
        best = best * find_peaks(best, dense.get_initial_points(rows), neighbors)
        if min_score is None:
            kept = select_top_rows(best, math.ceil(rows.shape[0] / _LOCATIONS_PER_ROI))
        else:
            kept = select_rows_above(best, min_score)
        return rows[kept], scores[kept], None

    def predict(self, batch: Tensor, min_score: float | Tensor | None) -> RawPredictions:
        """Predict the boxes of locations over `min_score`. With None, all shapes are static."""
        head, dense = self.head, self._run_network(batch)
        rows, scores, voters = self._select_candidates(dense, min_score)
        points, heading_vectors = head.predict(dense, rows)
        if heading_vectors is None:
            heading_vectors = torch.zeros_like(points[:, 0])
        corners, duplicates = decode_rectangles(points, scores, voters)
        if head.roi is not None:
            frames = BoxFrames.from_boxes(corners, points)
            logit_deltas, corrections = head.roi(head.roi.sample_boxes(dense, rows, frames), frames)
            corners, points = frames.apply_corrections(corners, points, corrections)
            scores = combine_scores(scores, logit_deltas)
        image_indices = rows // dense.grid.length
        return RawPredictions(scores, points, corners, heading_vectors, duplicates, image_indices)

    @torch.no_grad()
    def detect(self, images: Sequence[Tensor], score_thresh: float) -> list[Boxes]:
        """Return the postprocessed boxes of (C, H, W) images, as NumPy arrays."""
        # An image's canvas depends only on its size, so its boxes do not depend on its batch.
        by_canvas = defaultdict(list)
        for index, image in enumerate(images):
            by_canvas[compute_canvas_size(image.shape[1:], self.head.strides[-1])].append(index)
        decoding, results = self.decoding, dict[int, Boxes]()
        for indices in by_canvas.values():
            batch, _ = self.preprocess([images[index] for index in indices])
            predictions = _copy_to_numpy(self.predict(batch, decoding.get_min_score(score_thresh)))
            sizes = [images[index].shape[1:] for index in indices]
            boxes = postprocess_boxes(predictions, sizes, score_thresh, decoding)
            results |= dict(zip(indices, boxes, strict=True))
        return [results[index] for index in range(len(images))]


def _save_info(model: FRED, state: dict[str, Any], prefix: str, metadata: dict[str, Any]) -> None:
    """Store `model.info` in the metadata of its state dict."""
    if model.info is not None:
        metadata[INFO_KEY] = asdict(model.info)


def _load_info(
    model: FRED, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: Any
) -> None:
    """Read `model.info` from the metadata of a state dict, if its class count fits the head."""
    if (info := metadata.get(INFO_KEY)) and len(info["class_names"]) == model.head.num_classes:
        model.load_info(ModelInfo.from_dict(info))


def _copy_to_numpy(predictions: RawPredictions) -> RawPredictions:
    """Copy tensors to NumPy. Copies complete in order, so only the last one needs to block."""
    copies = [tensor.to("cpu", non_blocking=True) for tensor in predictions[:-1]]
    return RawPredictions(*(tensor.numpy() for tensor in (*copies, predictions[-1].cpu())))
