"""The paper's model and recipe on DOTA-v1.5. It has not been run in full; see docs/results.md."""

from .dota_v1_0 import data, dataloader, lr_multiplier, model, optimizer, test, train

data.update(train="dota_v1.5_trainval", val="dota_v1.5_test")
model.head.num_classes = 16
train.output_dir = "output/paper_dota_v1.5"
