"""Loads the binary, and picks the kernels for a device."""

import importlib
import os
from typing import Any

import torch  # before the binary, so that both use torch's OpenMP threads

try:
    native: Any = importlib.import_module("pyrep._native")
except ImportError as error:
    raise ImportError(
        f"pyrep's compiled module is missing or broken ({error}). Build it with `pip install .` in a clone."
    ) from error

INSTRUCTION_SETS = {kernels.name: kernels for kernels in native.cpu}
"""The CPU kernels that this machine can run, slowest first."""

_chosen = os.environ.get("PYREP_ISA") or native.cpu[-1].name
if _chosen not in INSTRUCTION_SETS:
    raise ImportError(f"PYREP_ISA is {_chosen!r}, but this CPU runs only: {', '.join(INSTRUCTION_SETS)}")
cpu = INSTRUCTION_SETS[_chosen]


def has_kernel(tensor: torch.Tensor) -> bool:
    """Whether an op on this tensor is native. Otherwise its reference runs."""
    if tensor.is_cuda:
        return tensor.dtype != torch.float64 and torch.version.hip is None
    return tensor.is_cpu or tensor.is_meta


def has_layer_kernels(tensor: torch.Tensor) -> bool:
    """Whether a single convolution or linear layer is native. On a GPU it is cuDNN's or cuBLAS's."""
    return tensor.is_cpu


def kernels_for(tensor: torch.Tensor) -> tuple[Any, int]:
    """The kernels for a tensor's device, and their first argument: a thread count or a stream."""
    if not tensor.is_cuda:
        return cpu, torch.get_num_threads()
    if native.cuda is None:
        raise RuntimeError(
            "pyrep got a CUDA tensor, but was built without its CUDA kernels. "
            "Put nvcc on PATH, and run `PYREP_CUDA=ON pip install .` in a clone."
        )
    return native.cuda, torch._C._cuda_getCurrentRawStream(tensor.get_device())
