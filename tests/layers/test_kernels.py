"""The Triton kernels against the layers' PyTorch code: on a GPU, or in Triton's interpreter."""

import copy

import pytest
import torch
from helpers import ROOT, run_python
from torch.utils._python_dispatch import TorchDispatchMode

from fred.layers import FieldBatchNorm, Grid, align_orientation, sample_rows, use_kernels

pytest.importorskip("triton")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOLERANCES = {torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
DTYPES_AND_CHANNELS = [(torch.float32, 8), (torch.float32, 40), (torch.float16, 24)]
if DEVICE == "cuda":  # The interpreter is slow, and computes in NumPy, which has no bf16.
    DTYPES_AND_CHANNELS += [(torch.bfloat16, 64), (torch.bfloat16, 2048)]


class OperatorRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.namespaces = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.namespaces.add(func.namespace)
        return func(*args, **kwargs or {})


def compare_with_reference(function, *inputs):
    """Assert that the outputs and input gradients of `function` are the same with the kernels.

    The reference runs in fp32, on the same rounded inputs.
    """
    dtype, results = inputs[0].dtype, []
    for enabled in False, True:
        leaves = [(x if enabled else x.float()).clone().requires_grad_() for x in inputs]
        with use_kernels(enabled), OperatorRecorder() as recorder:
            output, *others = function(*leaves)
        assert ("fred" in recorder.namespaces) == enabled
        grad = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(dtype)
        output.backward(grad.to(output))
        results.append([output, *others, *(x.grad for x in leaves if x.grad is not None)])
    assert results[1][0].dtype == dtype and len(results[0]) > 1
    for expected, actual in zip(*results, strict=True):
        assert actual.shape == expected.shape
        assert (actual - expected).norm() <= TOLERANCES[dtype] * expected.norm()


@pytest.mark.parametrize(("dtype", "channels"), DTYPES_AND_CHANNELS)
def test_sampling_matches_the_reference(dtype, channels):
    maps = [torch.zeros(2, 1, *size, device=DEVICE) for size in ((5, 9), (3, 5))]
    grid, rows = Grid.from_maps(maps, [8, 16]), torch.randint(120, (11,), device=DEVICE)
    table = torch.randn(120, channels, device=DEVICE).to(dtype)
    offsets, gains = 3 * torch.randn(11, 9, 2, device=DEVICE), torch.rand(11, 9, device=DEVICE)
    compare_with_reference(
        lambda table, *rest: [sample_rows(table, grid, rows, *rest)], table, offsets, gains
    )


@pytest.mark.parametrize(("dtype", "channels"), DTYPES_AND_CHANNELS)
def test_alignment_matches_the_reference(dtype, channels):
    reference = torch.randn(37, 2, device=DEVICE)
    reference[:5] = torch.tensor([[1, 0], [0, 1], [-1, 0], [0, -1], [0, 0]])
    rows = torch.randn(channels, 37, device=DEVICE).to(dtype).T
    compare_with_reference(lambda *inputs: [align_orientation(*inputs)], rows, reference)


@pytest.mark.parametrize(("has_residual", "relu"), [(False, False), (False, True), (True, True)])
@pytest.mark.parametrize(("dtype", "channels"), DTYPES_AND_CHANNELS)
def test_norm_matches_the_reference(dtype, channels, has_residual, relu):
    initial = FieldBatchNorm(channels // 8).to(DEVICE)

    def normalize(x, weight, bias, residual=None):
        norm, parameters = copy.deepcopy(initial), {"weight": weight, "bias": bias}
        y = torch.func.functional_call(norm, parameters, (x, residual, relu))
        return y, norm.running_mean, norm.running_var

    x, residual = (1 + torch.randn(2, 2, channels, 13, 11, device=DEVICE)).to(dtype)
    weight, bias = torch.randn(2, channels // 8, device=DEVICE)
    compare_with_reference(normalize, x, weight, bias, *[residual] * has_residual)


@pytest.mark.skipif(DEVICE == "cuda", reason="its tensors are on the CPU")
def test_operators_satisfy_the_torch_library_contract():
    with use_kernels():
        ops = torch.ops.fred
    rows = torch.randn(6, 16, requires_grad=True)
    taps = torch.randint(6, (4, 3, 5), dtype=torch.int32), torch.rand(4, 3, 5, requires_grad=True)
    x = torch.randn(2, 16, 3, 3).contiguous(memory_format=torch.channels_last)
    sums, weight = ops.sum_field_moments(x), torch.ones(2)
    y, moments = ops.normalize_fields(x, None, sums, weight, weight, 1e-5, True)
    for operator, arguments in {
        ops.interpolate_rows: (rows, *taps),
        ops.roll_fields: (rows, torch.randn(6)),
        ops.sum_field_moments: (x,),
        ops.normalize_fields: (x, y, sums, weight, weight, 1e-5, True),
        ops.sum_field_gradients: (x, y, x, moments, True),
        ops.normalize_fields_backward: (x, y, x, moments, sums, weight, True, True),
    }.items():
        checks = "test_schema", "test_autograd_registration", "test_faketensor"
        torch.library.opcheck(operator.default, arguments, test_utils=checks)


@pytest.mark.slow
@pytest.mark.skipif(DEVICE == "cuda", reason="the other tests compile them")
def test_kernels_compile_for_an_h100(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    result = run_python(ROOT / "tests" / "compile_kernels.py")
    assert result.status == 0 and len(set(result.out.split())) == 7, result.out + result.err
