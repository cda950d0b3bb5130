"""`fred split`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from fred.labels.dataset import checked, read_dataset
from fred.pipelines.split import split_dataset
from fred.utils.files import require_empty_directory

from .options import SCALES_ARGUMENT, add_bands_argument, add_data_arguments, get_data_options


def add_arguments(parser: ArgumentParser) -> None:
    add_data_arguments(parser)
    parser.add_argument("out", type=Path, metavar="OUT", help="a new or empty directory")
    parser.add_argument("--tile-size", type=int, default=1024, metavar="PX", help="default: 1024")
    parser.add_argument("--overlap", type=int, default=200, metavar="PX", help="default: 200")
    parser.add_argument(
        "--scales", **SCALES_ARGUMENT, default=[1.0], help="write tiles at each scale"
    )
    add_bands_argument(parser)


def run_command(args: Namespace) -> None:
    require_empty_directory(args.out)
    dataset = checked(read_dataset(args.data, "all", **get_data_options(args)))
    options = {key: getattr(args, key) for key in ("tile_size", "overlap", "scales", "bands")}
    split_dataset(dataset, args.out, **options)
