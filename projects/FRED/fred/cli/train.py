"""`fred train`."""

import os
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fred.machine import reuse_freed_memory

from .messages import configure_logging, exit_on_user_error
from .options import (
    NAMES_ARGUMENT,
    add_bands_argument,
    add_data_arguments,
    add_device_argument,
    get_data_options,
    resolve_weights,
)


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add_data_arguments(parser)
    add(
        "overrides",
        nargs="*",
        metavar="DATA|key=value",
        help="more datasets, and config settings such as train.epochs=9",
    )
    add(
        "--model",
        choices=["nano", "small", "R50"],
        help="default: the size of --weights; without any, small on a GPU and nano on a CPU",
    )
    add(
        "--weights",
        type=Path,
        metavar="FILE|bundled|starter|none",
        help="a model file or a run directory to fine-tune (default: starter)",
    )
    add("--backbone", metavar="NAME", help="a pretrained timm model, such as resnet18.a1_in1k")
    add("--teacher", type=Path, metavar="MODEL", help="distill this model's scores and features")
    add("--unlabeled", type=Path, metavar="DIR", help="images without labels, for --teacher")
    add("--sam", action="store_true", help="also use SAM 2.1 for the boxes of points and lines")
    add("--heading", **NAMES_ARGUMENT, help="learn headings from these classes' first label edge")
    add("--output", type=Path, metavar="DIR", help="default: runs/train, runs/train2...")
    add("--resume", action="store_true", help="resume the run in the output directory")
    add("--num-gpus", type=int, default=1, metavar="N", help="the number of GPUs to train on")
    add_bands_argument(parser)
    add_device_argument(parser)


@contextmanager
def configure_rank(metrics: bool = False) -> Iterator[None]:
    """Configure the allocator, logging and error handling of a training process."""
    from detectron2.utils import comm

    reuse_freed_memory()
    configure_logging(metrics, main_rank=comm.is_main_process())
    with exit_on_user_error():
        yield


def _is_path(text: str) -> bool:
    """Return whether an argument cannot be a setting, even one that lacks its value."""
    return "=" not in text and ("/" in text or "." not in text)


def run_command(args: Namespace) -> None:
    from fred.config.loading import parse_overrides
    from fred.pipelines.train import train

    keys = ["model", "backbone", "teacher", "unlabeled", "output", "resume", "heading", "bands"]
    keys += ["sam", "device", "num_gpus"]
    options = {key: getattr(args, key) for key in keys} | get_data_options(args)
    extra_roots = [text for text in args.overrides if os.path.exists(text) or _is_path(text)]
    settings = parse_overrides([text for text in args.overrides if text not in extra_roots])
    data, weights = [args.data, *extra_roots], args.weights and resolve_weights(args)
    train(data, weights=weights, settings=settings, rank_context=configure_rank, **options)
