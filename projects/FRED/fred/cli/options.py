"""Defines and reads the options that several commands have."""

import argparse
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

from fred.inference.model_paths import BUNDLED_MODEL_PATH, resolve_model_path

logger = logging.getLogger(__name__)

WEIGHTS_ARGUMENT: dict[str, Any] = dict(
    type=Path,
    metavar="FILE",
    help="a model file, an exported .onnx or a run directory (default: bundled)",
)
_DATA_HELP = "a directory with images/ and labels, or with such train/ and val/ directories"


def make_list_parser(item_type: Callable[[str], Any]) -> Callable[[str], list[Any]]:
    def parse_list(text: str) -> list[Any]:
        return [item_type(part.strip()) for part in text.split(",")]

    parse_list.__name__ = f"comma-separated {item_type.__name__}"  # argparse prints this in errors.
    return parse_list


NAMES_ARGUMENT: dict[str, Any] = dict(type=make_list_parser(str), metavar="NAME,...")
SCALES_ARGUMENT: dict[str, Any] = dict(type=make_list_parser(float), metavar="S,...")


def _parse_renames(text: str) -> dict[str, str]:
    pairs = [[name.strip() for name in part.split("=")] for part in text.split(",")]
    if not all(len(pair) == 2 and all(pair) for pair in pairs):
        raise argparse.ArgumentTypeError(f"expected OLD=NEW,..., got {text!r}")
    return dict(pairs)


def _parse_bands(text: str) -> list[int] | str:
    if text.strip().lower() == "all":
        return "all"
    try:
        return make_list_parser(int)(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected band numbers or 'all', got {text!r}") from None


def _add_classes_argument(parser: argparse.ArgumentParser) -> None:
    """Add `--classes` once, although both the data and the detection options include it."""
    if "--classes" not in parser.format_usage():
        parser.add_argument("--classes", **NAMES_ARGUMENT, help="keep only these classes")


def add_data_arguments(parser: argparse.ArgumentParser) -> None:
    """Add DATA and the options that `get_data_options` passes on."""
    add = parser.add_argument
    add("data", type=Path, metavar="DATA", help=_DATA_HELP)
    add("--class-field", metavar="NAME", help="the GIS field or XML tag that holds the class")
    _add_classes_argument(parser)
    add("--ignore", **NAMES_ARGUMENT, help="classes that mark neither object nor background")
    add("--rename", type=_parse_renames, metavar="OLD=NEW,...", help="rename or merge classes")


def get_data_options(args: argparse.Namespace) -> dict[str, Any]:
    """Return the options of `add_data_arguments` as keyword arguments of `read_dataset`."""
    return {key: getattr(args, key) for key in ("class_field", "classes", "ignore", "rename")}


def add_bands_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--bands", type=_parse_bands, metavar="N,...|all", help="the bands to use, counted from 1"
    )


def add_device_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device", default="auto", help="cpu, cuda or cuda:N (default: a GPU if any)"
    )


def add_detection_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--scales", **SCALES_ARGUMENT, help="detect at each scale and merge (default: automatic)")
    _add_classes_argument(parser)
    add("--agnostic-nms", action="store_true", help="apply NMS across classes too")
    add(
        "--every-class",
        action="store_true",
        help="keep a box for each class that an object scores in, as DOTA benchmarks do",
    )
    add("--gsd", type=float, metavar="METERS", help="override the images' ground sample distance")
    add("--tile-size", type=int, metavar="PX", help="the side of a tile (default: the model's)")
    add("--overlap", type=int, metavar="PX", help="the overlap of tiles (default: the model's)")
    add(
        "--precision",
        default="auto",
        choices=["auto", "fp32", "bf16", "fp16"],
        help="the network's floating-point precision",
    )
    add(
        "--runtime",
        default="auto",
        choices=["auto", "torch", "onnxruntime", "openvino"],
        help="the library that runs the network (default: the fastest that is installed)",
    )
    add_bands_argument(parser)
    add_device_argument(parser)


def resolve_weights(args: argparse.Namespace) -> Path:
    """Return the file that `--weights` names, and log the bundled model's terms of use."""
    path = resolve_model_path(args.weights)
    if path == BUNDLED_MODEL_PATH:
        logger.info("Using the bundled model: DOTA's 15 classes, academic use only. See --weights.")
    return path


def get_detection_options(args: argparse.Namespace) -> dict[str, Any]:
    """Return the options of `add_detection_arguments` as keyword arguments."""
    loading = "device", "precision", "runtime"
    reading = "scales", "gsd", "bands", "tile_size", "overlap"
    filtering = "classes", "agnostic_nms", "every_class"
    return {key: getattr(args, key) for key in (*loading, *reading, *filtering)}
