"""The placeholder that tools/make_env.sh installs as `detectron2._C`, the compiled operators."""

from typing import NoReturn


def __getattr__(name: str) -> NoReturn:
    raise AttributeError(
        f"detectron2._C.{name} is unavailable: FRED's environment has Detectron2 without its "
        "compiled operators. Build Detectron2 from source to use them."
    )


def get_compiler_version() -> str:
    """Describe the build for Detectron2's `default_setup`, which logs the environment."""
    return "not compiled"


get_cuda_version = get_compiler_version
