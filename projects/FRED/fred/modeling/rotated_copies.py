"""A pretrained timm network as an equivariant backbone, by running it on four rotated copies."""

from collections.abc import Sequence
from typing import Any, Self

import torch
import torch.nn.functional as F
from detectron2.modeling import Backbone
from torch import Tensor, nn

from fred.layers import ORIENTATIONS
from fred.utils.errors import InputError

from .registry import register_component

_STRIDES = 4, 8, 16, 32
_COPIES = 4
_PROBE_SIDE = 65  # a canvas size


def _remove_hub_prefix(name: str) -> str:
    return name.removeprefix("hf-hub:").removeprefix("timm/")


def resolve_timm_name(name: str) -> str:
    """Return a pretrained model's "architecture.tag", from that or from its Hugging Face name."""
    import timm

    short_name = _remove_hub_prefix(name)
    names = timm.list_pretrained()
    if short_name not in names and not timm.is_model_pretrained(short_name):
        prefix = short_name.partition(".")[0]
        example = next((n for n in names if n.startswith(prefix)), "resnet18.a1_in1k")
        raise InputError(f"timm has no pretrained model {name!r}; expected a name like {example}")
    return short_name


def _create_network(name: str, **options: Any) -> nn.Module:
    """Create the timm model that outputs its maps of `_STRIDES`."""
    import timm

    if not timm.is_model(name) or {":", "/"} & set(name):  # A prefix would name a URL or a path.
        raise ValueError(f"timm {timm.__version__} has no architecture {name!r}")
    with torch.device("meta"):
        probe: Any = timm.create_model(name, features_only=True)
    strides = probe.feature_info.reduction()
    if not set(_STRIDES) <= set(strides):
        raise ValueError(f"{name} has maps of strides {strides}, expected {list(_STRIDES)}")
    indices = [strides.index(stride) for stride in _STRIDES]
    return timm.create_model(name, features_only=True, out_indices=indices, **options)


@register_component
class RotatedCopies(Backbone):
    """Maps (N, C, H, W) canvases to "res2" ... "res5", equivariantly to 90-degree rotations.

    Copy k is the image rotated by k times 90 degrees. Its maps are rotated back, and projected to
    the orientations 2k and 2k + 1 of each field. The network stays in evaluation mode, so its batch
    norms keep their pretrained statistics.

    Args:
        name: a convolutional timm model, such as "timm/resnet18.a1_in1k". The constructor uses only
            its architecture, and `load_pretrained` downloads its weights.
        fields: the number of fields of each map.
        in_channels: the image's bands. timm adapts the pretrained first layer to them.
    """

    def __init__(
        self, *, name: str, fields: Sequence[int] = (8, 24, 24, 24), in_channels: int = 3
    ) -> None:
        super().__init__()
        self.name, self.in_channels = name, in_channels
        architecture = _remove_hub_prefix(name).partition(".")[0]
        self.network = _create_network(architecture, in_chans=in_channels).eval()
        self.projections = nn.ModuleList()
        for maps, count, stride in zip(self._run_probe(), fields, _STRIDES, strict=True):
            # Padded strides, as in ResNet, give the canvas's cells. Patches, as in ConvNeXt, give
            # one cell fewer, between those, so a padded 2 x 2 filter interpolates.
            missing = _PROBE_SIDE // stride + 1 - maps.shape[3]
            if missing not in (0, 1) or maps.shape[2] != maps.shape[3]:
                raise ValueError(
                    f"{name} has a map of shape {tuple(maps.shape)} at stride {stride}"
                )
            channels = maps.shape[1], count * ORIENTATIONS // _COPIES
            self.projections.append(nn.Conv2d(*channels, 1 + missing, padding=missing))
        self._out_features = [f"res{stride.bit_length() - 1}" for stride in _STRIDES]
        self._out_feature_strides = dict(zip(self._out_features, _STRIDES, strict=True))
        self._out_feature_channels = {
            key: count * ORIENTATIONS for key, count in zip(self._out_features, fields, strict=True)
        }
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def _run_probe(self) -> list[Tensor]:
        """Return the network's maps for a blank canvas."""
        parameter = next(self.network.parameters())
        try:
            return self.network(parameter.new_zeros(1, self.in_channels, _PROBE_SIDE, _PROBE_SIDE))
        except (AssertionError, RuntimeError) as error:
            raise ValueError(f"{self.name} does not accept images of any size ({error})") from error

    def load_pretrained(self) -> None:
        """Load the network's weights from Hugging Face, or from its cache."""
        name = resolve_timm_name(self.name)
        try:
            network = _create_network(name, in_chans=self.in_channels, pretrained=True)
        except Exception as error:  # The HTTP client's errors have no narrower common base class.
            cause = str(error).strip().partition("\n")[0]
            raise InputError(f"cannot download the weights of {self.name}: {cause}") from error
        self.network.load_state_dict(network.state_dict())

    def freeze(self, parts: int) -> None:
        """Freeze all layers up to the map "res<parts>". 1 is the same as 2, and 5 is all layers."""
        parameters = list(self.network.requires_grad_().parameters())
        maps = self._run_probe()[min(max(parts, 2), 5) - 2]
        gradients = torch.autograd.grad(maps.sum(), parameters, allow_unused=True)
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.requires_grad_(gradient is None)

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        self.network.eval()
        return self

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        copies: dict[int, list[Tensor]] = {}  # the projected maps, by rotation count
        for counts in (0, 2), (1, 3):  # The copies of each pair have one shape.
            batch = torch.cat([images.rot90(-count, (2, 3)) for count in counts])
            maps = self.network(batch.contiguous(memory_format=torch.channels_last))
            pairs = [
                project(_normalize_channels(x)).unflatten(0, (2, -1))
                for project, x in zip(self.projections, maps, strict=True)
            ]
            for index, count in enumerate(counts):
                copies[count] = [pair[index].rot90(count, (2, 3)) for pair in pairs]
        levels = zip(*(copies[count] for count in range(_COPIES)), strict=True)
        return dict(zip(self._out_features, map(_interleave_copies, levels), strict=True))


def _normalize_channels(x: Tensor) -> Tensor:
    """Apply a layer norm to each cell of (N, C, H, W), because networks' scales differ widely."""
    return F.layer_norm(x.permute(0, 2, 3, 1), [x.shape[1]]).permute(0, 3, 1, 2)


def _interleave_copies(maps: Sequence[Tensor]) -> Tensor:
    """Combine four (N, 2 F, H, W) maps to channels-last (N, 8 F, H, W) fields."""
    parts = [x.permute(0, 2, 3, 1).unflatten(3, (-1, ORIENTATIONS // _COPIES)) for x in maps]
    return torch.cat(parts, 4).flatten(3).permute(0, 3, 1, 2)
