import copy
import warnings

import pytest
import torch
import torch.nn.functional as F

import fred.layers  # noqa: F401  # It makes escnn importable without lie_learn.

# isort: split
from equivariance_helpers import (
    compute_equivariance_error,
    rotate_fields,
    rotate_scalars,
    rotate_vectors,
)
from escnn import gspaces
from escnn import nn as enn
from torchvision.ops import deform_conv2d

from fred.layers import (
    EquivariantDeformConv,
    FieldBatchNorm,
    Grid,
    InvariantDeformConv,
    SteerableConv,
    VectorField,
    align_orientation,
    fold_filters,
    get_steerable_basis,
    sample_rows,
    to_rows,
)

SPACE = gspaces.rot2dOnR2(8)


def rows_to_map(rows, like):
    return rows.flatten(1).unflatten(0, (len(like), *like.shape[2:])).permute(0, 3, 1, 2)


def apply_deformable(layer, features, vectors):
    table, offsets = to_rows([features]), to_rows([vectors]).unflatten(1, (-1, 2))
    if isinstance(layer, InvariantDeformConv):
        table = layer.make_invariant(table, offsets)
    return rows_to_map(
        layer(table, Grid.from_maps([features], [1]), torch.arange(len(table)), offsets), features
    )


def randomize_layer(layer):
    for tensor in [
        *layer.parameters(),
        *(b for name, b in layer.named_buffers() if "running" in name),
    ]:
        if tensor.ndim == 1:
            tensor.data.uniform_(0.5, 1.5)
        elif not tensor.any():
            tensor.data.normal_(0, 0.2)
    return layer


def make_field_type(count):
    return enn.FieldType(SPACE, [SPACE.regular_repr] * count)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize(
    ("kernel", "stride", "norms"), [(1, 1, 0), (1, 2, 1), (3, 1, 1), (3, 2, 0), (7, 2, 1)]
)
def test_convolution_is_equivariant(kernel, stride, norms, training):
    scalar = kernel == 7
    layer = SteerableConv(3, 2, kernel, stride=stride, scalar_input=scalar, norms=norms, relu=True)
    x = torch.randn(2, 3 if scalar else 24, 9, 13)
    law = rotate_scalars if scalar else rotate_fields
    assert (
        compute_equivariance_error(
            randomize_layer(layer).train(training), [x], [law], rotate_fields
        )
        < 1e-5
    )


@pytest.mark.parametrize(
    ("layer", "size"),
    [
        (lambda: torch.nn.Conv2d(16, 16, 3, padding=1), 9),
        (lambda: randomize_layer(torch.nn.BatchNorm2d(16)), 9),
        (lambda: SteerableConv(2, 2, 3, stride=2), 8),  # an even size
    ],
)
def test_a_layer_that_is_not_equivariant_fails_the_check(layer, size):
    assert (
        compute_equivariance_error(
            layer(), [torch.randn(2, 16, size, size)], [rotate_fields], rotate_fields
        )
        > 0.1
    )


@pytest.mark.parametrize("training", [True, False])
def test_norm_is_equivariant(training):
    layer = randomize_layer(FieldBatchNorm(2)).train(training)
    x = torch.randn(2, 16, 5, 7) + torch.randn(16, 1, 1)
    assert compute_equivariance_error(layer, [x], [rotate_fields], rotate_fields) < 1e-5


@pytest.mark.parametrize("form", ["linear", "argmax"])
def test_vector_field_is_equivariant(form):
    layer = randomize_layer(VectorField(2, 9, form))
    function = lambda x: rows_to_map(layer(to_rows([x])), x)  # noqa: E731
    assert (
        compute_equivariance_error(
            function, [torch.randn(2, 16, 5, 7)], [rotate_fields], rotate_vectors
        )
        < 1e-5
    )


def test_equation_5_is_the_largest_response_along_its_orientation():
    layer, x = VectorField(2, 1, "argmax"), torch.randn(1, 16, 4, 4)
    length, orientation = to_rows([layer.project(x)]).max(1)
    expected = torch.view_as_real(length * torch.exp(-1j * orientation * torch.pi / 4))
    assert torch.allclose(layer(to_rows([x]))[:, 0], expected, atol=1e-5)


@pytest.mark.parametrize("steps", range(1, 8))
def test_alignment_is_invariant_to_multiples_of_45_degrees(steps):
    rows, reference = torch.randn(50, 16), torch.randn(50, 2)
    rotated = torch.view_as_real(
        torch.view_as_complex(reference) * torch.exp(torch.tensor(-1j * steps * torch.pi / 4))
    )
    rolled = rows.view(50, 2, 8).roll(steps, 2).flatten(1)
    assert torch.allclose(
        align_orientation(rolled, rotated), align_orientation(rows, reference), atol=1e-4
    )


@pytest.mark.parametrize(
    ("layer_class", "law"),
    [(EquivariantDeformConv, rotate_fields), (InvariantDeformConv, rotate_scalars)],
)
def test_deformable_layers_follow_their_transformation_laws(layer_class, law):
    layer = randomize_layer(layer_class(2, 9))
    inputs = [torch.randn(2, 16, 6, 9), 2 * torch.randn(2, 18, 6, 9)]
    assert (
        compute_equivariance_error(
            lambda *x: apply_deformable(layer, *x), inputs, [rotate_fields, rotate_vectors], law
        )
        < 1e-4
    )


