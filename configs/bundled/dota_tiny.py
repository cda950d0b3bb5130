"""`dota_nano.py` with 7.3 G multiply-adds for 1024 px."""

from .dota_nano import data, dataloader, lr_multiplier, model, optimizer, test, train

model.backbone.bottom_up.update(
    stem_fields=6, stage_fields=[6, 10, 16, 32, 32], stage_blocks=[0, 1, 2, 1, 1]
)
model.backbone.fields = 10
model.head.update(roi_fields=6, roi_sides=[7, 5])
train.output_dir = "output/dota_tiny"
