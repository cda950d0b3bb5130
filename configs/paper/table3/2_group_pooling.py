"""Table 3, row 2: group pooling for classes."""

from ..dota_v1_0 import data, dataloader, lr_multiplier, model, optimizer, test, train

model.head.update(vector_field="none", invariance="pool")
model.criterion.edge_weight = 0.0
train.output_dir = "output/table3_2"
