"""Matrix products on CUDA: small ones in csrc/cuda/product.cu, since cuBLAS takes longer to start than they to run."""

from typing import Any

import torch
from torch import Tensor

from pyrep.ops._backend import native

MOST_PRODUCTS = 2**29
"""Past this many multiplications, in whole tiles, cuBLAS's higher rate repays its start."""

# With few tiles, the terms are split among enough blocks to fill a GPU.
_BLOCKS, _MOST_SPLITS, _FEWEST_TERMS = 256, 64, 64
_TILE: int = native.PRODUCT_TILE


def multiply_into(kernels: Any, stream: int, out: Tensor, left: Tensor, right: Tensor, start: Tensor | None) -> None:
    """`out = start + left @ right`, for any strides. `start` may be a row, or `out` itself."""
    (rows, columns), terms = out.shape, left.shape[1]
    tiles = -(-rows // _TILE) * -(-columns // _TILE)
    if not 0 < tiles * _TILE**2 * terms <= MOST_PRODUCTS:
        torch.mm(left, right, out=out) if start is None else torch.addmm(start, left, right, out=out)
        return
    splits = min(_BLOCKS // tiles, terms // _FEWEST_TERMS, _MOST_SPLITS)
    partials = out.new_empty(splits, rows, columns, dtype=torch.float32) if splits > 1 else None
    kernels.product(stream, out, left, right, start, partials)
