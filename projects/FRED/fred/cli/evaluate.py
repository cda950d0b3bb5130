"""`fred evaluate`."""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path

from fred.evaluation.average_precision import METRICS
from fred.machine import reuse_freed_memory
from fred.pipelines.evaluate import evaluate
from fred.utils.files import find_unused_directory

from .options import (
    WEIGHTS_ARGUMENT,
    add_data_arguments,
    add_detection_arguments,
    get_data_options,
    get_detection_options,
    make_list_parser,
    resolve_weights,
)


def add_arguments(parser: ArgumentParser) -> None:
    add_data_arguments(parser)
    source, add = parser.add_mutually_exclusive_group(), parser.add_argument
    source.add_argument("--weights", **WEIGHTS_ARGUMENT)
    source.add_argument(
        "--detections",
        type=Path,
        metavar="PATH",
        help="a file or directory that `fred detect` wrote",
    )
    add("--split", choices=["train", "val", "test"], help="the split to score (default: val)")
    add("--metric", choices=METRICS, default="voc07")
    add("--score", type=float, help="score threshold for counts (default: the model's)")
    add("--score-difficult", action="store_true", help="count difficult objects, as DOTA-v1.5 does")
    add(
        "--angles",
        type=make_list_parser(float),
        metavar="0,15,...",
        help="also score the images rotated by these degrees",
    )
    add("--output", type=Path, metavar="DIR", help="write the scores, charts and review there")
    add("--json", action="store_true", help="print one JSON object")
    add_detection_arguments(parser)


def run_command(args: Namespace) -> None:
    reuse_freed_memory()
    keys = "detections", "split", "metric", "score", "score_difficult", "angles"
    options = {key: getattr(args, key) for key in keys}
    options |= get_detection_options(args) | get_data_options(args)
    output = args.output or (find_unused_directory(Path("runs/evaluate")) if args.angles else None)
    weights = None if args.detections else resolve_weights(args)
    scores = evaluate(args.data, weights, output=output, **options)
    print(json.dumps(scores.to_dict()) if args.json else scores.table())
