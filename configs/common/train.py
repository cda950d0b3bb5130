"""The optimizer, its schedule, and the run."""

import torch
from detectron2.config import LazyCall as L
from detectron2.solver import get_default_optimizer_params
from fvcore.common.param_scheduler import CosineParamScheduler

optimizer = L(torch.optim.AdamW)(
    params=L(get_default_optimizer_params)(), lr=0.001, weight_decay=0.05, fused=True
)
lr_multiplier = L(CosineParamScheduler)(start_value=1.0, end_value=0.01)

train = dict(
    output_dir="output/fred_R50",
    init_checkpoint="",  # a model file, a checkpoint or a converted backbone
    freeze_parts=0,  # of the stem and the stages; only with pretrained weights
    pretrained_lr_factor=0.15,  # multiplies optimizer.lr for the network of a timm backbone
    teacher="",  # a model to distill
    distillation=dict(feature_weight=3.0, score_weight=1.5),
    ema_decay=0.0,  # such as 0.999, to score and save a moving average of the weights
    frozen_norms=0.0,  # the final fraction of the steps, in which norm statistics are frozen
    refit=0.4,  # a second stage is refitted on full tiles, with up to this fraction of the pixels
    max_iter="${train.fallbacks.max_iter}",  # the steps; set this or epochs
    epochs=None,  # passes over the tiles that have objects; 72 if neither is set
    warmup_iter=500,
    warmup_factor=0.01,
    clip_norm=10.0,  # the maximum total gradient norm
    amp=dict(enabled="${train.fallbacks.amp}"),  # bf16 or fp16, where the device has it
    # Each of these three is True, False, or "auto" for wherever it is supported.
    kernels=False,  # Triton kernels for sampling, alignment and the norms
    cuda_graph=False,  # replay the forward and backward passes as a CUDA graph
    compile="auto",  # torch.compile; auto is for long runs on a GPU without cuda_graph
    device="${train.fallbacks.device}",
    ddp=dict(broadcast_buffers=False, find_unused_parameters=False, fp16_compression=False),
    seed=0,  # negative for a random seed
    checkpoint_period=1000,
    checkpointer=dict(period="${..checkpoint_period}", max_to_keep=2),
    eval_period=10000,
    log_period=20,
    hooks=[],  # lazy calls of more Detectron2 hooks
    # Detectron2's own scripts need constants. FRED's trainer replaces a reference to one of these
    # by its own choice: `epochs`, a GPU if any, 16 bits where supported, and workers by core count.
    fallbacks=dict(
        max_iter=90000,
        device="cuda" if torch.cuda.is_available() else "cpu",
        amp=torch.cuda.is_available(),
        num_workers=4,
    ),
)

test = dict(
    metric="voc07",  # or "area"
    every_class=False,  # score each box in all its likely classes, as papers on DOTA do
    scales=None,  # such as [1]; by default, images of unknown resolution are probed
    pictures=8,
    draw_points=False,
)
