"""`fred audit sample`: draws windows from a detection run, and writes them for review."""

import logging
import zlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from fred.evaluation.count_estimation import WindowSample
from fred.imagery.sources import RemoteSource, parse_source
from fred.imagery.vector_layers import PolygonLayer
from fred.outputs.records import get_scene_key
from fred.structures.detections import Detections
from fred.structures.sample import Sample, normalize_class_name
from fred.utils.errors import InputError
from fred.utils.files import create_atomic_directory, find_unused_directory, require_empty_directory

from .dataset import prepare_training_images
from .detection_run import DetectionRun, read_run
from .grid import WindowGrid, build_grids, choose_window_size, compute_window_weights
from .overlaps import resolve_overlaps
from .plan import AuditPlan
from .review_images import IMAGE_DIRECTORY, write_review_image
from .review_layers import GEOPACKAGE, is_displayable, write_review_layers

logger = logging.getLogger(__name__)

REVIEW_FORMATS = "gpkg", "labelme"
MAX_WINDOWS = 10_000
_WINDOW_SIZE_LIMITS = 16, 4096
_DEFAULT_FRACTION, _DEFAULT_WINDOW_LIMITS = 0.2, (10, 100)


def _check_options(
    format: str | None, windows: int | None, fraction: float | None, size: int | None, seed: int
) -> None:
    if format not in (None, *REVIEW_FORMATS):
        raise InputError(f"format must be one of {', '.join(REVIEW_FORMATS)}, got {format!r}")
    if windows is not None and fraction is not None:
        raise InputError("pass either windows or fraction, not both")
    if windows is not None and not 1 <= windows <= MAX_WINDOWS:
        raise InputError(f"windows must be from 1 to {MAX_WINDOWS:,}, got {windows}")
    if fraction is not None and not 0 < fraction <= 1:
        raise InputError(f"fraction must be above 0 and at most 1, got {fraction}")
    low, high = _WINDOW_SIZE_LIMITS
    if size is not None and not low <= size <= high:
        raise InputError(f"window_size must be from {low} to {high}, got {size}")
    if seed < 0:
        raise InputError(f"seed must be at least 0, got {seed}")


def _select_classes(known: Sequence[str], requested: Sequence[str] | None) -> list[str]:
    names = {normalize_class_name(name): name for name in known}
    requested = [requested] if isinstance(requested, str) else requested or known
    if unknown := [name for name in requested if normalize_class_name(name) not in names]:
        raise InputError(f"the run has no class {unknown[0]!r}; it has {', '.join(known)}")
    return list(dict.fromkeys(names[normalize_class_name(name)] for name in requested))


def _choose_format(run: DetectionRun, requested: str | None) -> str:
    footprints = [scene.footprint for scene in run.scenes]
    if all(map(is_displayable, footprints)):
        return requested or "gpkg"
    if requested == "gpkg" and (len(footprints) > 1 or footprints[0].georeference):
        raise InputError(
            "format=gpkg requires georeferenced rasters, or one image without a georeference; "
            "use --format labelme"
        )
    return requested or "labelme"


def _choose_window_count(total: int, fraction: float | None) -> int:
    if fraction is None:
        return int(np.clip(round(_DEFAULT_FRACTION * total), *_DEFAULT_WINDOW_LIMITS))
    if (count := max(round(fraction * total), 1)) > MAX_WINDOWS:
        raise InputError(f"fraction={fraction} gives {count:,} windows, over {MAX_WINDOWS:,}")
    return count


def _select_detections(detections: Detections, grid: WindowGrid, names: list[str]) -> Detections:
    """Return the detections of the classes `names` in the region of `grid`, labeled by `names`."""
    labels = np.array([names.index(n) if n in names else -1 for n in detections.class_names], int)
    detections = replace(detections, labels=labels[detections.labels], class_names=names)
    is_inside = grid.locate_points(detections.corners.mean(1)) >= 0
    return detections[is_inside & (detections.labels >= 0)]


def _convert_to_labels(detections: Detections) -> Sample:
    extras = {"score": detections.scores.astype(float).round(5)}
    return Sample("", None, detections.corners, detections.names, extras=extras)


