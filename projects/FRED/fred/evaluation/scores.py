"""`Scores`, the result of an evaluation, and its table and JSON formats."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from tabulate import tabulate

from .matching import DetectionTable, LabelTable

_AP_KEYS = "AP50", "AP75", "AP"
_COUNT_KEYS = "precision", "recall", "F1"
# The key, heading and format of each column after the class.
_COLUMNS = [
    ("objects", "objects", "d"),
    ("AP50", "AP50", ".2f"),
    ("AP75", "AP75", ".2f"),
    ("AP", "AP50:95", ".2f"),
    ("threshold", "score", ".2f"),
    ("precision", "precision", ".1f"),
    ("recall", "recall", ".1f"),
    ("F1", "F1", ".1f"),
    ("count_error", "count %", "+.1f"),
    ("front", "front", ".1f"),
]


class Curve(NamedTuple):
    """Recall and precision at IoU 0.5, from 0 to 1, as the score threshold falls."""

    recall: np.ndarray
    precision: np.ndarray
    scores: np.ndarray


def _format_table(title: str, rows: Sequence[tuple[str, dict[str, Any]]]) -> str:
    columns = [column for column in _COLUMNS if any(column[0] in row for _, row in rows)]
    return tabulate(
        [
            [name, *(format(row[key], style) if key in row else "" for key, _, style in columns)]
            for name, row in rows
        ],
        headers=[title, *(heading for _, heading, _ in columns)],
        disable_numparse=True,
        colalign=["left", *["right"] * len(columns)],
    )


@dataclass(repr=False)
class Scores:
    """The scores of a dataset, in percent. Means are over the classes that have ground truth.

    Attributes:
        per_class: `objects`, `AP50`, `AP50_interval`, `AP75` and `AP` (over IoU 0.5 to 0.95).
            A class with point labels has neither `AP75` nor `AP`, and then neither have the means.
            For the boxes that pass the threshold: `threshold`, `count`, `count_error`,
            `precision`, `recall`, `F1` and, if the class has headings, `front`.
        interval: the 95% interval of the mean AP50.
        counted: the boxes that pass their class's score threshold, sorted by score.
        notes: caveats for interpreting the metrics.
        angles: the means for each requested rotation angle, in degrees.
    """

    metric: str
    class_names: list[str]
    per_class: dict[str, dict[str, Any]]
    interval: list[float]
    curves: dict[str, Curve]
    ground_truth: LabelTable
    counted: DetectionTable
    notes: list[str]
    angles: dict[float, dict[str, float]] = field(default_factory=dict)

    def _compute_means(self, keys: Sequence[str]) -> dict[str, float]:
        rows = self.per_class.values()
        shared_keys = [key for key in keys if all(key in row for row in rows)]
        return {key: float(np.mean([row[key] for row in rows])) for key in shared_keys}

    @property
    def absent(self) -> list[str]:
        return [name for name in self.class_names if name not in self.per_class]

    @property
    def means(self) -> dict[str, float]:
        return self._compute_means(_AP_KEYS)

    @property
    def _overall(self) -> dict[str, Any]:
        objects = sum(row["objects"] for row in self.per_class.values())
        return self.means | self._compute_means(_COUNT_KEYS) | {"objects": objects}

    def to_scalars(self) -> dict[str, float]:
        """Return the means and each class's AP50, with Detectron2's metric names."""
        return self.means | {f"AP50-{name}": row["AP50"] for name, row in self.per_class.items()}

    def to_dict(self) -> dict[str, Any]:
        angles = {f"{angle:g}": means for angle, means in sorted(self.angles.items())}
        return {
            **self._overall,
            "AP50_interval": self.interval,
            "per_class": self.per_class,
            "metric": self.metric,
            "without_ground_truth": self.absent,
            "notes": self.notes,
            **({"angles": angles} if angles else {}),
        }

    def table(self) -> str:
        overall, (low, high) = self._overall, self.interval
        lines = [
            _format_table("class", [*self.per_class.items(), (f"mean ({self.metric})", overall)]),
            f"The mean AP50 rests on {overall['objects']:,} object(s). "
            f"Its 95% interval is {low:.1f} to {high:.1f}.",
        ]
        if self.absent:
            lines.append(f"Not in the mean, for lack of ground truth: {', '.join(self.absent)}")
        lines += self.notes
        if self.angles:
            rows = [(f"{angle:g}", means) for angle, means in sorted(self.angles.items())]
            lines += ["", _format_table("degrees", rows)]
        return "\n".join(lines)

    __repr__ = table
