"""Reads saved detections, matches them to their images and converts them to pixels."""

import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

import numpy as np

from fred.imagery.images import open_scene_with_camera
from fred.imagery.listing import list_files
from fred.structures.detections import Detections
from fred.structures.sample import Sample
from fred.utils.errors import InputError

from .dota import list_task1, read_task1
from .legacy import load_legacy_detections
from .parsing import READERS, NotDetectionsError, ParsedDetections, parse_detections
from .records import STAC_KEY_PREFIX, get_scene_key, load_record, read_scene_names
from .store import Store

logger = logging.getLogger(__name__)

_CORNER_TOLERANCE = 0.02  # pixels; the formats round to 0.01


def _index_samples(
    samples: Sequence[Sample], directory: Path, scene_names: Mapping[str, str]
) -> dict[str, Sample]:
    """Return `samples` by every name that a file of detections in `directory` may use for them."""
    images = [(sample.image, sample) for sample in samples if sample.image]
    stem_counts = Counter(image.stem for image, _ in images)
    index = {image.stem: sample for image, sample in images if stem_counts[image.stem] == 1}
    index |= {sample.name: sample for sample in samples}
    # `scene_names` takes priority, because it distinguishes two images that are named "a.png".
    by_key = {get_scene_key(image, directory): sample for image, sample in images}
    by_name = {scene_names[k]: sample for k, sample in by_key.items() if k in scene_names}
    for key, name in scene_names.items():  # A STAC item is the sample of its asset.
        record = (
            load_record(directory, name) if by_key and key.startswith(STAC_KEY_PREFIX) else None
        )
        if record is not None and record.sources[0] in by_key:
            by_name[name] = by_key[record.sources[0]]
    if by_name:
        reserved_names = set(scene_names.values())
        index = {name: sample for name, sample in index.items() if name not in reserved_names}
    return index | by_name | by_key


def _project_to_sample(path: Path, parsed: ParsedDetections, sample: Sample) -> Detections:
    if not (parsed.crs or parsed.is_normalized or (parsed.uses_true_north.any() and sample.image)):
        return parsed.to_pixels(sample.size, None)
    if sample.image is None:
        raise InputError(f"{path}: conversion to pixels requires the image of {sample.name!r}")
    with open_scene_with_camera(sample.image) as scene:
        if parsed.crs is not None and scene.georeference is None:
            raise InputError(f"{path}: has a CRS, but {sample.image} has no georeference")
        return parsed.to_pixels(scene.size, scene.georeference)


def _split_layer(
    layer: ParsedDetections, samples: Sequence[Sample]
) -> Iterator[tuple[str, Detections]]:
    """Split a georeferenced layer, such as that of `--merge`, among the images that it covers."""
    map_centers = layer.detections.corners.mean(1)
    for sample in (sample for sample in samples if sample.image):
        with open_scene_with_camera(str(sample.image)) as scene:
            if scene.georeference is None:
                continue
            left, bottom, right, top = scene.georeference.compute_bounds(scene.size, layer.crs)
            in_bounds = ((map_centers >= (left, bottom)) & (map_centers <= (right, top))).all(1)
            detections = layer[in_bounds].to_pixels(scene.size, scene.georeference)
            centers = detections.corners.mean(1)
            yield sample.name, detections[((centers >= 0) & (centers < scene.size)).all(1)]


def _restore_scores(path: Path, scene_name: str, detections: Detections) -> Detections:
    """Add the scores of the scene's record to the boxes of a YOLO file, unless they were edited."""
    record = load_record(path.parent, scene_name)
    saved = record.detections if record else load_legacy_detections(path.parent, scene_name)
    if saved is not None and len(saved) == len(detections):
        # These (N, 4, 4) distances allow the two boxes to start at different corners.
        distances = np.linalg.norm(detections.corners[:, :, None] - saved.corners[:, None], axis=-1)
        if (distances.min(2) < _CORNER_TOLERANCE).all():
            return replace(detections, scores=saved.scores, columns=saved.columns)
    if len(detections):
        logger.warning(f"{path}: has no scores, so its boxes get the score 1")
    return detections


def _group_by_scene(
    path: Path, scene_name: str, parsed: ParsedDetections, index: Mapping[str, Sample]
) -> Iterator[tuple[str, Detections]]:
    """Group a file's boxes by sample name. A scene without a sample keeps its name in the file."""
    images, groups = set(parsed.image_names), {}
    if len(images) <= 1 and (scene_name in index or not any(images)):
        groups[scene_name] = np.arange(len(parsed.image_names))
    else:
        order = np.argsort(parsed.image_names, kind="stable")
        names, starts = np.unique(parsed.image_names[order], return_index=True)
        for image, rows in zip(names, np.split(order, starts[1:]), strict=True):
            key = get_scene_key(Path(image), path.parent)
            stem = PurePosixPath(image.replace("\\", "/")).stem
            # In GeoParquet, and for a STAC item, this is a scene's name, which may contain ".".
            is_name = image in index or path.suffix == ".parquet"
            groups[key if key in index else image if is_name else stem] = rows
    for name, rows in groups.items():
        if name in index:
            yield index[name].name, _project_to_sample(path, parsed[rows], index[name])
        else:
            yield name, parsed.detections[rows]


def _select_version(older: Detections | None, newer: Detections) -> Detections:
    """Return `newer`, unless it has the boxes of `older` without their headings."""
    if older is None or newer.columns or len(older) != len(newer):
        return newer
    difference = np.abs(np.sort(older.scores) - np.sort(newer.scores)).max(initial=0)
    return older if difference < 1e-4 else newer


def read_detections(path: Path, samples: Sequence[Sample]) -> dict[str, Detections]:
    """Return each scene's detections in its pixels, from a file or directory of `fred detect`.

    Of a scene's files, the most recently modified is used. A scene that is not in `samples` keeps
    the name and the coordinates of its file.

    Args:
        samples: their names are the keys of the result. GIS and YOLO files require their images.
    """
    if not path.exists():
        raise InputError(f"{path}: no such file or directory")
    directory = path if path.is_dir() else path.parent
    store, scene_names = Store(directory), read_scene_names(directory)
    index = _index_samples(samples, directory, scene_names)
    task_files = [file for file in list_task1(directory) if path in (directory, file)]
    files = list_files(path, set(READERS), recursive=False) if path.is_dir() else [path]
    scenes: dict[str, Detections] = {}
    layers, is_readable = [], bool(task_files)
    for file in sorted({*files} - {*task_files[1:]}, key=lambda file: file.stat().st_mtime_ns):
        if file in task_files:
            for name, detections in read_task1(path).items():
                name = index[name].name if name in index else name
                scenes[name] = _select_version(scenes.get(name), detections)
            continue
        try:
            parsed, is_readable = parse_detections(file), True
        except NotDetectionsError:
            if file == path:
                raise
            continue
        # The owner, "<format> <scene key>", identifies the scene of a file such as `a-2.txt`.
        scene_name = scene_names.get(store.get_owner(file).partition(" ")[2], file.stem)
        if parsed.crs is not None and scene_name not in index:
            layers.append(parsed)
        for name, detections in _group_by_scene(file, scene_name, parsed, index):
            if parsed.is_normalized:
                detections = _restore_scores(file, scene_name, detections)
            scenes[name] = _select_version(scenes.get(name), detections)
    if not is_readable:
        raise InputError(f"{path}: holds no Task1_<class>.txt files, and no other detections")
    if layers and not scenes.keys() & {sample.name for sample in samples}:
        return dict(_split_layer(layers[-1], samples)) or scenes
    return scenes
