"""Under torchrun: two ranks, one with no objects, must equal one process with both images."""

import copy
import os

import torch
from detectron2.utils import comm
from model_helpers import build_test_model, make_training_input
from torch.nn.parallel import DistributedDataParallel

from fred.engine.distributed import join_torchrun_group
from fred.engine.refit import fit_roi_samples
from fred.layers import FieldBatchNorm, use_kernels

torch.manual_seed(0)
reference = build_test_model("nano", "model.criterion.hard_fraction=1.0")
distributed = copy.deepcopy(reference)
batch = [
    make_training_input((97, 97), [(20 + 14 * n, 20 + 13.3 * n, 22, 12, 31 * n) for n in range(5)]),
    make_training_input((97, 97), []),
]
sum(reference(batch).values()).backward()


def run_norm(inputs, kernels):
    """Map (2, N, 16, H, W) features and gradients to the norm's outputs and input gradients."""
    x = inputs[0].clone().requires_grad_()
    with use_kernels(kernels):
        y = FieldBatchNorm(2)(x, relu=True)
    return torch.stack([y, *torch.autograd.grad(y, x, inputs[1])])


norm_inputs = torch.randn(2, 2, 16, 5, 5) + torch.arange(2).view(2, 1, 1, 1)
expected_norm = run_norm(norm_inputs, kernels=False)

with join_torchrun_group(gpus=False):
    wrapped = DistributedDataParallel(distributed, broadcast_buffers=False)
    sum(wrapped([batch[comm.get_rank()]]).values()).backward()

    if os.environ.get("TRITON_INTERPRET") == "1":
        actual = run_norm(norm_inputs[:, comm.get_rank(), None], kernels=True)
        torch.testing.assert_close(actual, expected_norm[:, comm.get_rank(), None])

    model = build_test_model("nano", "model.backbone.detail=True", "model.head.roi_fields=4").eval()
    fit_roi_samples(model.head.roi, model.collect_roi_samples(batch[comm.get_rank()], 0, 128))
    first, second = comm.all_gather(model.head.roi.classifier.bias.tolist())
    assert first == second and any(first), "the ranks' second stages differ after refitting"

for name, actual in distributed.named_parameters():
    expected = reference.get_parameter(name)
    if actual.requires_grad:
        assert (actual.grad - expected.grad).norm() <= 0.01 * expected.grad.norm() + 1e-5, name
torch.testing.assert_close(distributed.state_dict(), reference.state_dict(), atol=1e-4, rtol=1e-3)
print("agrees")
