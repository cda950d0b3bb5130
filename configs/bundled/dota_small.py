"""`dota_nano.py` with a stem of stride 2 and towers: 35.8 G multiply-adds for 1024 px."""

from .dota_nano import data, dataloader, lr_multiplier, model, optimizer, test, train

model.backbone.bottom_up.update(
    stem_fields=6,
    stem_kernel=5,
    stem_stride=2,
    stage_fields=[6, 12, 24, 48, 48],
    stage_blocks=[1, 2, 3, 2, 1],
)
model.backbone.update(fields=16, output_relu=False)
model.head.update(tower_depth=1, initial_kernel=3, roi_fields=6, roi_sides=[7, 5])
train.output_dir = "output/dota_small"
