"""Models of 1 to 16 input channels: pixel statistics, and adaptation of the stem's weights."""

import torch
from omegaconf import DictConfig
from torch import Tensor, nn

from fred.utils.errors import InputError

MAX_CHANNELS = 16
_RGB = (123.675, 116.28, 103.53), (58.395, 57.12, 57.375)  # ImageNet's mean and deviation
_STEM = "backbone.bottom_up.stem"


def get_pixel_statistics(channels: int) -> tuple[list[float], list[float]]:
    """Return each channel's mean and standard deviation: RGB's for the first three, else gray's."""
    rgb_count = 3 if channels >= 3 else 0
    mean, std = ([*rgb[:rgb_count], *[sum(rgb) / 3] * (channels - rgb_count)] for rgb in _RGB)
    return mean, std


def set_input_channels(model: DictConfig, channels: int) -> None:
    """Set the number of input channels in a config's `model` node."""
    bottom_up = model.backbone.get("bottom_up") or model.backbone
    if bottom_up.get("in_channels", 3) == channels:
        return
    if "in_channels" not in bottom_up:
        raise InputError(f"the images have {channels} bands, and the backbone has no in_channels")
    bottom_up.in_channels = channels
    if len(model.get("pixel_mean") or ()) != channels:
        model.pixel_mean = model.pixel_std = None


def adapt_channels(weights: dict[str, Tensor], model: nn.Module) -> dict[str, Tensor]:
    """Adapt a `ReResNet` model's weights to other input channels, preserving its outputs.

    Extra bands get zero filters. A missing color channel is replaced by the mean of the bands, so
    one band is read as gray.

    Args:
        weights: a state dict, or only its backbone's part.
        model: the model that will load them.
    """
    name, model_state = f"{_STEM}.coefficients", model.state_dict()
    if name not in weights or weights[name].shape[1] == len(model_state["pixel_mean"]):
        return weights
    if name not in model_state or weights[name].shape[2] != model_state[name].shape[2]:
        return weights  # of another architecture, which the caller reports
    coefficients, keys = weights[name].float().cpu(), ("pixel_mean", "pixel_std")
    old, new = coefficients.shape[1], len(model_state["pixel_mean"])
    old_mean, old_std = (
        weights[key].flatten().cpu() if key in weights else torch.tensor(default)
        for key, default in zip(keys, get_pixel_statistics(old), strict=True)
    )
    mean, std = (model_state[key].flatten().cpu() for key in keys)
    mixing = torch.eye(old, new)  # the old channels, from the new
    mixing[new:] = 1 / new
    # The two means differ, which shifts the stem's output by a constant that its norm subtracts.
    offset = (mixing @ mean - old_mean) / old_std
    sums = model.get_buffer(f"{_STEM}.basis").cpu().sum((2, 3, 4)).mean(1)  # (B,)
    shift = torch.einsum("oib,i,b->o", coefficients, offset, sums)
    running_mean = f"{_STEM}.norms.0.running_mean"
    return weights | {
        name: torch.einsum("oib,ij->ojb", coefficients, mixing * std / old_std[:, None]),
        running_mean: weights[running_mean].cpu() - shift,
        **{key: model_state[key] for key in keys if key in weights},
    }
