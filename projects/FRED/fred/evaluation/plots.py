"""Charts of training losses, evaluation results and dataset statistics."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from fred.utils.files import create_atomic_path
from fred.visualization.fonts import escape_unprintable, find_font_file

from .matching import find_best_overlaps
from .scores import Scores

_MAX_CLASSES = 30  # Only the most frequent classes are drawn, because more are illegible.
_MARKED_SCORES, _MARKED_CLASSES = (0.1, 0.3, 0.5, 0.7), 6


@contextmanager
def _create_chart(
    path: Path, panel_count: int = 1, size: tuple[float, float] = (6.5, 4.5)
) -> Iterator[Any]:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(size[0] * panel_count, size[1]), layout="constrained")
    yield figure.subplots(1, panel_count)
    with create_atomic_path(path) as partial:
        figure.savefig(partial, dpi=110)


def _escape_names(names: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return `names` escaped for Matplotlib, and the font families that they require."""
    from matplotlib import font_manager

    names, families = [escape_unprintable(name) for name in names], ["DejaVu Sans"]
    for path in dict.fromkeys(filter(None, map(find_font_file, "".join(names)))):
        font_manager.fontManager.addfont(path)
        families.append(font_manager.get_font(path).family_name)
    return [name.replace("$", r"\$") for name in names], families


def plot_losses(path: Path, metrics_file: Path) -> None:
    """Plot the losses in Detectron2's `metrics.json`. Steps repeated after a resume appear once."""
    curves: dict[str, dict[int, float]] = {}
    for line in metrics_file.read_text().splitlines():
        try:
            row = json.loads(line)
        except json.JSONDecodeError:  # The run was killed while it wrote this line.
            continue
        for key in (key for key in row if "loss" in key):
            curves.setdefault(key, {})[row["iteration"]] = row[key]
    with _create_chart(path) as axes:
        for key, curve in curves.items():
            axes.plot(*zip(*sorted(curve.items()), strict=True), label=key)
        axes.set(xlabel="step", ylabel="loss", ylim=(0, None))
        if curves:
            axes.legend()


def plot_precision_recall(path: Path, scores: Scores) -> None:
    """Plot a curve for each class, with marks at some score thresholds and at the one in use."""
    names = sorted(scores.per_class, key=lambda n: -scores.per_class[n]["objects"])[:_MAX_CLASSES]
    legend_names, fonts = _escape_names(names)
    with _create_chart(path, size=(8, 5)) as axes:
        lines, captions = [], []
        for index, name in enumerate(names):
            curve, row = scores.curves[name], scores.per_class[name]
            style = dict(color=f"C{index % 10}", linestyle=["-", "--", ":"][index // 10])
            lines += axes.plot(curve.recall, curve.precision, linewidth=1.2, **style)
            captions.append(f"{row['AP50']:.1f} {legend_names[index]}")
            point = row["recall"] / 100, row["precision"] / 100
            axes.plot(*point, "o", color=style["color"], fillstyle="none", clip_on=False)
            marks_by_count = {
                np.count_nonzero(curve.scores >= mark): mark for mark in _MARKED_SCORES
            }
            for count, mark in marks_by_count.items():
                if count and index < _MARKED_CLASSES:
                    point = curve.recall[count - 1], curve.precision[count - 1]
                    axes.plot(*point, ".", color=style["color"])
                    axes.annotate(
                        f"{mark:g}", point, (-3, -3), textcoords="offset points", size=7,
                        color=style["color"], ha="right", va="top",
                    )  # fmt: skip
        axes.legend(lines, captions, title="AP50", prop=dict(family=fonts, size=8), loc=(1.02, 0))
        axes.set(xlabel="recall", ylabel="precision at IoU 0.5", xlim=(0, 1.01), ylim=(0, 1.02))
        axes.set_title("Dots mark score thresholds. Rings mark the threshold in use.", size=9)


def compute_confusion_matrix(scores: Scores) -> np.ndarray:
    """Return (C + 1, C + 1) counts by true and predicted class at IoU 0.5; background is last."""
    labels, boxes, background = scores.ground_truth, scores.counted, len(scores.class_names)
    overlaps = find_best_overlaps(boxes, labels, any_class=True)
    is_tp, is_fp = overlaps.match_detections(labels)
    predicted = np.full(len(labels), background)
    predicted[overlaps.matched_indices[is_tp]] = boxes.classes[is_tp]
    matrix = np.zeros((background + 1, background + 1), int)
    np.add.at(matrix, (labels.classes[~labels.ignored], predicted[~labels.ignored]), 1)
    np.add.at(matrix[background], boxes.classes[is_fp], 1)
    return matrix


def plot_confusion(path: Path, scores: Scores) -> None:
    matrix = compute_confusion_matrix(scores)
    frequent = np.argsort(-(matrix.sum(0) + matrix.sum(1))[:-1], kind="stable")[:_MAX_CLASSES]
    indices = [*sorted(frequent), len(matrix) - 1]
    matrix = matrix[np.ix_(indices, indices)]
    names, fonts = _escape_names([[*scores.class_names, "background"][index] for index in indices])
    fractions = matrix / matrix.sum(1, keepdims=True).clip(min=1)
    side, cell_style = 4 + 0.35 * len(names), dict(ha="center", va="center", size=8)
    with _create_chart(path, size=(side, side)) as axes:
        axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1)
        for row, column in np.argwhere(matrix):
            color = "white" if fractions[row, column] > 0.5 else "black"
            axes.text(column, row, matrix[row, column], color=color, **cell_style)
        axes.set_xticks(range(len(names)), names, family=fonts, rotation=90)
        axes.set_yticks(range(len(names)), names, family=fonts)
        axes.set(xlabel="detected", ylabel="labeled")


def plot_angles(path: Path, by_angle: Mapping[float, Mapping[str, float]]) -> None:
    """Plot AP against the image rotation angle, as in the paper's Figure 4."""
    angles = sorted(by_angle)
    with _create_chart(path) as axes:
        for key in sorted({"AP50", "AP75"}.intersection(*by_angle.values())):
            axes.plot(angles, [by_angle[angle][key] for angle in angles], "o-", label=key)
        axes.set(xlabel="rotation (degrees)", ylabel="AP", ylim=(0, 100))
        axes.legend()


def plot_histograms(
    path: Path, histograms: Mapping[str, tuple[np.ndarray, Sequence[float]]]
) -> None:
    """Plot one panel for each title's counts and bin edges."""
    with _create_chart(path, len(histograms), (5, 3.5)) as panels:
        for axes, (title, (counts, edges)) in zip(panels, histograms.items(), strict=True):
            axes.stairs(counts, range(len(edges)), fill=True)
            axes.set_xticks(range(len(edges)), [f"{edge:g}" for edge in edges], rotation=90)
            axes.set(xlabel=title, ylabel="objects")
