"""The bundled model's network, and the last part of its training. See its model card.

The network is nano with a second stage, and a fifth level for large objects.
"""

from ..fred_nano import data, dataloader, lr_multiplier, model, optimizer, test, train

model.backbone.bottom_up.update(
    stem_kernel=5, stage_fields=[4, 8, 16, 32, 24], stage_blocks=[1] * 5
)
model.backbone.update(max_level=6, detail=True)
model.head.update(strides=[8, 16, 32, 64], roi_fields=4)

data.heading_classes = ["plane", "ship", "small-vehicle", "large-vehicle", "helicopter"]
dataloader.update(total_batch_size=4, mosaic_share=0.5, repeat_threshold=0.25, repeat_power=0.65)
dataloader.mapper.update(crop_size=449, scale_range=(0.6, 1.5), grey=0.15)
optimizer.lr = 0.002
train.update(output_dir="output/dota", max_iter=10000, frozen_norms=0.2, freeze_parts=1)
test.metric = "area"
