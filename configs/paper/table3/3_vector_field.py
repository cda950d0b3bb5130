"""Table 3, row 3: group pooling, and the vector field for points."""

from ..dota_v1_0 import data, dataloader, lr_multiplier, model, optimizer, test, train

model.head.update(vector_field="argmax", invariance="pool")
model.criterion.edge_weight = 0.0
train.output_dir = "output/table3_3"
