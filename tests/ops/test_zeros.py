"""The products that skip zeros. With small integers every sum is exact, so they must equal the reference."""

import pytest
import torch

from pyrep import ops
from pyrep.ops.samples import Sample


def integers(*shape, filled=1.0):
    return torch.randint(-2, 3, shape).float() * (torch.rand(shape) < filled)


def scattered(rows, inputs):
    return integers(rows, inputs, filled=0.2)


def shared(rows, inputs):
    """Runs of rows that differ in scale and in a few values, with empty rows among them."""
    x = integers(rows, inputs, filled=0.3)[torch.arange(rows) // 37] * torch.randint(1, 3, (rows, 1))
    return (x + integers(rows, inputs, filled=0.005)) * (torch.rand(rows, 1) < 0.9)


patterns = pytest.mark.parametrize("pattern", [scattered, shared])


def network(pattern, rows, inputs, width, outputs):
    """Most of its inputs are zero, and so are most activations and their gradients."""

    def call(module, x, w1, b1, w2):
        return module.mlp(x, [ops.Layer(w1, b1, activation="relu"), ops.Layer(w2)])

    bias = torch.full((width,), 0.5 - round((inputs / 2) ** 0.5))
    return Sample(call, [pattern(rows, inputs), integers(width, inputs), bias, integers(outputs, width)])


def assert_exact(sample):
    for actual, expected in zip(sample.results(), sample.expected(), strict=True):
        torch.testing.assert_close(actual.double(), expected, rtol=0, atol=0, equal_nan=True)


@patterns
@pytest.mark.parametrize(
    "sizes",
    [(97, 130, 201, 115), (41, 33, 129, 57), (200, 120, 1100, 3), (96, 1500, 120, 2), (66, 1400, 400, 1)],
    ids=["ragged", "smallest", "too many rows for one set of masks", "too deep for one", "a layer at a time"],
)
def test_networks(pattern, sizes, backend):
    assert_exact(network(pattern, *sizes).to(torch.float32, backend.device))


@patterns
@pytest.mark.parametrize("width", range(29, 220, 7))
def test_every_length_of_run(pattern, width, backend):
    assert_exact(network(pattern, 42, 24, width, 1).to(torch.float32, backend.device))


def test_more_values_in_a_row_than_a_group_can_hold(backend):
    sample = network(shared, 66, 3300, 60, 2)
    sample.tensors[0][:6] = 1
    assert_exact(sample.to(torch.float32, backend.device))


def test_a_padded_convolution(backend):
    def call(module, *tensors):
        return module.conv2d(*tensors, padding=1, relu=True)

    sample = Sample(call, [integers(30, 23, 4, 5), integers(40, 23, 3, 3), torch.full((40,), -30.5)])
    assert sample.to(torch.float32, backend.device).excess() <= 1  # not exact, since forward may be Winograd's


@patterns
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("place", [(0, 0), (-1, -1)], ids=["first", "last"])
@pytest.mark.parametrize("tensor", [0, 1, 3], ids=["x", "w1", "w2"])
def test_zero_times_what_is_not_finite_is_still_nan(pattern, tensor, place, value, backend):
    sample = network(pattern, 50, 130, 201, 115)
    sample.tensors[tensor][place] = value
    assert_exact(sample.to(torch.float32, backend.device))


def assert_rounded_once(pattern, rows, inputs, width, backend, spoil=lambda x, weight: None):
    """One layer in bfloat16, whose products take values in pairs. Its output's gradient has the pattern too."""
    x, weight, grad = pattern(rows, inputs), integers(width, inputs), pattern(rows, width)
    spoil(x, weight)
    exact = x @ weight.T, grad @ weight, grad.T @ x
    leaves = [tensor.to(backend.device, torch.bfloat16).requires_grad_() for tensor in (x, weight)]
    out = ops.mlp(leaves[0], [ops.Layer(leaves[1])])
    results = [tensor.cpu() for tensor in (out, *torch.autograd.grad(out, leaves, grad.to(out)))]
    torch.testing.assert_close(results, [tensor.bfloat16() for tensor in exact], rtol=0, atol=0, equal_nan=True)


def lone_values(rows, inputs):
    """So that a term is often needed for only one value of one pair."""
    return integers(rows, inputs, filled=0.02)


@pytest.mark.parametrize("pattern", [lone_values, shared])
@pytest.mark.parametrize("sizes", [(193, 131, 201), (96, 1501, 120), (96, 120, 1501)], ids=str)
def test_pairs_of_bfloat16(pattern, sizes, backend):
    assert_rounded_once(pattern, *sizes, backend)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("place", [(0, 0), (1, 1), (-1, -1)], ids=["low half", "high half", "last"])
@pytest.mark.parametrize("tensor", [0, 1], ids=["x", "weight"])
def test_a_pair_of_zeros_times_what_is_not_finite_is_still_nan(tensor, place, value, backend):
    assert_rounded_once(lone_values, 193, 131, 201, backend, lambda *tensors: tensors[tensor][place].fill_(value))
