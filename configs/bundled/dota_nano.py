"""The smallest DOTA student: 3.9 G multiply-adds for 1024 px. Train `teacher.py` first.

This recipe is for one GPU, and has not been run in full.
"""

from ..common.model import model as _default
from .teacher import data, dataloader, lr_multiplier, model, optimizer, test, train

model.backbone.bottom_up = _default.backbone.bottom_up
model.backbone.bottom_up.update(
    stem_fields=4,
    stem_stride=4,
    stage_fields=[4, 8, 16, 20, 24],
    stage_blocks=[0, 1, 1, 1, 1],
    bottleneck=False,
)
model.backbone.update(fields=8, output_relu=True)
model.head.update(tower_depth=0, initial_kernel=1, roi_fields=4, roi_sides=[5, 3])

dataloader.unlabeled_fraction = 0.06
optimizer.lr = 0.004
train.update(
    output_dir="output/dota_nano", teacher="output/teacher", max_iter=20000, warmup_iter=400
)
