"""The reviewed windows of an audit as a dataset.

They label the scene's file, so that they merge with its other labels. Training cannot read a remote
or merged scene, so its windows are saved as GeoTIFFs.
"""

import logging
import os
import shutil
import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import shapely

from fred.imagery.scene import Scene
from fred.imagery.windows import Window
from fred.labels.dataset import Dataset
from fred.labels.discovery import AUDIT_DATASET
from fred.labels.fingerprints import compute_fingerprint
from fred.labels.report import Report
from fred.outputs.records import get_scene_key
from fred.outputs.store import RECORDS_DIRECTORY
from fred.pipelines.convert import write_dataset
from fred.structures.georeference import AffineGeoreference
from fred.structures.sample import Sample

from .detection_run import DetectionRun
from .plan import AuditPlan, SampledWindow, TrainingImage
from .review_images import get_context_bounds

logger = logging.getLogger(__name__)


def _write_crop(path: Path, scene: Scene, bounds: Window) -> None:
    """Write the stored values of `scene` in `bounds` as a GeoTIFF."""
    import rasterio

    values, valid = scene.read_unscaled(bounds)
    profile = {}
    if isinstance(grid := scene.georeference, AffineGeoreference):
        transform = grid.transform * rasterio.Affine.translation(*bounds[:2])
        profile = dict(crs=grid.crs, transform=transform)
    with warnings.catch_warnings(action="ignore"), rasterio.MemoryFile() as memory_file:
        shape = *bounds.size, values.shape[2]
        with memory_file.open(
            "GTiff", *shape, dtype=values.dtype, compress="lzw", **profile
        ) as file:
            file.write(values.transpose(2, 0, 1))
            if valid is not None:
                file.write_mask(valid)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(memory_file.read())


def prepare_training_images(
    plan: AuditPlan, run: DetectionRun, directory: Path, staging_directory: Path
) -> list[TrainingImage]:
    """Return each window's image. Crops are written to what will become the audit `directory`."""
    images: dict[int, TrainingImage] = {}
    for index, windows in plan.group_windows().items():
        grid, (source, *others) = plan.grids[index], run.scenes[index].sources
        if isinstance(source, Path) and not others:
            key, fingerprint = get_scene_key(source, directory), compute_fingerprint(source)
            image = TrainingImage(key, fingerprint, (0, 0), grid.footprint.size)
            images |= {window.number: image for window in windows}
            continue
        with run.open_sources([source, *others], bands="all") as scene:
            for window in windows:
                name = f"{RECORDS_DIRECTORY}/crops/{window.stem}.tif"
                _write_crop(
                    staging_directory / name, scene, bounds := get_context_bounds(grid, window)
                )
                fingerprint = compute_fingerprint(staging_directory / name)
                images[window.number] = TrainingImage(name, fingerprint, bounds[:2], bounds.size)
    return [images[window.number] for window in plan.windows]


def _join_windows(
    plan: AuditPlan, windows: list[SampledWindow], objects: Mapping[int, Sample]
) -> Sample:
    """Return the labels of one image's `windows` in the scene's pixels, with each object once."""
    grid, indices = plan.grids[windows[0].scene_index], [w.window_index for w in windows]
    joined = Sample("", area=shapely.union_all([window.shape for window in windows]))
    for window in windows:
        sample = objects[window.number]
        owners = grid.locate_points(sample.corners.mean(1))
        # An object that extends into the window is kept too, so that it is not background.
        is_kept = (owners == window.window_index) | ~np.isin(owners, indices)
        joined = joined.append(sample.select(is_kept))
    keys = np.column_stack([joined.corners.mean(1).round(1), np.unique_inverse(joined.classes)[1]])
    return joined.select(np.sort(np.unique(keys, axis=0, return_index=True)[1]))


def write_audit_dataset(directory: Path, plan: AuditPlan, objects: Mapping[int, Sample]) -> bool:
    """Replace the dataset with the `objects` of each reviewed window, by the window's number.

    Returns:
        Whether the dataset has any image.
    """
    groups: dict[TrainingImage, list[SampledWindow]] = {}
    for number in objects:
        groups.setdefault(plan.training_images[number - 1], []).append(plan.windows[number - 1])
    samples = []
    for image, windows in groups.items():
        path = Path(os.path.normpath(directory.resolve() / image.path))
        if not path.is_file() or compute_fingerprint(path) != image.fingerprint:
            logger.warning(f"{path}: was moved or changed, so its windows cannot be trained on")
            continue
        footprint, origin = plan.grids[windows[0].scene_index].footprint, image.origin
        sample = _join_windows(plan, windows, objects)
        sample = replace(
            sample,
            name=footprint.name
            if image.size == footprint.size
            else f"{footprint.name}-{path.stem}",
            image=path,
            corners=sample.corners - origin,
            size=image.size,
            area=shapely.affinity.translate(sample.area, -origin[0], -origin[1]),
            has_drawn_area=True,
            unlabeled_classes=tuple(plan.other_class_names),
        )
        samples.append(sample)
    if (directory / AUDIT_DATASET).exists():
        shutil.rmtree(directory / AUDIT_DATASET)
    if samples:
        dataset = Dataset(plan.class_names, {"train": samples}, "labelme", Report())
        write_dataset(dataset, directory / AUDIT_DATASET, "labelme")
    return bool(samples)
