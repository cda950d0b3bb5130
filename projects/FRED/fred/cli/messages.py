"""Terminal output: logs on standard error, and user errors without a traceback."""

import argparse
import logging
import os
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

from fred.utils.errors import InputError, TrainingError
from fred.utils.redaction import redact_secrets

_INSTALL_ESCNN = "`pip install --no-deps escnn==1.0.11`"
_INSTALL_TRAINING = (
    "Training and export require PyTorch, escnn and Detectron2. In FRED's repository, run "
    f"`make env`. Or run `pip install '.[train,onnx]'`, {_INSTALL_ESCNN} and "
    "`pip install --no-build-isolation git+https://github.com/facebookresearch/detectron2.git`."
)
_INSTALL_ONNX = f"Run `pip install onnx onnxscript`. {_INSTALL_TRAINING}"
_TRAINING_PACKAGES = "detectron2", "fvcore", "omegaconf", "safetensors", "torch", "torchvision"
_INSTALL_HINTS = {
    **dict.fromkeys((*_TRAINING_PACKAGES, "autograd", "joblib", "pymanopt"), _INSTALL_TRAINING),
    **dict.fromkeys(("onnx", "onnx_ir", "onnxscript"), _INSTALL_ONNX),
    "escnn": f"Run {_INSTALL_ESCNN}.",
    **dict.fromkeys(("dask", "distributed"), "Run `pip install distributed`."),
    "openvino": "Run `pip install openvino`.",
}


class _TqdmHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm

        prefix = "warning: " if record.levelno == logging.WARNING else ""
        tqdm.write(prefix + redact_secrets(record.getMessage()), sys.stderr)


class RedactingParser(argparse.ArgumentParser):
    """An argument parser whose errors, which quote arguments, hold no URL secrets."""

    def error(self, message: str) -> NoReturn:
        super().error(redact_secrets(message))


def print_traceback(_: type[BaseException], error: BaseException, __: object) -> None:
    """Print an unexpected exception without URL secrets. Use this as `sys.excepthook`."""
    sys.stderr.write(redact_secrets("".join(traceback.format_exception(error))))


def configure_logging(metrics: bool = False, main_rank: bool = True) -> None:
    """Print FRED's messages, and with `metrics` Detectron2's lines on speed and losses."""
    warnings.filterwarnings("ignore", module=r"(detectron2|fvcore|escnn|torch|pkg_resources)\b")
    logging.raiseExceptions = False  # A log file on a full disk must not hide the actual error.
    levels = {"fred": logging.INFO, "detectron2": logging.ERROR + 1, "fvcore": logging.ERROR}
    if metrics:
        levels |= {"detectron2.utils.events": logging.INFO, "detectron2.engine.hooks": logging.INFO}
    for name, level in levels.items():
        logger = logging.getLogger(name)
        logger.setLevel(level if main_rank else logging.ERROR + 1)
        logger.handlers, logger.propagate = [_TqdmHandler()], False


@contextmanager
def exit_on_user_error() -> Iterator[None]:
    """Exit with one message for an error that the user can fix."""
    try:
        yield
    except SystemExit as exit_request:
        if isinstance(exit_request.code, str):
            sys.exit(redact_secrets(exit_request.code))
        raise
    except BrokenPipeError:  # The reader, such as `head`, has closed the pipe.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except (InputError, TrainingError, OSError) as error:
        sys.exit(redact_secrets(f"error: {error}"))
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        hint = _INSTALL_HINTS.get(package, "")
        sys.exit(f"error: the required package {package} is not installed. {hint}")
    except KeyboardInterrupt as interrupt:
        print(str(interrupt) or "Interrupted", file=sys.stderr)
        sys.exit(130)
