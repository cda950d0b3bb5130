"""Dispatches to a command. Only that command's module is imported."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from fred.imagery.sources import check_local_path

from .messages import RedactingParser, configure_logging, exit_on_user_error, print_traceback

# Each is a module of this package, with `add_arguments(parser)` and `run_command(args)`.
COMMANDS = {
    "train": "train a model on a labeled dataset",
    "detect": "detect objects in images of any size",
    "audit": "estimate true counts, with intervals, from a reviewed sample of detections",
    "evaluate": "score a model, or files of detections, by DOTA's protocol",
    "check": "describe a dataset and list its problems",
    "convert": "convert labels to another format, or axis-aligned boxes to oriented ones",
    "split": "split scenes into tiles as the DOTA devkit does",
    "export": "write a model as an ONNX graph",
}


class _VersionAction(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version  # Imported here, because it would slow `--help`.

        print(f"fred {version('fred')}")
        parser.exit()


def main(argv: Sequence[str] | None = None) -> None:
    argv = list(sys.argv[1:] if argv is None else argv)
    sys.excepthook = print_traceback
    parser = RedactingParser("fred", description="Oriented object detection in aerial images.")
    parser.add_argument("--version", action=_VersionAction, nargs=0, help="show the version")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, text in COMMANDS.items():
        commands.add_parser(name, help=text, description=text[0].upper() + text[1:] + ".")
    with exit_on_user_error():
        if not argv or argv[0] not in COMMANDS:
            parser.parse_args(argv or ["--help"])
        command = importlib.import_module(f"fred.cli.{argv[0]}")
        command.add_arguments(subparser := commands.choices[argv[0]])
        # Options may separate positionals, but argparse does not allow that with subcommands.
        parse = subparser.parse_args if argv[0] == "audit" else subparser.parse_intermixed_args
        args = parse(argv[1:])
        for value in vars(args).values():
            if isinstance(value, Path):
                check_local_path(value)
        configure_logging(main_rank=os.environ.get("RANK", "0") == "0")
        command.run_command(args)
