"""Half as wide as small, with one block per stage and one layer per tower: for a CPU."""

from .fred_small import data, dataloader, lr_multiplier, model, optimizer, test, train

model.backbone.bottom_up.update(
    stem_fields=4, stage_fields=[4, 8, 16, 32], stage_blocks=[1, 1, 1, 1]
)
model.backbone.update(fields=8, max_level=5)
model.head.update(strides=[8, 16, 32], tower_depth=1)

dataloader.total_batch_size = 8
dataloader.mapper.crop_size = 193
optimizer.lr = 0.006
train.update(output_dir="output/fred_nano", max_iter=10000, checkpoint_period=250, eval_period=2500)
