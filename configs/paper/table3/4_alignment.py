"""Table 3, row 4: orientation alignment in place of pooling."""

from ..dota_v1_0 import data, dataloader, lr_multiplier, model, optimizer, test, train

model.head.update(vector_field="argmax", invariance="align")
model.criterion.edge_weight = 0.0
train.output_dir = "output/table3_4"
