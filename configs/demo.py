"""A reduced nano on generated scenes, sized for two cores. tools/demo.py makes the data."""

from .fred_nano import data, dataloader, lr_multiplier, model, optimizer, test, train

model.backbone.bottom_up.update(
    stem_stride=4, stage_fields=[4, 8, 12, 12], stage_blocks=[0, 1, 1, 1]
)
model.backbone.output_relu = True
model.head.update(tower_depth=0, initial_kernel=1)

data.update(root="output/demo/data", tile_size=512, tile_overlap=128)
data.heading_classes = ["plane", "ship", "vehicle"]  # generated labels start at the front
dataloader.mapper.update(crop_size=129, scale_range=(0.85, 1.2))
train.update(output_dir="output/demo", max_iter=600, eval_period=0)
test.update(metric="area", pictures=4)
