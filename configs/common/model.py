"""FRED with the R50 backbone. The other sizes change a few of these numbers."""

from detectron2.config import LazyCall as L

from fred.modeling import FRED, PointSetCriterion, PointSetHead, ReFPN, ReResNet, SoftLabelAssigner
from fred.modeling.losses import quality_focal_loss

model = L(FRED)(
    backbone=L(ReFPN)(
        bottom_up=L(ReResNet)(
            stem_fields=8,
            stem_kernel=7,
            stem_stride=2,
            stage_fields=[32, 64, 128, 256],
            stage_blocks=[3, 4, 6, 3],
            bottleneck=True,
            in_channels=3,  # the trainer sets this from the data
        ),
        fields=32,
        min_level=3,
        max_level=7,
        normed=True,
        output_kernel=3,
        output_relu=False,
        detail=False,  # for the head's second stage
    ),
    head=L(PointSetHead)(
        num_classes=15,  # the trainer sets this from the data
        fields="${..backbone.fields}",
        strides=[8, 16, 32, 64, 128],
        tower_depth=3,
        initial_kernel=3,
        num_points=9,
        vector_field="linear",
        invariance="align",
        normed="${..backbone.normed}",
        gated=True,
        headed=False,  # the trainer sets this from data.heading_classes
        roi_fields=0,  # the first of stage_fields gives a second stage, with backbone.detail
        roi_sides=[7, 5],
    ),
    criterion=L(PointSetCriterion)(
        assigner=L(SoftLabelAssigner)(
            candidates=24, octaves=1.5, best_ious=13, iou_weight=3.0, radius=3.0
        ),
        class_loss=quality_focal_loss,
        hard_fraction=0.07,
        giou_weights=(0.75, 0.5),
        spatial_weights=(0.0, 0.0),
        edge_weight=0.025,
        rectangle_weight=2.0,
        heading_weight=0.5,
        class_balance=0.5,
    ),
    pixel_mean=None,  # one for each channel; None is ImageNet's
    pixel_std=None,
    test_score_thresh=0.05,
    test_nms_thresh=0.3,
    test_voting=True,
)
