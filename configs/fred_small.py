"""Shaped like ResNet-18, for one GPU."""

from .fred_R50 import data, dataloader, lr_multiplier, model, optimizer, test, train

model.backbone.bottom_up.update(
    stage_fields=[8, 16, 32, 64], stage_blocks=[2, 2, 2, 2], bottleneck=False
)
model.backbone.update(fields=16, max_level=6)
model.head.update(strides=[8, 16, 32, 64], tower_depth=2)

dataloader.total_batch_size = 16
dataloader.mapper.crop_size = 385
optimizer.lr = 0.002
train.update(output_dir="output/fred_small", max_iter=20000, warmup_iter=150, eval_period=5000)