def _write_review(
    directory: Path, plan: AuditPlan, run: DetectionRun, detections: Sequence[Detections]
) -> None:
    objects = {index: _convert_to_labels(detections[index]) for index in plan.group_windows()}
    if plan.review_format == "gpkg":
        write_review_layers(directory, plan, objects)
        return
    for index, windows in plan.group_windows().items():
        with run.open_sources(run.scenes[index].sources) as scene:
            for window in sorted(windows, key=lambda window: window.window_index):
                write_review_image(directory, scene, plan.grids[index], window, objects[index])


def _log_instructions(directory: Path, plan: AuditPlan) -> None:
    total, indices = np.count_nonzero(plan.sample.weights), plan.sample.indices
    sampled_count = np.count_nonzero(np.isin(plan.window_indices, indices))
    if plan.review_format == "gpkg":
        path, tool, mark = directory / GEOPACKAGE, "QGIS", "set its field `reviewed`"
    else:
        path, tool, mark = directory / IMAGE_DIRECTORY, "X-AnyLabeling", "mark it as checked"
    logger.info(
        f"Sampled {len(indices):,} of {total:,} windows of about {plan.grids[0].window_size} px, "
        f"with {sampled_count:,} of {len(plan.labels):,} detections.\n"
        f"Open {path} in {tool}. In the order of their numbers, correct each window and {mark}.\n"
        f"Then run `fred audit estimate {directory}`."
    )


def sample_windows(
    detections: str | Path,
    output: str | Path | None = None,
    *,
    format: str | None = None,
    windows: int | None = None,
    fraction: float | None = None,
    window_size: int | None = None,
    classes: Sequence[str] | None = None,
    aoi: str | Path | None = None,
    urls: Sequence[str | Path | RemoteSource] = (),
    date: str | None = None,
    seed: int = 0,
) -> Path:
    """Write windows for review, and return their directory. See `fred audit sample`.

    Args:
        detections: an output directory of `fred detect`.
        output: a new or empty directory.
        windows, fraction: the number of windows, or their fraction of all windows.
        aoi: the run's area of interest, if it had one.
        urls: the run's remote inputs, if they require a query or credentials.
        date: the day to audit, as YYYY-MM-DD, if the run has several.
    """
    _check_options(format, windows, fraction, window_size, seed)
    directory = Path(output or find_unused_directory(Path("audit")))
    require_empty_directory(directory)
    aoi_layer = PolygonLayer.read(aoi) if aoi else None
    run = read_run(Path(detections), aoi_layer, [parse_source(url) for url in urls], date)
    resolve_overlaps(run.scenes)
    model_names = run.scenes[0].detections.class_names
    names = _select_classes(_select_classes(model_names, run.settings.options["classes"]), classes)

    footprints = [scene.footprint for scene in run.scenes]
    parts = [s.detections[np.isin(s.detections.names, names)] for s in run.scenes]
    grids = build_grids(footprints, window_size or choose_window_size(footprints, parts))
    parts = [_select_detections(part, grid, names) for part, grid in zip(parts, grids, strict=True)]
    centers = [part.corners.mean(1) for part in parts]
    weights = compute_window_weights(grids, parts)
    # The seed includes the weights. Otherwise, the audit of a retrained model would draw the
    # windows that the model was just trained on, and underestimate its errors.
    rng = np.random.default_rng([seed, zlib.crc32(weights.astype(np.float32).tobytes())])
    count = windows or _choose_window_count(int(np.count_nonzero(weights)), fraction)
    plan = AuditPlan(
        _choose_format(run, format),
        names,
        [name for name in model_names if name not in names],
        get_scene_key(run.zones, directory) if run.zones else None,
        grids,
        WindowSample.draw(weights, count, rng),
        np.concatenate(centers),
        np.concatenate([part.labels for part in parts]),
        np.concatenate([grid.locate_points(xy) for grid, xy in zip(grids, centers, strict=True)]),
        training_images=[],
    )
    with create_atomic_directory(directory) as staging_directory:
        plan.training_images = prepare_training_images(plan, run, directory, staging_directory)
        _write_review(staging_directory, plan, run, parts)
        plan.save(staging_directory)
    _log_instructions(directory, plan)
    return directory
