"""The small matrix products of the CUDA edge network."""

import itertools

import pytest
import torch

from pyrep.ops import _backend
from pyrep.ops._products_cuda import multiply_into
from pyrep.ops.samples import TOLERANCE, relative_error
from tests.ops.conftest import GPU

on_cuda = pytest.mark.parametrize("backend", ["shim", "shim-cramped", GPU], indirect=True)


def laid_out(values, layout):
    """The same values, by rows, by columns, or with gaps and an odd address."""
    if layout == "gaps":
        return values.new_zeros(len(values), 2 * values.shape[1] + 1)[:, 1::2].copy_(values)
    return values.clone() if layout == "rows" else values.T.contiguous().T


@on_cuda
@pytest.mark.parametrize("sizes", [(1, 1, 1), (65, 17, 68), (3, 1100, 5), (130, 3, 7), (5, 0, 3)], ids=str)
def test_any_strides_and_start(sizes, backend):
    rows, terms, columns = sizes
    layouts = itertools.product(["rows", "columns", "gaps"], repeat=3)
    for index, layout in enumerate(layouts):
        dtype = backend.dtypes[index % 2 and index % 3]
        shapes = (rows, columns), (rows, terms), (terms, columns)
        values = [torch.randn(shape).to(backend.device, dtype) for shape in shapes]
        out, left, right = map(laid_out, values, layout)
        start = [None, out[0].clone(), values[0], out][index % 4]
        expected = left.double() @ right.double() + (0 if start is None else start.double())
        multiply_into(*_backend.kernels_for(out), out, left, right, start)
        assert relative_error(out, expected) <= TOLERANCE[dtype], (layout, dtype)


@on_cuda
@pytest.mark.parametrize("wrong", range(4))
def test_a_wrong_size_is_refused(wrong, backend):
    tensors = [torch.zeros(3, 4 if i == wrong else 3, device=backend.device) for i in range(4)]
    kernels, stream = _backend.kernels_for(tensors[0])
    with pytest.raises(ValueError, match="has the wrong size"):
        kernels.product(stream, *tensors, None)
