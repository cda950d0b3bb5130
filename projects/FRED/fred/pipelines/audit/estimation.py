"""`fred audit estimate`: estimates the true counts from the reviewed windows."""

import logging
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import shapely

from fred.evaluation.count_estimation import MIN_REVIEWED_WINDOWS, ReviewedSample, estimate_count
from fred.imagery.vector_layers import PolygonLayer
from fred.labels.classes import unify_classes
from fred.labels.duplicates import drop_boxed_points
from fred.labels.report import Report
from fred.outputs.footprint import find_zones
from fred.outputs.store import Store
from fred.outputs.tables import format_value, write_table
from fred.pipelines.zonal_counts import CENTER_OFFSET
from fred.structures.sample import Sample
from fred.utils.errors import InputError

from .dataset import write_audit_dataset
from .plan import AuditPlan
from .review_images import read_review_images
from .review_layers import read_review_layers

logger = logging.getLogger(__name__)

ESTIMATE_TABLE = "estimates.csv"
_COLUMNS = "zone", "class", "detected", "estimate", "low", "high", "windows"
_MAX_PRINTED_ROWS = 60


@dataclass(repr=False)
class CountEstimates:
    """The result of an audit.

    Each row has a `class`, a `zone` (None in a total), the `detected` count, the `estimate` of the
    true count, the bounds `low` and `high` of its 95% interval, and the number of reviewed
    `windows` that it is based on. With too few windows, the estimate and its bounds are None.
    """

    rows: list[dict[str, Any]]
    sampled_count: int  # of windows
    reviewed_count: int
    skipped_numbers: list[int]  # unreviewed windows that widen the intervals

    @property
    def totals(self) -> dict[str, dict[str, Any]]:
        """The row of each class's total, by class name."""
        return {row["class"]: row for row in self.rows if row["zone"] is None}

    def to_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def table(self) -> str:
        """Format the rows, except those of classes that neither the model nor the review found."""
        from tabulate import tabulate

        names = {row["class"] for row in self.rows if row["detected"] or row["estimate"]}
        rows = [row for row in self.rows if row["class"] in names or not names]
        cells = [
            [
                "total" if row["zone"] is None else row["zone"],
                *(row[key] for key in ("class", "detected", "estimate")),
                "too few windows" if row["low"] is None else f"{row['low']} to {row['high']}",
                row["windows"],
            ]
            for row in rows[:_MAX_PRINTED_ROWS]
        ]
        header = *_COLUMNS[:4], "95% interval", "windows"
        lines = [tabulate(cells, header, disable_numparse=[0, 1])]
        if len(rows) > len(cells):
            lines.append(f"... and {len(rows) - len(cells):,} more rows in {ESTIMATE_TABLE}")
        return "\n".join(lines)

    __repr__ = table


class _Objects(NamedTuple):
    """M objects, in ascending order of their windows."""

    window_indices: np.ndarray  # (M,)
    centers: np.ndarray  # (M, 2) in the pixels of each one's scene
    labels: np.ndarray  # (M,)

    def select(self, index: np.ndarray | slice) -> "_Objects":
        return _Objects(*(values[index] for values in self))

    def sort_by_window(self) -> "_Objects":
        return self.select(np.argsort(self.window_indices, kind="stable"))


def _read_review(directory: Path, plan: AuditPlan) -> tuple[np.ndarray, list[Sample]]:
    """Return the (S,) mask of reviewed windows, and the objects that intersect each window."""
    report = Report()
    read = read_review_layers if plan.review_format == "gpkg" else read_review_images
    is_marked, samples = read(directory, plan, report)
    unify_classes(samples, plan.class_names, report)
    report.errors = list(dict.fromkeys(report.errors))  # An object may be in several windows.
    report.raise_errors()
    samples = [drop_boxed_points(sample, report) for sample in samples]
    for line in report.format_summary():
        logger.warning(line)
    return is_marked, samples


def _collect_objects(plan: AuditPlan, samples: list[Sample]) -> _Objects:
    """Return the objects of each window's sample that are centered in that window."""
    parts, labels = [], {name: label for label, name in enumerate(plan.class_names)}
    for window, sample in zip(plan.windows, samples, strict=True):
        centers = sample.corners.mean(1)
        indices = plan.grids[window.scene_index].locate_points(centers)
        objects = _Objects(indices, centers, np.array([labels[n] for n in sample.classes], int))
        parts.append(objects.select(indices == window.window_index))
    return _Objects(*map(np.concatenate, zip(*parts, strict=True))).sort_by_window()


def _count_objects(objects: _Objects, label: int, window_indices: np.ndarray) -> np.ndarray:
    """Return the (N,) count of one class in each of (N,) `window_indices`."""
    indices = objects.window_indices[objects.labels == label]
    counts = indices.searchsorted(window_indices, "right") - indices.searchsorted(window_indices)
    return counts.astype(float)


def _estimate_rows(
    plan: AuditPlan,
    sample: ReviewedSample,
    window_indices: np.ndarray,
    detected: _Objects,
    corrected: _Objects,
) -> Iterator[dict[str, Any]]:
    """Yield each class's row for one region, from its (N,) windows and its objects."""
    sample = sample.select(window_indices)
    for label, name in enumerate(plan.class_names):
        counts = [
            _count_objects(objects, label, window_indices) for objects in (detected, corrected)
        ]
        estimate = estimate_count(counts[0], counts[1], sample) or [None] * 3
        values = name, int(counts[0].sum()), *estimate, int(sample.is_reviewed.sum())
        yield dict(zip(_COLUMNS[1:], values, strict=True))


