"""Matching of a split's label files to its images, in any format."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import shapely

from fred.imagery.images import open_scene
from fred.imagery.listing import make_unique_names
from fred.labels.formats.gis_roles import GIS_SUFFIXES, is_area_file, strip_area_suffix
from fred.labels.formats.labels import Labels
from fred.labels.formats.parsing import parse_size
from fred.structures.sample import Sample
from fred.utils.errors import InputError

from .discovery import SPLITS, SplitFiles
from .duplicates import drop_boxed_points, have_same_objects, merge_layers
from .formats import documents, dota, gis, ndjson, tables, yolo
from .image_index import ImageIndex, parse_path
from .manifests import match_records
from .report import Report

_ORPHAN_LABELS = "label file(s) without an image, skipped"
_NO_DATASET_RECORD = 'is not the {"type": "dataset"} record that starts Ultralytics NDJSON'
_NOT_DOWNLOADED = "NDJSON image(s) not found, skipped; URLs are not downloaded"
_NO_CLASS_COLUMN = "table(s) with no class column beside other labels, skipped"


def _get_group_key(labels: Labels) -> tuple[Path, str]:
    """Return a key that groups labels by format, and by directory or multi-image file."""
    return labels.file.parent if labels.is_single_image_file else labels.file, labels.format


@dataclass
class SplitReader:
    """Reads one split. With `labels_only`, label files need no image where the format allows."""

    source: SplitFiles
    report: Report
    class_field: str | None = None
    labels_only: bool = False
    formats: list[str] = field(init=False, default_factory=list)  # of the labels that were used
    class_names: list[str] | None = field(init=False, default=None)  # if a file lists them

    def __post_init__(self) -> None:
        self._images = self.source.all_images
        self._index = ImageIndex(self._images + self.source.other_split_images)
        self._other_images = set(self.source.other_split_images)
        self._labels: dict[Path, list[Labels]] = defaultdict(list)  # by image
        self._areas: dict[Path, shapely.Geometry] = {}  # labeled areas from GIS layers
        self._drawn_areas: set[Path] = set()  # images with a user-defined area

    def read(self) -> list[Sample]:
        for message, location in self.source.warnings:
            self.report.warn(message, location)
        self._read_files()
        selected = dict(self._select_labels())
        self.formats = list(dict.fromkeys(labels.format for labels in selected.values()))
        for image in self.source.images:
            if image in self._labels:
                continue
            if image in self._areas and not self._areas[image].is_empty:
                selected[image] = Labels(image, "")
            elif "YOLO" in self.formats:  # In YOLO's format, a missing file means background.
                self.report.warn("image(s) without a label file, treated as background", image)
                selected[image] = Labels(image, "")
            elif not self.report.errors:  # An unreadable file may contain its labels.
                self.report.warn("image(s) without labels, skipped", image)

        paths = set(self._images)
        images = [p for p in self._images if p in selected or not self.source.candidate_images]
        names = dict(zip(images, make_unique_names(images), strict=True))
        samples = []
        for path, labels in sorted(selected.items()):
            name = names.get(path, path.name)
            sample = labels.to_sample(name, path if path in paths else None, self.report)
            sample = drop_boxed_points(sample, self.report)
            if (area := self._areas.get(path)) is not None:
                sample.area = area if sample.area is None else sample.area & area
                sample.has_drawn_area = path in self._drawn_areas
            if sample.area is None or sample.area.area > 0:
                samples.append(sample)
            else:
                self.report.warn("image(s) outside the labeled area, skipped", path)
        return samples

    def _read_files(self) -> None:
        text_files, layers, table_files, unknown = defaultdict(list), [], [], []
        for path in self.source.labels:
            if path.suffix.lower() == ".txt":
                text_files[path.parent].append(path)
            elif path.suffix.lower() in GIS_SUFFIXES:
                layers.append(path)
            elif path.suffix.lower() == ".csv":
                table_files.append(path)
            else:
                with self.report.collect():
                    try:
                        self._read_document(path)
                    except documents.IsVectorLayer:
                        layers.append(path)
                    except documents.UnknownFormat as error:
                        unknown.append((path, error))
        for files in text_files.values():
            self._read_text_files(files)
        has_other_labels = bool(self._labels) or not all(map(is_area_file, layers))
        table_layers = list(self._read_tables(table_files, has_other_labels))
        if layers or table_layers:
            self._read_layers(layers, table_layers)
        for path, cause in unknown:
            # Such a file is an error if it could be the only labels of an image.
            is_required = path.stem in self._index and self._index.find(path) not in self._labels
            if self._labels and not is_required:
                self.report.warn("file(s) in no label format, skipped", path)
            else:
                self.report.errors.append(str(cause))

    def _read_document(self, path: Path) -> None:
        if not ndjson.is_ndjson(path):
            for labels in documents.read_document(path, self.class_field, self.report):
                self._add_labels(labels)
        elif manifest := ndjson.read_manifest(path):
            self._read_manifest(manifest)
        else:
            raise documents.UnknownFormat(f"{path}:1: {_NO_DATASET_RECORD}")

    def _read_tables(self, files: list[Path], has_other_labels: bool) -> Iterator[gis.LabelLayer]:
        """Add the labels of the CSV files in pixels, and yield the layers of those in degrees."""
        for path in files:
            header, is_named = tables.read_header(path), path.stem in self._index
            if has_other_labels and not (is_named or (header and header.has_classes)):
                self.report.warn(_NO_CLASS_COLUMN, path)  # It may list the positions of cameras.
                continue
            with self.report.collect():
                table = tables.read_table(path, self.class_field, self.report)
                if isinstance(table, gis.LabelLayer):
                    yield table
                    continue
                for labels in table:
                    if not (labels.image or is_named) and labels.rows and len(self._images) == 1:
                        labels.image = str(self._images[0].absolute())
                    self._add_labels(labels)

    def _add_labels(self, labels: Labels) -> None:
        """Match labels to an image: by their file's name, then by the image name that it states."""
        paths = [labels.file] if labels.is_single_image_file else []
        if labels.image:
            paths.append(labels.file.parent / parse_path(labels.image))
        with self.report.collect():
            image = next(filter(None, map(self._index.find, paths)), None)
            if image is None and self.labels_only:
                self._labels[Path(paths[0].stem)].append(labels)
            elif image is None and paths[0] == labels.file:
                self.report.warn(_ORPHAN_LABELS, labels.file)
            elif image is None:
                location = f"{labels.image} in {labels.file}"
                self.report.warn("labeled image(s) not found, skipped", location)
            elif image not in self._other_images:
                self._labels[image].append(labels)

    def _read_text_files(self, files: list[Path]) -> None:
        """Read one directory's text files, which share a format."""
        names_file = self.source.names_file
        names = yolo.read_class_names(names_file) if names_file else {}
        lines = documents.read_first_lines(sorted(files, key=lambda p: p.stem not in self._index))
        has_class_ids = bool(names_file and yolo.is_yaml(names_file))
        text_format = documents.infer_text_format(lines, has_class_ids)
        if text_format == "UCAS-AOD":
            for path in files:
                with self.report.collect():
                    self._add_labels(dota.read_ucas(path, self.report))
            return
        self.class_names = list(names.values()) or None
        if text_format == "DOTA":
            if not self.labels_only:  # Unrelated text files would only cause errors.
                for path in (path for path in files if path.stem not in self._index):
                    self.report.warn(_ORPHAN_LABELS, path)
                files = [path for path in files if path.stem in self._index]
            for labels in dota.read_dota(files, names.values(), self.report):
                self._add_labels(labels)
            return
        if names_file is None:
            raise InputError(
                f"{files[0].parent}: YOLO labels need a data.yaml with `names`, or a classes.txt"
            )
        if is_pose := yolo.are_poses(lines, names_file):
            self.report.warn("path(s) with YOLO poses, read as their boxes", files[0].parent)
        for path in files:
            with self.report.collect():
                if (image := self._index.find(path)) is None:
                    self.report.warn(_ORPHAN_LABELS, path)
                elif image not in self._other_images:
                    with open_scene(image) as scene:
                        labels = yolo.read_yolo(path, names, scene.size, is_pose, self.report)
                    self._labels[image].append(labels)

    def _read_manifest(self, manifest: ndjson.Manifest) -> None:
        """Read the records of an NDJSON file that belong to this split."""
        self.class_names = list(manifest.class_names.values())
        for record, image in match_records(manifest, self._index):
            if self.source.manifest_split not in (None, SPLITS[record.split]):
                continue
            size = parse_size(record.values.get("width"), record.values.get("height"))
            with self.report.collect():
                if image is not None and image not in self._other_images:
                    with open_scene(image) as scene:
                        labels = ndjson.read_record(manifest, record, scene.size, self.report)
                    self._labels[image].append(labels)
                elif image is None and self.labels_only and size:
                    labels = ndjson.read_record(manifest, record, size, self.report)
                    self._labels[Path(parse_path(record.file_name).stem)].append(labels)
                elif image is None:
                    location = f"{record.file_name} in {record.source_location}"
                    self.report.warn(_NOT_DOWNLOADED, location)

    def _read_layers(self, files: list[Path], table_layers: list[gis.LabelLayer]) -> None:
        """Read GIS files. One named after a raster labels only it; others label any raster."""
        layers: dict[Path | None, list[gis.LabelLayer]] = defaultdict(list)  # by their raster
        unmatched: dict[str, None] = {}  # locations of the features that overlap no image so far
        file_layers = []
        for path in files:
            with self.report.collect():
                file_layers += gis.read_layers(path, self._index, self.class_field, self.report)
        for layer in file_layers + table_layers:
            with self.report.collect():
                path, stem = layer.path, strip_area_suffix(layer.name) if layer.is_area else ""
                raster = self._index.find(path.with_stem(stem) if stem in self._index else path)
                if raster not in self._other_images:
                    layers[raster].append(layer)
                    if not layer.is_area:
                        unmatched |= dict.fromkeys(layer.source_locations)
        all_layers = list(itertools.chain.from_iterable(layers.values()))
        if errors := list(gis.find_ambiguous_layers(all_layers, self._index, bool(self._labels))):
            self.report.errors += errors
            return
        total = len(unmatched)
        for image in self._images:
            if not (image_layers := layers[image] + layers[None]):
                continue
            with self.report.collect(), open_scene(image) as scene:
                labels_by_layer, area = gis.project_labels(scene, image_layers, self.report)
                rows = [row for labels in labels_by_layer for row in labels.rows]
                for row in rows:
                    unmatched.pop(row.source_location, None)
                if area is not None:
                    self._areas[image] = area
                if any(layer.is_area and layer.is_drawn for layer in image_layers):
                    self._drawn_areas.add(image)
                if labels_by_layer and (rows or not all(layer.is_area for layer in layers[image])):
                    merged = merge_layers(labels_by_layer, self.report)  # It may raise.
                    self._labels[image].append(merged)
        if self._other_images:  # The rest of a layer may lie on other splits' images.
            return
        if total and len(unmatched) == total and not self.report.errors:
            raise InputError(
                f"{next(x.path for x in all_layers if not x.is_area)}: no feature lies on any "
                "image; check that the images are georeferenced and that the layer's CRS is correct"
            )
        for location in unmatched:
            self.report.warn("feature(s) on no image, skipped", location)

    def _select_labels(self) -> Iterator[tuple[Path, Labels]]:
        """Yield each image with the labels of one file.

        Datasets often include an HBB copy of their labels, so groups with rotation are preferred.
        The objects of files that hold only points and lines are added.
        """
        groups = set()  # those that contain a rotated box
        if any(len(candidates) > 1 for candidates in self._labels.values()):
            all_labels = itertools.chain.from_iterable(self._labels.values())
            groups = {_get_group_key(labels) for labels in all_labels if labels.has_rotated_boxes}
        for image, candidates in self._labels.items():
            unsized = [labels for labels in candidates if labels.is_unsized]
            candidates = [labels for labels in candidates if not labels.is_unsized] or [
                unsized.pop(0)
            ]
            first, *others = [c for c in candidates if _get_group_key(c) in groups] or candidates
            if others := [other for other in others if not have_same_objects(first, other)]:
                self.report.errors.append(
                    f"{image}: is labeled by more than one file, {first.file} and "
                    f"{others[0].file}; keep one"
                )
            with self.report.collect():
                first = merge_layers([first, *unsized], self.report)
            yield image, first
