"""`fred check`."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path

from fred.labels.dataset import read_dataset
from fred.pipelines.check import write_overview
from fred.utils.files import find_unused_directory

from .options import add_bands_argument, add_data_arguments, get_data_options


def add_arguments(parser: ArgumentParser) -> None:
    add_data_arguments(parser)
    parser.add_argument(
        "--output",
        type=Path,
        metavar="DIR",
        help="the directory for visualizations and the problem list (default: runs/check...)",
    )
    add_bands_argument(parser)


def run_command(args: Namespace) -> None:
    dataset = read_dataset(args.data, "all", decode_all=True, **get_data_options(args))
    output_directory = args.output or find_unused_directory(Path("runs/check"))
    print(write_overview(dataset, output_directory, args.bands))
    if dataset.report.errors:
        sys.exit(1)
