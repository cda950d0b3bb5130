"""`fred convert`."""

import logging
from argparse import ArgumentParser, Namespace
from pathlib import Path

from fred.inference.detector import Detector
from fred.inference.labeling.conversion import orient_dataset
from fred.labels.dataset import checked, read_dataset
from fred.pipelines.convert import FORMATS, write_dataset
from fred.utils.errors import InputError
from fred.utils.files import require_empty_directory

from .options import (
    add_bands_argument,
    add_data_arguments,
    add_device_argument,
    get_data_options,
    resolve_weights,
)

logger = logging.getLogger(__name__)


def add_arguments(parser: ArgumentParser) -> None:
    add_data_arguments(parser)
    parser.add_argument("out", type=Path, metavar="OUT", help="a new or empty directory")
    parser.add_argument("--format", choices=list(FORMATS), required=True)
    parser.add_argument(
        "--weights",
        type=Path,
        metavar="FILE",
        help="give points, lines and axis-aligned labels oriented boxes from this model, run, "
        "'starter' or 'bundled'",
    )
    parser.add_argument(
        "--sam", action="store_true", help="also use SAM 2.1 for the boxes of points and lines"
    )
    add_bands_argument(parser)
    add_device_argument(parser)


def run_command(args: Namespace) -> None:
    if args.sam and not args.weights:
        raise InputError("--sam requires --weights, such as `--weights starter`")
    require_empty_directory(args.out)
    # A saved inferred area would exclude every label that the user later adds outside it.
    dataset = checked(read_dataset(args.data, "all", infer_area=False, **get_data_options(args)))
    model_name, segmenter = args.weights and str(args.weights), None
    if args.weights:
        detector = Detector.load(resolve_weights(args), args.device)
        if args.sam:
            from fred.modeling.sam import MODEL_NAME, SamSegmenter

            model_name, segmenter = f"{model_name} and {MODEL_NAME}", SamSegmenter(args.device)
        dataset = orient_dataset(dataset, detector, args.bands, segmenter)
    write_dataset(dataset, args.out, args.format, model_name)
    label_count = sum(len(sample.classes) for sample in dataset.samples)
    logger.info(f"{label_count:,} labels of {len(dataset.samples):,} image(s) are in {args.out}")
