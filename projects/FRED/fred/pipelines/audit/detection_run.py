"""Reads the scenes of a finished `fred detect` run."""

import functools
import logging
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from fred.imagery.scene import Scene
from fred.imagery.sources import BandFiles, RemoteSource, list_source_files
from fred.imagery.vector_layers import PolygonLayer
from fred.labels.area import extract_polygons
from fred.labels.report import Report
from fred.outputs.footprint import Footprint, compute_search_area
from fred.outputs.records import (
    SceneRecord,
    compute_input_key,
    get_record_mtime,
    load_record,
    read_scene_names,
)
from fred.outputs.settings import Settings
from fred.outputs.store import Store
from fred.pipelines.combined_files import read_previous_zones
from fred.pipelines.inputs import SceneSource
from fred.pipelines.scene_processing import open_sources
from fred.pipelines.scene_selection import SceneSelector, Selection
from fred.structures.detections import Detections
from fred.structures.model_info import ModelInfo
from fred.structures.pixel_scaling import Bands
from fred.utils.errors import InputError

logger = logging.getLogger(__name__)

_UNDATED = "undated"  # the value of `date` for scenes without one


@dataclass
class RunScene:
    sources: list[SceneSource]
    detections: Detections  # with the front edge first
    footprint: Footprint  # Its `region` is the part that the scene's windows cover.


@dataclass
class DetectionRun:
    """The current scenes of an output directory."""

    settings: Settings
    scenes: list[RunScene]
    zones: Path | None = None

    def open_sources(self, sources: Sequence[SceneSource], bands: Bands = None) -> Scene:
        """Open a scene with the run's options, but without its model's pixel scaling."""
        options = self.settings.options | ({"bands": bands} if bands else {})
        return open_sources(sources, ModelInfo([]), options)


def _read_latest_settings(directory: Path, names: Sequence[str]) -> Settings:
    for name in sorted(names, key=functools.partial(get_record_mtime, directory), reverse=True):
        if (record := load_record(directory, name)) and record.settings:
            options = dict(record.settings)
            return Settings(options.pop("weights"), options.pop("precision"), options)
    raise InputError(
        f"{directory}: holds no results of `fred detect` on images from FRED 0.3 or later"
    )


def _check_aoi(directory: Path, settings: Settings, aoi: PolygonLayer | None) -> None:
    """Require the run's area of interest, of which the records hold only a hash."""
    expected = settings.options.get("aoi")
    if Settings("", "", {"aoi": aoi}).to_dict()["aoi"] != expected:
        cause = "with --aoi; pass the same layer" if expected else "without --aoi; omit it"
        raise InputError(f"{directory}: was detected {cause}")


def _select_date(directory: Path, selection: Selection, date: str | None) -> list[str]:
    """Return the names of one date's scenes, because counts are never summed across dates."""
    names = {key or _UNDATED: sorted(value) for key, value in selection.names_by_date.items()}
    if date is None and len(names) <= 1:
        return list(selection.cache_keys)
    if date not in names:
        raise InputError(f"{directory}: --date must be one of {', '.join(sorted(names))}")
    return names[date]


def _restore_urls(source: SceneSource, urls: Mapping[str, RemoteSource]) -> SceneSource:
    """Replace each stored URL with the one in `urls` that has its identity."""
    files = tuple(
        urls.get(file.url, file) if isinstance(file, RemoteSource) else file
        for file in list_source_files(source)
    )
    return BandFiles(files) if isinstance(source, BandFiles) else files[0]


def _read_scene(
    run: DetectionRun,
    name: str,
    record: SceneRecord,
    sources: list[SceneSource],
    aoi: PolygonLayer | None,
) -> RunScene:
    try:
        scene = run.open_sources(sources)
    except InputError as error:  # The selection has opened every local input.
        raise InputError(f"{error}; if it needs credentials, pass its URL with --url") from error
    with scene:
        input_key = compute_input_key(scene, record.datetime, record.sources)
        if run.settings.compute_cache_key(input_key, record.scale) != record.cache_key:
            raise InputError(f"{scene.name}: has changed since its detection; run `fred detect`")
        area = compute_search_area(scene, aoi)
        region = extract_polygons(scene.compute_coverage(aoi and area) & area)
        footprint = Footprint(name, scene.size, scene.georeference, scene.gsd, region, region)
    boxes = record.detections
    corners = boxes.label_corners.astype(float)
    return RunScene(
        sources, Detections(corners, boxes.scores, boxes.labels, boxes.class_names), footprint
    )


def _warn_about_omitted_scenes(directory: Path, names: Iterable[str], selection: Selection) -> None:
    unfinished = (name for name in names if not get_record_mtime(directory, name))
    reasons = dict.fromkeys(unfinished, "its detection failed or did not finish")
    report = Report()
    for name, reason in (reasons | selection.excluded).items():
        report.warn(f"scene(s) are not in the audit ({reason})", name)
    for path in sorted(directory.glob("failed*.txt")):
        report.warn("list(s) of failed inputs, which are not in the audit", path)
    for line in report.format_summary():
        logger.warning(line)


def read_run(
    directory: Path, aoi: PolygonLayer | None, urls: Sequence[SceneSource], date: str | None
) -> DetectionRun:
    """Read the scenes that have the settings of the latest one, and unchanged inputs.

    Args:
        urls: remote inputs with their queries and credentials, which a run does not store.
        date: selects the scenes if the run has several dates.
    """
    keys = {name: key for key, name in read_scene_names(directory).items()}
    run = DetectionRun(_read_latest_settings(directory, list(keys)), [])
    _check_aoi(directory, run.settings, aoi)
    with Store(directory) as store:
        # Scenes may share an input, as items of two dates can. Their overlap is resolved later.
        selection = SceneSelector(store, run.settings, run.open_sources, None).select({}, keys)
        zones = read_previous_zones(store)
    _warn_about_omitted_scenes(directory, keys, selection)
    by_identity = {url.identity: url for url in urls if isinstance(url, RemoteSource)}
    for name, record in selection.load_records(_select_date(directory, selection, date)):
        sources = [
            _restore_urls(s, by_identity) for s in record.resolve_sources(keys[name], directory)
        ]
        if (scene := _read_scene(run, name, record, sources, aoi)).footprint.region.area:
            run.scenes.append(scene)
    if not run.scenes:
        raise InputError(f"{directory}: has no current scene with searched pixels")
    run.zones = zones.path if zones else None
    return run
