"""The AP50 lost to each error type, after TIDE (Bolya et al., ECCV 2020)."""

from collections.abc import Sequence

import numpy as np

from fred.evaluation.average_precision import compute_average_precision, compute_recall_precision
from fred.evaluation.review import build_review
from fred.evaluation.scores import Scores

CAUSES = "no label", "wrong class", "loose", "duplicate"


def compute_error_costs(scores: Scores) -> dict[str, float]:
    """Return the AP50 gained by removing each type of false positive, and the percent missed.

    Args:
        scores: computed with a score threshold that keeps every detection.
    """
    boxes = build_review(scores).boxes
    detections = boxes[~np.isnan(boxes.scores)]  # A false negative has no score.

    def compute_ap50_without(causes: Sequence[str]) -> float:
        kept, class_aps = detections[~np.isin(detections.columns["cause"], causes)], []
        for name, row in scores.per_class.items():
            is_true_positive = kept.columns["cause"][kept.columns["class"] == name] == ""
            curve = compute_recall_precision(
                is_true_positive, np.ones(len(is_true_positive)), row["objects"]
            )
            class_aps.append(compute_average_precision(*curve, "area"))
        return float(np.mean(class_aps))

    actual = compute_ap50_without([])
    costs = {cause: compute_ap50_without([cause]) - actual for cause in CAUSES}
    return costs | {"missed": 100 - compute_ap50_without(CAUSES)}


def describe_errors(scores: Scores) -> str:
    return ", ".join(f"{cause} {cost:.1f}" for cause, cost in compute_error_costs(scores).items())
