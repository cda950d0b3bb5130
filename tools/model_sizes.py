#!/usr/bin/env python
"""The paper's Table 4: parameters, operations and file size of configs, by default the three sizes.

Operations are the multiply-adds of convolutions and linear layers on a 1024 px tile, with every
location classified. Sampling and the refinement of candidates are excluded.
"""

import sys
import tempfile
from pathlib import Path

import torch
from detectron2.config import instantiate
from tabulate import tabulate
from torch.utils.flop_counter import FlopCounterMode

from fred.cli.messages import configure_logging, exit_on_user_error
from fred.config import load_config
from fred.modeling import FRED
from fred.modeling.model_file import save_model
from fred.structures.model_info import ModelInfo


@torch.no_grad()
def count_multiply_adds(model: FRED) -> int:
    batch, _ = model.preprocess([torch.zeros(3, 1024, 1024)])
    with FlopCounterMode(display=False) as counter:
        model.train().forward_dense(batch)
    counts, ops = counter.get_flop_counts()["Global"], torch.ops.aten
    # Batched products expand the filters, which inference does only once.
    return sum(counts.get(op, 0) for op in (ops.convolution, ops.mm, ops.addmm)) // 2


def measure_config(config: str) -> list[str]:
    model = instantiate(load_config(config).model)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "model.safetensors")
        save_model(path, model, ModelInfo([]))
        size = path.stat().st_size
    parameters = sum(parameter.numel() for parameter in model.parameters())
    return [
        config,
        f"{parameters / 1e6:.2f} M",
        f"{count_multiply_adds(model) / 1e9:.1f} G",
        f"{size / 1e6:.1f} MB",
    ]


if __name__ == "__main__":
    configure_logging()
    with exit_on_user_error():
        rows = [measure_config(config) for config in sys.argv[1:] or ("nano", "small", "R50")]
        print(tabulate(rows, ["Model", "Parameters", "Multiply-adds", "File"], "github"))
