"""Class names as an `Instances` field, so that consumers match predictions by name, not by ID."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from detectron2.structures import Instances

from fred.structures.model_info import ModelInfo
from fred.structures.sample import normalize_class_name

NAMES_FIELD = "pred_class_names"


class ClassNames(Sequence[str]):
    """The class name of each of P predictions. Supports the indexing and `cat` of `Instances`.

    Args:
        labels: (P,) indices into `info.class_names`.
        info: the metadata of the predicting model. `DOTAEvaluator` reads its score thresholds,
            heading classes and training image fingerprints.
        nms_threshold: that model's NMS IoU threshold, which also applies when tiles are merged.
    """

    def __init__(self, labels: np.ndarray, info: ModelInfo, nms_threshold: float) -> None:
        self.labels, self.info, self.nms_threshold = labels, info, nms_threshold

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: Any) -> Any:
        labels = self.labels[index.cpu().numpy() if isinstance(index, torch.Tensor) else index]
        if np.ndim(labels) == 0:
            return self.info.class_names[labels]
        return ClassNames(labels, self.info, self.nms_threshold)

    def __iter__(self) -> Iterator[str]:
        return (self.info.class_names[label] for label in self.labels)

    def __repr__(self) -> str:
        return repr(self.tolist())

    def tolist(self) -> list[str]:
        return list(self)

    def get_class_ids(self, class_names: Sequence[str]) -> np.ndarray:
        """Return the (P,) index of each name in `class_names`, or -1 where it is absent."""
        ids = {
            normalize_class_name(name): index
            for index, name in reversed(list(enumerate(class_names)))
        }
        lookup = [ids.get(normalize_class_name(name), -1) for name in self.info.class_names]
        return np.array(lookup, np.int64)[self.labels]

    @classmethod
    def cat(cls, parts: Sequence[Self]) -> Self:
        """Concatenate predictions. A class of several models keeps the first one's threshold."""
        info = parts[0].info
        for other in (part.info for part in parts if part.info != parts[0].info):
            info = replace(
                info.merge_training_fingerprints(other),
                class_names=extend_class_names(info.class_names, other.class_names),
                heading_classes=tuple(dict.fromkeys(info.heading_classes + other.heading_classes)),
                thresholds=other.thresholds | info.thresholds,
                tuned_on=tuple(sorted({*info.tuned_on, *other.tuned_on})),
            )
        labels = np.concatenate([part.get_class_ids(info.class_names) for part in parts])
        return cls(labels, info, parts[0].nms_threshold)


def extend_class_names(class_names: Sequence[str], additions: Sequence[str]) -> list[str]:
    """Return `class_names`, followed by the `additions` that match none of them."""
    keys = set(map(normalize_class_name, class_names))
    return [*class_names, *(name for name in additions if normalize_class_name(name) not in keys)]


def renumber_classes(instances: Instances, class_names: Sequence[str]) -> Instances:
    """Return a copy whose `pred_classes` index `class_names`, with -1 for an absent class."""
    ids = torch.from_numpy(instances.get(NAMES_FIELD).get_class_ids(class_names))
    fields = instances.get_fields() | {"pred_classes": ids.to(instances.pred_classes.device)}
    return Instances(instances.image_size, **fields)