def test_deformable_layers_match_torchvision():
    x, vectors = torch.randn(2, 16, 6, 9), 2 * torch.randn(2, 18, 6, 9)
    base = torch.cartesian_prod(torch.arange(-1, 2), torch.arange(-1, 2)).view(1, 18, 1, 1)
    # torchvision's offsets have y first, and are relative to a 3 x 3 grid.
    offsets = vectors.unflatten(1, (9, 2)).flip(2).flatten(1, 2) - base

    shared = EquivariantDeformConv(2, 9)
    weight = torch.einsum("oik,gh->ogihk", shared.weight, torch.eye(8)).reshape(16, 16, 3, 3)
    assert torch.allclose(
        apply_deformable(shared, x, vectors),
        deform_conv2d(x, offsets, weight, padding=1),
        atol=1e-4,
    )

    invariant = randomize_layer(InvariantDeformConv(2, 9))
    aligned = invariant.make_invariant(to_rows([x]), to_rows([vectors]).unflatten(1, (9, 2)))
    mask = rows_to_map(invariant.modulation(aligned).sigmoid(), x)
    weight = invariant.weight.transpose(1, 2).reshape(16, 16, 3, 3)
    expected = deform_conv2d(rows_to_map(aligned, x), offsets, weight, padding=1, mask=mask)
    assert torch.allclose(apply_deformable(invariant, x, vectors), expected, atol=1e-4)


def test_eager_and_compiled_sampling_stay_within_level_and_image(monkeypatch):
    maps = [torch.randn(2, 4, 5, 9), torch.randn(2, 4, 3, 5)]
    offsets = [3 * torch.randn(2, 6, *level.shape[2:]) for level in maps]

    def sample(maps, offsets):
        table = to_rows(maps)
        grid = Grid.from_maps(maps, [8, 16][: len(maps)])
        return sample_rows(
            table, grid, torch.arange(len(table)), to_rows(offsets).unflatten(1, (3, 2))
        )

    per_level = [
        sample([m[n : n + 1]], [o[n : n + 1]])
        for n in range(2)
        for m, o in zip(maps, offsets, strict=True)
    ]
    assert torch.allclose(sample(maps, offsets), torch.cat(per_level), atol=1e-6)
    monkeypatch.setattr(torch.compiler, "is_compiling", lambda: True)
    assert torch.allclose(sample(maps, offsets), torch.cat(per_level), atol=1e-5)


@pytest.mark.parametrize("kernel", [1, 3, 7])
def test_convolution_matches_escnn(kernel):
    scalar = kernel == 7
    source = enn.FieldType(SPACE, [SPACE.trivial_repr] * 3) if scalar else make_field_type(3)
    with warnings.catch_warnings(action="ignore"):
        reference = enn.R2Conv(
            source,
            make_field_type(2),
            kernel,
            padding=kernel // 2,
            frequencies_cutoff=lambda r: 3 * r,
        )
    layer = SteerableConv(3, 2, kernel, scalar_input=scalar)
    first_pair = reference.weights.new_zeros(
        layer.basis.shape[0], reference.weights.numel()
    ).fill_diagonal_(1)
    norms = torch.stack([reference.basisexpansion(unit).norm() for unit in first_pair])
    layer.coefficients.data = reference.weights.view(2, 3, -1).detach() * norms / 8**0.5
    x = torch.randn(2, source.size, 9, 9)
    assert torch.allclose(layer(x), reference(source(x)).tensor, atol=1e-4)


def test_norm_matches_escnn_with_its_gradients_and_statistics():
    layer, reference = FieldBatchNorm(2), enn.InnerBatchNorm(make_field_type(2))
    x = (torch.randn(4, 16, 15, 17) * 2 + torch.randn(16, 1, 1)).requires_grad_()
    upstream = torch.randn_like(x)
    for training in (True, False):
        a, b = layer.train(training)(x), reference.train(training)(make_field_type(2)(x)).tensor
        assert torch.allclose(a, b, atol=1e-3)
        gradients = [
            torch.autograd.grad(y, [x, *module.parameters()], upstream)
            for y, module in ((a, layer), (b, reference))
        ]
        for actual, expected in zip(*gradients, strict=True):
            assert torch.allclose(actual, expected, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("kernel", "count", "checksum"), [(1, 8, -3.5360), (3, 64, 23.2672), (7, 40, 0.6631)]
)
def test_the_basis_is_pinned(kernel, count, checksum):
    """Saved coefficients depend on the basis and on the order of its filters."""
    basis = get_steerable_basis(kernel, kernel == 7).double()
    assert len(basis) == count
    probe = (torch.arange(basis.numel(), dtype=torch.float64) ** 2 * 0.37).sin()
    assert (basis.flatten() @ probe).item() == pytest.approx(checksum, abs=1e-3)


@pytest.mark.slow
def test_the_compiled_norm_agrees_in_bf16():
    eager = randomize_layer(FieldBatchNorm(2))
    compiled = copy.deepcopy(eager)
    compiled.compile(fullgraph=True, backend="aot_eager")
    x = (torch.randn(2, 16, 9, 9) + 3).bfloat16().requires_grad_()
    upstream, results = torch.randn_like(x), []
    for layer in (eager, compiled):
        y = layer(x)
        results.append(
            [y, layer.running_var, *torch.autograd.grad(y, [x, *layer.parameters()], upstream)]
        )
    torch.testing.assert_close(*results, atol=0.02, rtol=0.02)


def test_folding_keeps_each_levels_norm():
    layer = torch.nn.ModuleList([randomize_layer(SteerableConv(2, 2, 3, norms=2))]).eval()
    folded, x = fold_filters(layer), torch.randn(1, 16, 5, 5)
    for level, norm in enumerate(layer[0].norms):
        expected = norm(F.conv2d(x, layer[0]._expand_filters(layer[0].coefficients), padding=1))
        assert torch.allclose(folded[0](x, level), expected, atol=1e-4)
