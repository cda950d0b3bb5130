"""The detector: backbones, head, label assignment, losses, meta-architecture and model files."""

# ruff: noqa: F401
from .apaa import APAAAssigner
from .assignment import SoftLabelAssigner
from .criterion import PointSetCriterion
from .fpn import ReFPN
from .fred import FRED
from .head import PointSetHead
from .patches import patch_detectron2
from .registry import register_component
from .resnet import ReResNet
from .rotated_copies import RotatedCopies

patch_detectron2()
