"""Transformation laws under a 90-degree rotation, and the error of a function against them."""

import torch


def rotate_scalars(x):
    return x.rot90(1, (2, 3))


def rotate_fields(x):
    return rotate_scalars(x).unflatten(1, (-1, 8)).roll(2, 2).flatten(1, 2)


def rotate_vectors(vectors):
    x, y = rotate_scalars(vectors).unflatten(1, (-1, 2)).unbind(2)
    return torch.stack([y, -x], 2).flatten(1, 2)


def compute_equivariance_error(function, inputs, input_laws, output_law):
    """Return the maximum relative error of f(rotate(x)) against rotate(f(x)), over 3 rotations."""
    expected, max_error = function(*inputs), 0.0
    for _ in range(3):
        inputs = [law(x) for law, x in zip(input_laws, inputs, strict=True)]
        expected = output_law(expected)
        error = (function(*inputs) - expected).abs().max() / expected.abs().max()
        max_error = max(max_error, error.item())
    return max_error
