"""The teacher of the DOTA students: a pretrained ConvNeXt-T on four rotated copies.

This recipe is for one GPU, and has not been run in full.
"""

from detectron2.config import LazyCall as L

from fred.data.catalog import DOTA_HEADING_CLASSES
from fred.modeling import RotatedCopies

from ..fred_small import data, dataloader, lr_multiplier, model, optimizer, test, train

model.backbone.bottom_up = L(RotatedCopies)(name="timm/convnext_tiny.fb_in22k", in_channels=3)
model.backbone.detail = True
model.head.roi_fields = 8

data.heading_classes = DOTA_HEADING_CLASSES
dataloader.update(total_batch_size=32, mosaic_share=0.4, background_share=0.12)
dataloader.update(repeat_threshold=0.25, repeat_power=0.65)
dataloader.mapper.update(crop_size=449, object_crops=0.6, scale_range=(0.625, 1.6))
dataloader.mapper.update(zoom=0.12, grey=0.12)
optimizer.lr = 0.001
train.update(output_dir="output/teacher", max_iter=6500, ema_decay=0.999)
test.metric = "area"
