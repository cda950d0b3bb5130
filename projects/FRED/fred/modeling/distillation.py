"""Knowledge distillation: losses that make a student match a teacher's scores and features."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fred.layers import to_rows
from fred.structures.sample import normalize_class_name

from .criterion import compute_normalizer, sample_class_rows
from .dense import DenseOutput
from .fred import FRED
from .head import PointSetHead

_ADAPTER_UNITS = 256
_HARD_FRACTION = 0.07  # of the locations, by the higher of the two models' scores


def _standardize(rows: Tensor) -> Tensor:
    return F.batch_norm(rows, None, None, training=True)


def _get_pyramid_channels(model: FRED) -> int:
    return list(model.backbone.output_shape().values())[-1].channels


class Distiller(nn.Module):
    """Runs a teacher on the student's batch, and compares their common pyramid levels.

    Its parameters are an adapter for each level, from the student's features to the teacher's. The
    teacher is not a submodule, so it is neither trained nor saved.

    Args:
        teacher: a model with `info`, in evaluation mode and on the student's device.
        class_names: the student's. Scores are distilled for those that the teacher also has.
        feature_weight, score_weight: of the two losses.
    """

    student_ids: Tensor
    teacher_ids: Tensor

    def __init__(
        self,
        teacher: FRED,
        student: FRED,
        class_names: Sequence[str],
        feature_weight: float,
        score_weight: float,
    ) -> None:
        super().__init__()
        assert teacher.info is not None
        strides = teacher.head.strides, student.head.strides
        level_count = min(map(len, strides))
        if strides[0][:level_count] != strides[1][:level_count]:
            raise ValueError(f"the teacher has strides {strides[0]}, the student {strides[1]}")
        if teacher.backbone.size_divisibility != student.backbone.size_divisibility:
            raise ValueError(
                "the teacher's and the student's backbones differ in size_divisibility"
            )
        vars(self)["teacher"] = teacher
        self.feature_weight, self.score_weight = feature_weight, score_weight
        # A model's last level also detects all larger objects, so its scores are comparable only
        # with another last level's.
        self._score_levels = level_count - (strides[0] != strides[1])
        self.adapters = nn.ModuleList(
            nn.Sequential(
                nn.Linear(_get_pyramid_channels(student), _ADAPTER_UNITS),
                nn.ReLU(),
                nn.Linear(_ADAPTER_UNITS, _get_pyramid_channels(teacher), bias=False),
            )
            for _ in range(level_count)
        )
        ids = {normalize_class_name(name): i for i, name in enumerate(teacher.info.class_names)}
        keys = map(normalize_class_name, class_names)
        id_map = {index: ids[key] for index, key in enumerate(keys) if key in ids}
        self.common_classes = [class_names[index] for index in id_map]
        pairs = torch.tensor(list(id_map.items()), dtype=torch.int64).view(-1, 2)
        self.register_buffer("student_ids", pairs[:, 0].clone(), persistent=False)
        self.register_buffer("teacher_ids", pairs[:, 1].clone(), persistent=False)

    def forward(self, student: FRED, images: Tensor, dense: DenseOutput) -> dict[str, Tensor]:
        """Return the losses of the `dense` output for the student's normalized `images`."""
        teacher: FRED = vars(self)["teacher"]
        with torch.no_grad():
            scale = student.pixel_std / teacher.pixel_std
            shift = (student.pixel_mean - teacher.pixel_mean) / teacher.pixel_std
            target = teacher.forward_dense(images * scale + shift)
        errors = [
            F.mse_loss(_standardize(adapter(to_rows([x]))), _standardize(to_rows([y])))
            for adapter, x, y in zip(self.adapters, dense.pyramid, target.pyramid, strict=False)
        ]
        losses = {"loss_teacher_features": self.feature_weight * torch.stack(errors).mean() / 2}
        if self.common_classes and self._score_levels:
            loss = self._compute_score_loss(student.head, dense, teacher.head, target)
            losses["loss_teacher_scores"] = self.score_weight * loss
        return losses

    def _compute_score_loss(
        self, head: PointSetHead, dense: DenseOutput, teacher: PointSetHead, target: DenseOutput
    ) -> Tensor:
        """Return the KL divergence of the scores, weighted by their difference as in focal loss."""
        length = sum(x.shape[2] * x.shape[3] for x in dense.pyramid[: self._score_levels])
        rows, teacher_rows = (
            output.get_all_rows().view(-1, output.grid.length)[:, :length].flatten()
            for output in (dense, target)
        )
        scores = teacher.classify_in_chunks(target, teacher_rows)[:, self.teacher_ids].sigmoid()
        normalizer = compute_normalizer(scores.amax(1).square().sum())
        hardness = torch.maximum(dense.logits[rows][:, self.student_ids].sigmoid(), scores).amax(1)
        selected, weights = sample_class_rows(hardness, round(_HARD_FRACTION * len(rows)))
        logits = head.classify(dense, rows[selected]).index_select(1, self.student_ids)
        scores = scores[selected]
        entropy = -torch.xlogy(scores, scores) - torch.xlogy(1 - scores, 1 - scores)
        divergence = F.binary_cross_entropy_with_logits(logits, scores, reduction="none") - entropy
        return (divergence * (logits.sigmoid() - scores).abs() * weights).sum() / normalizer
