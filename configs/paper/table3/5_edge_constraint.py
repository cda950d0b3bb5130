"""Table 3, row 5: the edge constraint too, which is the full model."""

from ..dota_v1_0 import data, dataloader, lr_multiplier, model, optimizer, test, train

train.output_dir = "output/table3_5"
