"""`fred audit sample` and `fred audit estimate`."""

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path

from fred.imagery.sources import parse_source
from fred.pipelines.audit.estimation import estimate_counts
from fred.pipelines.audit.sampling import REVIEW_FORMATS, sample_windows

from .options import NAMES_ARGUMENT


def add_arguments(parser: ArgumentParser) -> None:
    steps = parser.add_subparsers(dest="step", required=True, metavar="STEP")
    text = "write a random sample of windows, with their detections, for review"
    sample = steps.add_parser("sample", help=text, description=text.capitalize() + ".")
    add, size = sample.add_argument, sample.add_mutually_exclusive_group()
    add("detections", type=Path, metavar="DETECTIONS", help="an output directory of `fred detect`")
    add("--output", type=Path, metavar="DIR", help="default: audit, audit2...")
    add("--format", choices=REVIEW_FORMATS, help="default: gpkg if georeferenced, else labelme")
    size.add_argument(
        "--windows", type=int, metavar="N", help="how many (default: a fifth, from 10 to 100)"
    )
    size.add_argument("--fraction", type=float, metavar="F", help="or this fraction of all windows")
    add("--window-size", type=int, metavar="PX", help="the side of a window (default: automatic)")
    add("--classes", **NAMES_ARGUMENT, help="audit only these classes")
    add("--aoi", type=Path, metavar="LAYER", help="the --aoi of `fred detect`, if it had one")
    add(
        "--url",
        dest="urls",
        action="append",
        default=[],
        type=parse_source,
        metavar="URL",
        help="a remote input again, if it requires a query or credentials; may be repeated",
    )
    add("--date", metavar="YYYY-MM-DD", help="the date to audit, if the run has several")
    add("--seed", type=int, default=0, metavar="N", help="draw another sample")

    text = "estimate the true counts from the reviewed windows, and save them for training"
    estimate = steps.add_parser("estimate", help=text, description=text.capitalize() + ".")
    add = estimate.add_argument
    add("audit", type=Path, metavar="AUDIT", help="the output directory of `fred audit sample`")
    add("--zones", type=Path, metavar="LAYER", help="default: the zones of `fred detect`")
    add("--json", action="store_true", help="print one JSON object")


def run_command(args: Namespace) -> None:
    if args.step == "sample":
        keys = "output", "format", "windows", "fraction", "window_size", "classes", "aoi", "urls"
        options = {key: getattr(args, key) for key in (*keys, "date", "seed")}
        sample_windows(args.detections, **options)
    else:
        estimates = estimate_counts(args.audit, zones=args.zones)
        print(json.dumps(estimates.to_dict()) if args.json else estimates.table())