def _group_by_zone(
    plan: AuditPlan, layer: PolygonLayer, detected: _Objects, corrected: _Objects
) -> Iterator[tuple[np.ndarray, _Objects, _Objects]]:
    """Yield each zone's (N,) window indices, and its detected and its corrected objects."""
    # These hold the indices of the windows, and of each kind of object, for each zone.
    members: list[list[list[int]]] = [[[], [], []] for _ in layer.shapes]
    for grid in plan.grids:
        zone_indices, shapes = find_zones(grid.footprint, layer)
        shapes = shapes & grid.footprint.region
        groups = [(grid.first_index, shapely.buffer(grid.get_cells(np.array(grid.indices)), -0.01))]
        for objects in detected, corrected:
            start, stop = objects.window_indices.searchsorted([grid.first_index, grid.indices.stop])
            groups.append((start, shapely.points(objects.centers[start:stop] + CENTER_OFFSET)))
        for column, (start, geometries) in enumerate(groups):
            for zone, index in shapely.STRtree(geometries).query(shapes, "intersects").T:
                members[zone_indices[zone]][column].append(start + index)
    if not any(windows for windows, _, _ in members):
        raise InputError(f"{layer.path}: no zone intersects the searched region")
    for lists in members:
        windows, detected_rows, corrected_rows = (np.sort(np.array(v, int)) for v in lists)
        yield windows, detected.select(detected_rows), corrected.select(corrected_rows)


def _get_zone_names(layer: PolygonLayer) -> list[Any]:
    """Return the field `name` or else the first one with unique values, or numbers from 1."""
    for key in sorted(layer.fields, key=lambda key: key.casefold() != "name"):
        names = list(map(format_value, layer.fields[key].tolist()))
        if len(set(names) - {None, ""}) == len(names):
            return names
    return list(range(1, len(layer.shapes) + 1))


def _read_zones(directory: Path, plan: AuditPlan, path: str | Path | None) -> PolygonLayer | None:
    if not path and plan.zones:
        path = os.path.normpath(directory.resolve() / plan.zones)
        if not os.path.exists(path):
            logger.warning(f"{path}: the zones of the run no longer exist; pass --zones")
            return None
    return PolygonLayer.read(path) if path else None


def _warn_about_windows(numbers: Mapping[str, np.ndarray]) -> None:
    """Log each message that has any window numbers."""
    report = Report()
    for message, values in numbers.items():
        for number in values.tolist():
            report.warn(message, number)
    for line in report.format_summary():
        logger.warning(line)


def estimate_counts(audit: str | Path, *, zones: str | Path | None = None) -> CountEstimates:
    """Estimate the true counts, and save the reviewed windows for training on `audit`.

    Args:
        audit: the directory that `sample_windows` wrote, after its review.
        zones: a polygon layer. By default, the zones of the detection run.
    """
    directory = Path(audit)
    plan = AuditPlan.load(directory)
    layer = _read_zones(directory, plan, zones)
    is_marked, samples = _read_review(directory, plan)
    detected = _Objects(plan.window_indices, plan.centers, plan.labels).sort_by_window()
    corrected, indices = _collect_objects(plan, samples), plan.sample.indices
    sample = ReviewedSample.from_marks(plan.sample, is_marked)

    numbers = np.arange(1, len(indices) + 1)
    is_edited = np.any(
        [
            _count_objects(detected, label, indices) != _count_objects(corrected, label, indices)
            for label in range(len(plan.class_names))
        ],
        axis=0,
    )
    skipped = numbers[sample.is_skipped[indices]]
    last_used = numbers[sample.is_reviewed[indices]].max(initial=0)
    _warn_about_windows(
        {
            "window(s) edited but not marked as reviewed, not used": numbers[
                is_edited & ~is_marked
            ],
            "window(s) skipped, which widens the intervals": skipped[skipped < last_used],
            "window(s) reviewed out of order, used only for training": numbers[
                is_marked & (numbers > last_used)
            ],
        }
    )

    rows = []
    if is_marked.any():
        regions = [(np.arange(len(plan.sample.weights)), detected, corrected)]
        regions += _group_by_zone(plan, layer, detected, corrected) if layer else []
        for zone, region in zip(
            [None, *(_get_zone_names(layer) if layer else ())], regions, strict=True
        ):
            rows += [{"zone": zone} | row for row in _estimate_rows(plan, sample, *region)]
    with Store(directory) as store, store.acquire_lock("audit.lock"):
        reviewed = {int(number): samples[number - 1] for number in numbers[is_marked]}
        has_dataset = write_audit_dataset(directory, plan, reviewed)
        if not rows:
            store.remove(ESTIMATE_TABLE)
            raise InputError(
                f"{directory}: none of its {len(indices)} windows is marked as reviewed"
            )
        with store.open_output(ESTIMATE_TABLE) as path:
            write_table(path, {key: np.array([r[key] for r in rows], object) for key in _COLUMNS})
    if rows[0]["estimate"] is None:
        logger.warning(f"An estimate requires at least the first {MIN_REVIEWED_WINDOWS} windows")
    hint = f" To train on them, run `fred train DATA {directory}`." if has_dataset else ""
    logger.info(f"{len(reviewed)} of {len(indices)} windows are reviewed.{hint}")
    return CountEstimates(rows, len(indices), len(reviewed), skipped.tolist())
