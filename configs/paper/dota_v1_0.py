"""The paper's model and recipe on DOTA-v1.0. It has not been run in full; see docs/results.md."""

import torch
from detectron2.config import LazyCall as L
from detectron2.solver import get_default_optimizer_params
from fvcore.common.param_scheduler import MultiStepParamScheduler

from fred.modeling import APAAAssigner
from fred.modeling.losses import focal_loss

from ..fred_R50 import data, dataloader, model, test, train

model.backbone.normed = False  # and with it the head's extra norms
model.head.vector_field = "argmax"  # Equation 5
model.head.gated = False
model.criterion.update(
    class_loss=focal_loss,
    hard_fraction=1.0,
    giou_weights=(0.375, 1.0),
    spatial_weights=(0.05, 0.1),
    edge_weight=0.0025,
    rectangle_weight=0.0,
    class_balance=0.0,
)
model.criterion.assigner = L(APAAAssigner)()
model.test_nms_thresh = 0.4
model.test_voting = False

data.update(train="dota_v1.0_trainval", val="dota_v1.0_test", round_classes=[], heading_classes=[])
dataloader.update(total_batch_size=8, repeat_threshold=0.0, background_share=0.0, mosaic_share=0.0)
dataloader.mapper.update(crop_size=None, scale_range=(0.75, 1.25), rotate=False, colour=0.0)
test.update(every_class=True, scales=[1])

optimizer = L(torch.optim.SGD)(
    params=L(get_default_optimizer_params)(), lr=0.008, momentum=0.9, weight_decay=1e-4
)
lr_multiplier = L(MultiStepParamScheduler)(
    values=[1.0, 0.1, 0.01, 0.001], milestones=[24, 32, 38], num_updates=40
)
train.update(
    output_dir="output/paper_dota_v1.0",
    init_checkpoint="pretrained/re_resnet50.safetensors",  # from tools/convert_redet.py
    freeze_parts=2,
    epochs=40,
    warmup_iter=500,
    warmup_factor=1 / 3,
    clip_norm=35.0,
    eval_period=0,  # the test split has no labels
)
