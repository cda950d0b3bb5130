"""`fred detect`."""

import logging
import sys
import time
from argparse import ArgumentParser, Namespace
from contextlib import ExitStack
from pathlib import Path

from fred.imagery.sources import parse_source
from fred.machine import reuse_freed_memory
from fred.pipelines.batch import FORMATS
from fred.pipelines.detect import detect_files
from fred.pipelines.summary import Summary

from .messages import configure_logging
from .options import (
    NAMES_ARGUMENT,
    WEIGHTS_ARGUMENT,
    add_detection_arguments,
    get_detection_options,
    resolve_weights,
)

logger = logging.getLogger(__name__)

_MAX_PRINTED_FAILURES = 20


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "inputs",
        nargs="+",
        type=parse_source,
        metavar="INPUT",
        help="an image, a directory of images, a video, an https:// or s3:// URL, an s3:// prefix, "
        "a .txt list of inputs, or a STAC item, catalog or API search",
    )
    add("--weights", **WEIGHTS_ARGUMENT)
    add("--output", type=Path, default="detections", metavar="DIR", help="default: %(default)s")
    add(
        "--format",
        action="append",
        choices=FORMATS,
        default=[],
        help="may be repeated (default: geojson if georeferenced, else csv and png)",
    )
    add("--score", type=float, metavar="S", help="score threshold (default: the model's)")
    add("--min-length", type=float, metavar="METERS", help="drop shorter objects")
    add("--max-length", type=float, metavar="METERS", help="drop longer objects")
    add("--aoi", type=Path, metavar="LAYER", help="detect only inside these polygons")
    add("--zones", type=Path, metavar="LAYER", help="count the objects in each of these polygons")
    add("--lines", type=Path, metavar="LAYER", help="count the tracks that cross these lines")
    add("--frame-stride", type=int, default=1, metavar="N", help="process every Nth video frame")
    add(
        "--no-track", dest="track", action="store_false", help="write each frame's boxes, untracked"
    )
    add("--merge", action="store_true", help="treat the inputs as a mosaic of one scene")
    add(
        "--asset",
        dest="assets",
        **NAMES_ARGUMENT,
        default=[],
        help="STAC assets, in band order (default: visual)",
    )
    add("--datetime", metavar="RANGE", help="keep the STAC items of a date or of START/END")
    add("--scheduler", metavar="ADDRESS", help="run on the workers of this Dask scheduler")
    add("--resume", action="store_true", help="skip scenes that are finished")
    add_detection_arguments(parser)


def _log_summary(summary: Summary, output: Path, seconds: float) -> None:
    if summary.in_pixels:
        logger.warning(
            f"{summary.in_pixels} image(s) have no georeference, so their layers are in pixels"
        )
    if summary.edited:
        logger.warning(
            f"{len(summary.edited)} edited file(s) were kept, such as "
            f"{summary.edited[0]}; for new results, delete them or choose another --output"
        )
    for description, count in summary.scales.most_common():
        logger.info(f"Scale of {count} input(s): {description}")
    image_count = summary.done - summary.videos
    done = [f"{image_count} image(s)"] if image_count or not summary.videos else []
    done += [f"{summary.videos} video(s)"] if summary.videos else []
    counts = ", ".join(f"{count} {name}" for name, count in summary.boxes.most_common())
    if counts and len(summary.dates) > 1:
        counts += f", summed over {len(summary.dates)} dates"
    logger.info(
        f"{' and '.join(done)} done, {summary.skipped} skipped, {len(summary.failures)} failed, "
        f"in {seconds:.1f} s. Found {counts or 'nothing'}. Results are in {output}"
    )
    if summary.failures:
        logger.info(
            f"The failed inputs are listed in {summary.failed_list}, which is a valid input"
        )
        lines = [f"error: {failure.message}" for failure in summary.failures]
        if (omitted_count := len(lines) - _MAX_PRINTED_FAILURES) > 0:
            lines[_MAX_PRINTED_FAILURES:] = [f"and {omitted_count} more errors"]
        sys.exit("\n".join(lines))


def run_command(args: Namespace) -> None:
    start = time.perf_counter()
    reuse_freed_memory()
    weights = resolve_weights(args)
    configure_logging()  # From here on, every rank reports on its scenes.
    keys = "merge", "resume", "aoi", "zones", "score", "min_length", "max_length"
    input_keys = "assets", "datetime", "lines", "frame_stride", "track"
    options = get_detection_options(args) | {key: getattr(args, key) for key in keys + input_keys}
    with ExitStack() as stack:
        if args.scheduler is not None:
            from fred.pipelines.cluster import connect_client

            stack.callback((client := connect_client(args.scheduler)).close)
            options["client"] = client
        summary = detect_files(args.inputs, weights, args.output, args.format, **options)
    if summary:
        _log_summary(summary, args.output, time.perf_counter() - start)
