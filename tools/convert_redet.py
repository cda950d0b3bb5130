#!/usr/bin/env python
"""Convert ReDet's ImageNet ReResNet-50 into the backbone that configs/paper/ starts from."""

import argparse
from pathlib import Path

from detectron2.config import instantiate
from safetensors.torch import save

from fred.cli.messages import exit_on_user_error
from fred.config import load_config
from fred.engine.checkpoint import BACKBONE_PREFIX, read_checkpoint
from fred.modeling.redet import convert_redet
from fred.utils.errors import InputError
from fred.utils.files import create_atomic_path

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path, help="re_resnet50_c8_batch256-25b16846.pth")
    parser.add_argument("--output", type=Path, default=Path("pretrained/re_resnet50.safetensors"))
    args = parser.parse_args()
    with exit_on_user_error():
        checkpoint = read_checkpoint(args.checkpoint)
        if not isinstance(checkpoint, dict):
            raise InputError(
                f"{args.checkpoint}: expected a state dict, got {type(checkpoint).__name__}"
            )
        backbone = instantiate(load_config("R50").model.backbone.bottom_up)
        state = convert_redet(checkpoint.get("state_dict", checkpoint), backbone)
        with create_atomic_path(args.output) as temporary_path:
            temporary_path.write_bytes(
                save({BACKBONE_PREFIX + name: value for name, value in state.items()})
            )
    print(f"Wrote {args.output}")
