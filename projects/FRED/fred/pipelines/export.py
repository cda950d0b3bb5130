"""`fred export`: from a model file to ONNX files."""

from collections.abc import Sequence
from pathlib import Path

from fred.evaluation.average_precision import MIN_EVALUATION_SCORE
from fred.export.graphs import (
    build_boxes_graph,
    build_dynamic_graph,
    build_yolo_graph,
    format_labeling_config,
)
from fred.export.quantization import quantize_graph, read_calibration_tiles
from fred.inference.detector import MAX_TILE_SIZE, check_score
from fred.inference.model_paths import BUNDLED_MODEL_PATH, compute_file_digest
from fred.modeling.model_file import load_model
from fred.outputs.store import Store
from fred.utils.errors import InputError


def _get_output_path(weights: Path, output: Path | None, layout: str, int8: bool) -> Path:
    """Return the output path. By default it is named after the model file, in its directory."""
    if output is not None and not output.is_dir():
        return output
    directory = output or (
        Path() if weights.parent == BUNDLED_MODEL_PATH.parent else weights.parent
    )
    if layout == "yolo-onnx":
        return directory / f"{weights.stem}-yolo.onnx"
    return directory / (f"{weights.stem}-int8.onnx" if int8 else f"{weights.stem}.onnx")


def export_model(
    weights: Path,
    output: Path | None = None,
    layout: str = "onnx",
    size: Sequence[int] | None = None,
    score: float | None = None,
    int8: Path | None = None,
) -> list[Path]:
    """Export a model file, and return the files written. None of the user's files is replaced.

    Args:
        output: a file or a directory. By default the model's directory, or for a bundled model,
            the working directory.
        layout: "onnx" or "yolo-onnx".
        size: a side, or a width and height.
        score: a threshold. With "onnx", a size or a score selects `build_boxes_graph`.
        int8: a directory of typical images, on which to calibrate an int8 `build_dynamic_graph`.
    """
    is_yolo = layout == "yolo-onnx"
    path = _get_output_path(weights, output, layout, int8 is not None)
    check_score(score)
    if path.suffix.lower() != ".onnx":
        raise InputError(f"{path}: the name of an exported graph must end in .onnx")
    if size and (len(size) > 2 or not all(0 < side <= MAX_TILE_SIZE for side in size)):
        raise InputError(f"--size must be SIDE or WIDTH,HEIGHT, from 1 to {MAX_TILE_SIZE}")
    if is_yolo and score is not None:
        raise InputError("--score does not apply to yolo-onnx, whose runtime sets the threshold")
    if int8 and (is_yolo or size or score is not None):
        raise InputError("--int8 does not go with --size, --score or --format yolo-onnx")
    model, info = load_model(weights)
    tiles = read_calibration_tiles(int8, info) if int8 else []
    paths = [path, path.with_suffix(".yaml")] if is_yolo else [path]
    with Store(path.parent) as store:
        for output_path in paths:
            store.require_writable(output_path.name)
        sides = (size[0], size[-1]) if size else (info.tile_size, info.tile_size)
        if is_yolo:
            graph = build_yolo_graph(model, info, sides)
            store.write_text(paths[1].name, format_labeling_config(model, info, path.name))
        elif size or score is not None:
            min_score = MIN_EVALUATION_SCORE if score is None else score
            graph = build_boxes_graph(model, info, sides, min_score)
        else:
            graph = build_dynamic_graph(model, info, compute_file_digest(weights))
            graph = quantize_graph(graph, tiles) if int8 else graph
        with store.open_output(path.name) as temporary_path:
            temporary_path.write_bytes(graph.SerializeToString())
    return paths
