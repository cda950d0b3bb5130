"""Helpers for the training tests."""

from pathlib import Path
from unittest import mock

from helpers import QUICK_OVERRIDES, run_fred

from fred.config import load_config
from fred.modeling.model_file import read_checkpoint


def run_quick_training(data, *args, steps=4):
    length = [f"train.max_iter={steps}"] if steps else []
    options = "--output", "out", "--weights", "none", *QUICK_OVERRIDES, *length, *args
    # Rendering the charts would take a third of the time. Tests that use `run_fred` render them.
    with mock.patch("matplotlib.figure.Figure.savefig", lambda _, path, **__: Path(path).touch()):
        return run_fred("train", data, *options)


def load_quick_config(data, *overrides, steps=4):
    settings = [f"data.root={data}", "train.output_dir=out", f"train.max_iter={steps}"]
    return load_config("nano", [*QUICK_OVERRIDES, *settings, *overrides])


def read_last_checkpoint(directory="out"):
    return read_checkpoint(Path(directory, Path(directory, "last_checkpoint").read_text()))
