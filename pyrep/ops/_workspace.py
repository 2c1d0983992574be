"""Scratch memory for the CPU's kernels: packed weights and keys, tiles, and each thread's gradients.

Each calling thread keeps its block between calls, as cuBLAS does. Faulting in a fresh one can take longer than the
kernel that uses it.
"""

import threading

import torch
from torch import Tensor

KEPT_BYTES = 128 * 2**20

_local = threading.local()


def workspace(size: int) -> Tensor:
    block: Tensor | None = getattr(_local, "block", None)
    if block is None or block.numel() < size:
        block = torch.empty(size, dtype=torch.uint8, device="cpu")
        _local.block = block if size <= KEPT_BYTES else None
    return block


def release() -> None:
    _local.block = None
