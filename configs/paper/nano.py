"""The paper's head, assignment and losses at a size and schedule that a CPU trains from scratch."""

from ..fred_nano import data, dataloader, lr_multiplier, model, optimizer, test, train
from .dota_v1_0 import model as _paper

model.backbone.normed = _paper.backbone.normed
model.head.update(vector_field=_paper.head.vector_field, gated=_paper.head.gated, tower_depth=2)
model.criterion = _paper.criterion
model.test_nms_thresh = _paper.test_nms_thresh
model.test_voting = _paper.test_voting
data.update(round_classes=[], heading_classes=[])
test.update(every_class=True, scales=[1])
optimizer.lr = 0.002
train.output_dir = "output/paper_nano"
dataloader.mosaic_share = 0.0
