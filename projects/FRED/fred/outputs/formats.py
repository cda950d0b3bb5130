"""The writers of one scene's detections, by format name."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from fred.imagery.scene import Scene
from fred.labels.writing import format_coco, format_labelme, format_yolo
from fred.structures.detections import Detections
from fred.structures.features import build_layer_shapes, compute_attributes, round_columns
from fred.structures.sample import Sample
from fred.utils.files import encode_text
from fred.visualization.boxes import draw_scene, get_class_colors
from fred.visualization.png import encode_png

from .records import get_scene_key
from .tables import build_box_table, write_table
from .vector import write_layer


class SceneResult(NamedTuple):
    """One scene's detections, with the context that the writers need."""

    detections: Detections
    scene: Scene
    name: str  # the stem of its output files
    output_directory: Path

    def to_sample(self) -> Sample:
        """Convert the boxes to labels, front edge first, with the score and the other columns."""
        detections = self.detections
        extras = round_columns({"score": detections.scores, **detections.columns})
        corners, size = detections.label_corners, self.scene.size
        return Sample(self.name, None, corners, detections.names, size=size, extras=extras)


def write_detection_layer(path: Path, detections: Detections) -> None:
    """Write GeoJSON in WGS 84 or a GeoPackage in the raster's CRS; without a CRS, in pixels."""
    georeference = detections.source_info.georeference
    shapes = build_layer_shapes(detections.label_corners, georeference, path.suffix != ".gpkg")
    class_names, crs = detections.class_names, georeference and georeference.crs
    colors = dict(zip(class_names, get_class_colors(len(class_names)), strict=True))
    write_layer(path, shapes, compute_attributes(detections), crs, colors=colors)


def _write_vector(path: Path, result: SceneResult) -> None:
    write_detection_layer(path, result.detections)


def _write_csv(path: Path, result: SceneResult) -> None:
    write_table(path, build_box_table(result.detections, image=Path(result.scene.name).name))


def _write_yolo(path: Path, result: SceneResult) -> None:
    path.write_bytes(encode_text(format_yolo(result.to_sample(), result.detections.class_names)))


def _write_coco(path: Path, result: SceneResult) -> None:
    # Unlike the image's stem, `result.name` is unique among images from several directories.
    file_name = result.name + Path(result.scene.name).suffix
    text = format_coco([result.to_sample()], result.detections.class_names, [file_name])
    path.write_bytes(encode_text(text))


def _write_labelme(path: Path, result: SceneResult) -> None:
    file = result.detections.source_info.file
    image = get_scene_key(file, result.output_directory) if file else Path(result.scene.name).name
    path.write_bytes(encode_text(format_labelme(result.to_sample(), image.replace(os.sep, "/"))))


def _write_png(path: Path, result: SceneResult) -> None:
    path.write_bytes(encode_png(draw_scene(result.scene, result.detections)))


class SceneFormat(NamedTuple):
    suffix: str
    write: Callable[[Path, SceneResult], None]


SCENE_FORMATS = {
    "geojson": SceneFormat(".geojson", _write_vector),
    "gpkg": SceneFormat(".gpkg", _write_vector),
    "csv": SceneFormat(".csv", _write_csv),
    "yolo": SceneFormat(".txt", _write_yolo),
    "coco": SceneFormat(".json", _write_coco),
    "labelme": SceneFormat(".json", _write_labelme),
    "png": SceneFormat(".png", _write_png),
}
