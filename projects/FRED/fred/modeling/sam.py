"""SAM 2.1 as a second source of boxes for point and line labels."""

from typing import Any

import cv2
import numpy as np
import torch
import torch.nn.functional as F

from fred.imagery.scene import Scene
from fred.imagery.windows import Window, scale_size
from fred.structures.detections import Detections
from fred.structures.sample import Sample
from fred.utils.errors import InputError

from .devices import select_device

MODEL_NAME = "facebook/sam2.1-hiera-tiny"
_SIDE = 512  # of SAM's input. It was trained at 1024, which has four times the pixels.
_MEAN, _STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_WINDOW_LENGTHS = 4  # A window spans at least this many object lengths.
_MAX_AREA_FRACTION = 0.25  # of a window. A larger mask is the background.
_BATCH_SIZE = 16  # points


def _fit_rectangle(mask: np.ndarray) -> tuple[np.ndarray, float]:
    """Return the (4, 2) rectangle of a mask's largest part, and the fraction that it fills."""
    contours = cv2.findContours(mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)[0]
    if not contours:
        return np.zeros((4, 2)), 0
    center, (width, height), angle = cv2.minAreaRect(max(contours, key=cv2.contourArea))
    area = (width + 1) * (height + 1)  # The contour runs through the centers of pixels.
    fill = min(np.count_nonzero(mask) / area, 1) if area < _MAX_AREA_FRACTION * mask.size else 0
    return cv2.boxPoints((center, (width + 1, height + 1), angle)) + 0.5, fill


class SamSegmenter:
    """Proposes the rectangles of SAM's three masks for each point. It is a `Segmenter`."""

    def __init__(self, device: str = "auto") -> None:
        try:
            from transformers import Sam2Config, Sam2Model
        except ImportError as error:
            raise InputError(
                "--sam requires transformers. Run `pip install transformers`."
            ) from error
        config: Any = Sam2Config.from_pretrained(MODEL_NAME)
        config.prompt_encoder_config.image_size = _SIDE
        config.vision_config.backbone_feature_sizes = [[_SIDE // n] * 2 for n in (4, 8, 16)]
        self.model = Sam2Model.from_pretrained(MODEL_NAME, config=config, use_safetensors=True)
        self.model.to(select_device(device))

    @torch.inference_mode()
    def _segment(self, pixels: np.ndarray, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return (P, 3, 4, 2) rectangles and (P, 3) scores, for (H, W, 3) pixels and P points."""
        image = torch.tensor((pixels / 255 - _MEAN) / _STD).float().permute(2, 0, 1)
        image = F.pad(image, (0, _SIDE - image.shape[2], 0, _SIDE - image.shape[1]))
        embeddings = self.model.get_image_embeddings(image[None].to(self.model.device))
        corners, scores = [], []
        for batch in torch.tensor(points).float().to(self.model.device).split(_BATCH_SIZE):
            output = self.model(image_embeddings=embeddings, input_points=batch[None, :, None])
            masks = F.interpolate(output.pred_masks[0], _SIDE, mode="bilinear").flatten(0, 1) > 0
            qualities = output.iou_scores.flatten().tolist()
            for mask, quality in zip(masks.byte().cpu().numpy(), qualities, strict=True):
                rectangle, fill = _fit_rectangle(mask)
                corners.append(rectangle)
                scores.append(quality * fill**2)
        return np.reshape(corners, (-1, 3, 4, 2)), np.reshape(scores, (-1, 3))

    def __call__(self, scene: Scene, labels: Sample, object_length: float) -> Detections:
        window_side = min(max(_SIDE, _WINDOW_LENGTHS * object_length), max(scene.size))
        size = scale_size(scene.size, _SIDE / window_side)
        factors = np.divide(size, scene.size)
        points = labels.corners.mean(1) * factors
        # Windows overlap by half, and each point uses the one whose center is nearest.
        origins = np.round(2 * points / _SIDE - 1).astype(int) * _SIDE // 2
        origins = origins.clip(0, np.subtract(size, _SIDE).clip(min=0))
        corners, scores = np.zeros((len(points), 3, 4, 2)), np.zeros((len(points), 3))
        for origin in np.unique(origins, axis=0):
            window = Window(*origin.tolist(), *np.minimum(origin + _SIDE, size).tolist())
            rows = (origins == origin).all(1)
            boxes, scores[rows] = self._segment(scene.read_rgb(window, size), points[rows] - origin)
            corners[rows] = (boxes + origin) / factors
        names, class_ids = np.unique(labels.classes.astype(str), return_inverse=True)
        is_valid = scores > 0
        return Detections(
            corners[is_valid], scores[is_valid], class_ids[is_valid.nonzero()[0]], names.tolist()
        )
