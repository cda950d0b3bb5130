"""Conversion of ReDet's ImageNet ReResNet, an e2cnn state dict, to `ReResNet` coefficients."""

import re
from collections.abc import Mapping

import torch
from torch import Tensor

from fred.layers import ORIENTATIONS, SteerableConv
from fred.utils.errors import InputError

from .resnet import ReResNet

_MAX_RESIDUAL = 1e-4


def _get_source_names(name: str) -> tuple[str, str]:
    """Return the torchvision names of the convolution and the norm for the layer `name`."""
    match = re.fullmatch(r"stages\.(\d+)\.(\d+)\.(?:convs\.(\d)|shortcut)", name)
    if match is None:
        return "conv1", "bn1"
    block = f"layer{int(match[1]) + 1}.{match[2]}"
    if match[3] is None:
        return f"{block}.downsample.0", f"{block}.downsample.1"
    return f"{block}.conv{int(match[3]) + 1}", f"{block}.bn{int(match[3]) + 1}"


def _convert_coefficients(state: Mapping[str, Tensor], source: str, conv: SteerableConv) -> Tensor:
    """Return `source`'s weights in `conv`'s basis. Both bases span the same filters."""
    bases = [
        v for k, v in state.items() if k.startswith(f"{source}.") and k.endswith("sampled_basis")
    ]
    if len(bases) != 1:
        raise KeyError(f"{source}'s sampled_basis")
    source_basis, target_basis = bases[0].flatten(1).double(), conv.basis.flatten(1).double()
    change = torch.linalg.lstsq(target_basis.T, source_basis.T).solution.T
    if (change @ target_basis - source_basis).abs().max() > _MAX_RESIDUAL:
        raise InputError(f"the filters of {source} are outside FRED's basis")
    weights = state[f"{source}.weights"].double().view(*conv.coefficients.shape[:2], -1)
    return (weights @ change).float()


def convert_redet(state: Mapping[str, Tensor], backbone: ReResNet) -> dict[str, Tensor]:
    """Return a state dict with which `backbone` computes the same function as the e2cnn network."""
    state = {key.removeprefix("backbone."): value for key, value in state.items()}
    converted = {}
    try:
        for name, conv in backbone.named_modules():
            if isinstance(conv, SteerableConv):
                source, norm = _get_source_names(name)
                converted[f"{name}.coefficients"] = _convert_coefficients(state, source, conv)
                for part in ("weight", "bias", "running_mean", "running_var"):
                    key = f"{norm}.batch_norm_[{ORIENTATIONS}].{part}"
                    converted[f"{name}.norms.0.{part}"] = state[key].float().clone()
    except (KeyError, RuntimeError) as error:
        raise InputError(f"this is not a C8 ReResNet of the expected size ({error})") from error
    return converted
