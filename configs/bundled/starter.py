"""The starter model's network and recipe. tools/make_starter_data.py makes its data.

The network is about as fast as nano. A smaller stem and 1 x 1 pyramid outputs offset the cost of a
second block at stride 16, and of a fifth level for large objects. It has a second stage.
"""

from ..fred_nano import data, dataloader, lr_multiplier, model, optimizer, test, train

model.backbone.bottom_up.update(
    stem_kernel=5, stage_fields=[4, 8, 16, 32, 32], stage_blocks=[1, 1, 2, 1, 1]
)
model.backbone.update(max_level=6, output_kernel=1, detail=True)
model.head.update(strides=[8, 16, 32, 64], roi_fields=4)

data.val_fraction = 0.0
dataloader.update(total_batch_size=4, mosaic_share=0.15)
dataloader.mapper.update(crop_size=257, colour=0.35)
optimizer.lr = 0.005
train.update(output_dir="output/starter", max_iter=6500, frozen_norms=0.1, eval_period=0)
