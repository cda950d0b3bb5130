"""`fred export`."""

import logging
from argparse import ArgumentParser, Namespace
from pathlib import Path

from fred.pipelines.export import export_model

from .options import WEIGHTS_ARGUMENT, make_list_parser, resolve_weights

logger = logging.getLogger(__name__)


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("weights", nargs="?", **WEIGHTS_ARGUMENT)
    add(
        "--format",
        choices=["onnx", "yolo-onnx"],
        default="onnx",
        help="onnx is for FRED's --weights; yolo-onnx is for programs that load YOLO-OBB models",
    )
    add("--output", type=Path, metavar="FILE", help="default: named after the model, beside it")
    add(
        "--size",
        type=make_list_parser(int),
        metavar="W,H",
        help="the input size for yolo-onnx (default: the model's tile size); with onnx, write a "
        "fixed-size graph that outputs boxes, for use without FRED",
    )
    add("--score", type=float, metavar="S", help="threshold of a fixed-size graph (default: 0.05)")
    add("--int8", type=Path, metavar="IMAGES", help="quantize, calibrating on this directory")


def run_command(args: Namespace) -> None:
    options = args.output, args.format, args.size, args.score, args.int8
    for path in export_model(resolve_weights(args), *options):
        logger.info(f"Wrote {path}")
