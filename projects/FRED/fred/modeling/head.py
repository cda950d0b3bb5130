"""The point-set head: nine points in two stages, and class scores sampled at the points."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fred.layers import (
    ORIENTATIONS,
    EquivariantDeformConv,
    Grid,
    InvariantDeformConv,
    OrdinaryVectors,
    SteerableConv,
    VectorField,
    to_rows,
)

from .dense import DenseOutput
from .registry import register_component
from .roi_head import DETAIL_STRIDE, RoIHead

_PRIOR = 0.01  # initial class probability
_CHUNK_ROWS = {"cpu": 8192, "cuda": 32768}
_GATE_UNITS = 32
_GATE_MARGIN = 3.0  # added to the gate's logit, so that it rarely rejects a positive


@register_component
class PointSetHead(nn.Module):
    """`forward` runs at every location; `classify` and `refine` run at the specified rows.

    Args:
        fields: fields of the pyramid and of both towers.
        strides: of the pyramid's levels. The towers share filters but keep a norm for each level.
        tower_depth: layers of each tower. At 0, both branches read the pyramid itself.
        initial_kernel: the filter size of the layer before the initial points.
        vector_field: "linear", "argmax" for the paper's Equation 5, or "none" for its ablation.
        invariance: of the class branch; see `InvariantDeformConv`.
        normed: also normalize after the three layers that follow the towers. The paper does not;
            trained from scratch, most of their ReLU units are then inactive.
        gated: add a cheap estimate of each location's best score, so that inference can skip the
            background. It is trained on the scores, and affects no other parameter.
        headed: also predict a vector toward each object's front.
        roi_fields: add a second stage, `RoIHead`. The pyramid must then follow a map of stride 4
            with this many fields.
        roi_sides: that stage's samples along each side of a box, on that map and on the pyramid.
    """

    def __init__(
        self,
        *,
        num_classes: int,
        fields: int,
        strides: Sequence[int],
        tower_depth: int,
        initial_kernel: int = 3,
        num_points: int = 9,
        vector_field: str = "linear",
        invariance: str = "align",
        normed: bool = True,
        gated: bool = False,
        headed: bool = False,
        roi_fields: int = 0,
        roi_sides: Sequence[int] = (7, 5),
    ) -> None:
        super().__init__()
        self.num_classes, self.strides = num_classes, tuple(strides)
        self.input_strides = (DETAIL_STRIDE, *strides) if roi_fields else self.strides
        self.equivariant = "none" not in (vector_field, invariance)

        def build_vector_field(gain: float) -> nn.Module:
            if vector_field == "none":
                return OrdinaryVectors(fields, num_points, gain)
            return VectorField(fields, num_points, vector_field, gain)

        self.box_tower, self.class_tower = (
            nn.ModuleList(
                SteerableConv(fields, fields, 3, norms=len(strides), relu=True)
                for _ in range(tower_depth)
            )
            for _ in range(2)
        )
        self.initial_conv = SteerableConv(
            fields, fields, initial_kernel, norms=len(strides) * normed, relu=True
        )
        self.initial_vectors = build_vector_field(0.3)
        self.refine_conv = EquivariantDeformConv(fields, num_points)
        self.refine_vectors = build_vector_field(0.05)
        self.class_conv = InvariantDeformConv(fields, num_points, invariance)
        # This treats all channels of a row identically, so it is equivariant and local to the row.
        norm = nn.LayerNorm(fields * ORIENTATIONS, elementwise_affine=False)
        self.activation = nn.Sequential(norm, nn.SiLU()) if normed else nn.ReLU()
        self.classifier = nn.Linear(fields * ORIENTATIONS, num_classes)
        nn.init.normal_(self.classifier.weight, std=0.01)
        nn.init.constant_(self.classifier.bias, math.log(_PRIOR / (1 - _PRIOR)))
        self.gate = None
        if gated:
            hidden = nn.Linear(self.class_conv.in_channels, _GATE_UNITS)
            self.gate = nn.Sequential(hidden, nn.ReLU(inplace=True), nn.Linear(_GATE_UNITS, 1))
        self.front_vectors = VectorField(fields, 1, "linear", 0.05) if headed else None
        self.roi = RoIHead(roi_fields, fields, num_classes, roi_sides) if roi_fields else None

    def forward(self, maps: Sequence[Tensor]) -> DenseOutput:
        """Compute the dense output from one (N, 8 F, H, W) map for each of `input_strides`."""
        details, pyramid = maps[: -len(self.strides)], maps[-len(self.strides) :]
        boxes = classes = pyramid
        for box_conv, class_conv in zip(self.box_tower, self.class_tower, strict=True):
            boxes = [box_conv(x, level) for level, x in enumerate(boxes)]
            classes = [class_conv(x, level) for level, x in enumerate(classes)]
        offsets = self.initial_vectors(
            to_rows([self.initial_conv(x, level) for level, x in enumerate(boxes)])
        )
        invariant = self.class_conv.make_invariant(to_rows(classes), offsets)
        grid = Grid.from_maps(boxes, self.strides)
        no_logits = offsets.new_empty(0)
        dense = DenseOutput(grid, pyramid, details, offsets, to_rows(boxes), invariant, no_logits)
        if self.gate is not None and not self.training:
            return dense
        # PyTorch 2.11 cannot compile `_replace`.
        return DenseOutput(*dense[:-1], self.classify_in_chunks(dense, dense.get_all_rows()))

    @torch.no_grad()
    def classify_in_chunks(self, dense: DenseOutput, rows: Tensor) -> Tensor:
        """Return (R, C) logits without gradient. The samples of all rows would exceed the cache."""
        count = _CHUNK_ROWS[rows.device.type]
        if torch.compiler.is_compiling() or rows.shape[0] <= count:
            return self.classify(dense, rows)
        return torch.cat([self.classify(dense, part) for part in rows.split(count)])

    def compute_gate_logits(self, dense: DenseOutput) -> Tensor:
        """Return (N M, 1) logits that estimate the square of each location's best score."""
        assert self.gate is not None
        hidden = self.gate[:-1](dense.class_features.detach())
        with torch.autocast(hidden.device.type, enabled=False):
            return self.gate[-1](hidden.to(self.classifier.weight.dtype))

    def compute_score_caps(self, dense: DenseOutput) -> Tensor:
        """Return the (N M,) upper bound of each location's scores in evaluation mode."""
        if self.gate is None:
            return dense.logits.amax(1).sigmoid()
        return (self.compute_gate_logits(dense)[:, 0] + _GATE_MARGIN).sigmoid()

    def compute_scores(self, dense: DenseOutput, rows: Tensor, caps: Tensor) -> Tensor:
        """Return the (R, C) scores of (R,) rows in evaluation mode, limited to (R,) `caps`.

        The gate caps the scores, so skipping its rejected rows changes no box at any threshold.
        """
        if self.gate is None:
            return dense.logits[rows].sigmoid()
        scores = self.classify_in_chunks(dense, rows).sigmoid()
        # All of a location's scores are scaled equally, so that its classes keep their order.
        return scores * (caps / scores.amax(1).clamp(min=1e-9)).clamp(max=1)[:, None]

    def classify(self, dense: DenseOutput, rows: Tensor) -> Tensor:
        """Return (R, C) logits, in full precision because rounded scores would tie in NMS."""
        offsets = dense.get_sampling_offsets(rows)
        x = self.class_conv(dense.class_features, dense.grid, rows, offsets)
        with torch.autocast(x.device.type, enabled=False):
            return self.classifier(self.activation(x.to(self.classifier.weight.dtype)))

    def refine(self, dense: DenseOutput, rows: Tensor) -> Tensor:
        """Return the (R, K, 2) refined points, in pixels."""
        return self.predict(dense, rows)[0]

    def predict(self, dense: DenseOutput, rows: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return (R, K, 2) refined points in pixels, and (R, 2) heading vectors if `headed`.

        A heading vector's dot products with the normals of the box's sides are their logits.
        """
        offsets = dense.get_sampling_offsets(rows)
        x = self.activation(self.refine_conv(dense.box_features, dense.grid, rows, offsets))
        points = dense.grid.to_pixels(rows, offsets.detach() + self.refine_vectors(x))
        return points, None if self.front_vectors is None else self.front_vectors(x)[:, 0]
