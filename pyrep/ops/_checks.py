"""Argument checks whose errors name the argument."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.compiler import is_compiling

from pyrep.ops._backend import native

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def check_dense(name: str, tensor: Tensor) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise TypeError(f"{name} must be a dense tensor, not {'nested' if tensor.is_nested else tensor.layout}")
    check_storage(name, tensor)


def check_storage(name: str, tensor: Tensor) -> None:
    """torch's own ops would read past its end."""
    if not is_compiling() and native.has_lost_storage(tensor):
        raise ValueError(f"{name} has no memory behind it: was its storage freed?")


def check_float(name: str, tensor: Tensor, dims: str | None = None) -> None:
    """`dims` names the dimensions, one letter each."""
    check_dense(name, tensor)
    if tensor.dtype not in FLOATS:
        raise TypeError(f"{name} must be float32, bfloat16, float16 or float64, not {tensor.dtype}")
    if dims is not None and tensor.dim() != len(dims):
        raise ValueError(f"{name} must have shape [{', '.join(dims)}], not {list(tensor.shape)}")


def check_device(name: str, tensor: Tensor, lead_name: str, lead: Tensor) -> None:
    check_dense(name, tensor)
    if tensor.device != lead.device:
        raise ValueError(f"{name} is on {tensor.device}, but {lead_name} is on {lead.device}")


def check_like(name: str, tensor: Tensor, lead_name: str, lead: Tensor, shape: Sequence[int]) -> None:
    """Checks for `shape`, and for the dtype and device of `lead`."""
    check_device(name, tensor, lead_name, lead)
    if tensor.dtype != lead.dtype:
        raise TypeError(f"{name} is {tensor.dtype}, but {lead_name} is {lead.dtype}")
    if tensor.shape != shape:
        raise ValueError(f"{name} must have shape {list(shape)}, not {list(tensor.shape)}")


def check_exact(
    name: str, tensor: Tensor, lead_name: str, lead: Tensor, dtype: torch.dtype, shape: Sequence[int | str]
) -> None:
    """Checks for the device of `lead`, a dtype, and a shape in which names stand for any size."""
    check_device(name, tensor, lead_name, lead)
    if tensor.dtype != dtype:
        raise TypeError(f"{name} must be {dtype}, not {tensor.dtype}")
    if tensor.dim() != len(shape) or any(
        not isinstance(wanted, str) and wanted != size for wanted, size in zip(shape, tensor.shape, strict=True)
    ):
        raise ValueError(f"{name} must have shape [{', '.join(map(str, shape))}], not {list(tensor.shape)}")


def check_choice(name: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")


def check_number(name: str, value: float, *, at_least: float = -float("inf")) -> float:
    if not isinstance(value, (float, int, torch.SymFloat)):
        if isinstance(value, Tensor) or not hasattr(value, "__float__"):  # a tensor would lose its gradient
            raise TypeError(f"{name} must be a number, not {type(value).__name__}")
        value = float(value)
    if not value >= at_least:
        raise ValueError(f"{name} must be at least {at_least}, not {value}")
    return value
