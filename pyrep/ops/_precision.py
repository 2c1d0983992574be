"""The dtypes that ops compute in, with and without autocast."""

from typing import Any

import torch
from torch import Tensor

from pyrep.ops._checks import check_storage


def accumulator(tensor: Tensor) -> torch.dtype:
    """The dtype of sums over this tensor, and of its losses."""
    return torch.float64 if tensor.dtype == torch.float64 else torch.float32


def widened(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == torch.float32 else tensor.to(accumulator(tensor))


def in_input_dtype(x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor, Tensor | None]:
    """A layer's tensors, as torch wants them. Even a `to` that changes nothing shows in a small call's time."""
    dtype = x.dtype
    if weight.dtype == dtype and (bias is None or bias.dtype == dtype):
        return x, weight, bias
    return x, weight.to(dtype), bias if bias is None else bias.to(dtype)


def autocast_dtype(lead: Any) -> torch.dtype | None:
    """What autocast gives matrix products on this tensor's device, or None if it is off."""
    if not torch._C._is_any_autocast_enabled() or not isinstance(lead, Tensor) or lead.is_meta:
        return None
    device = lead.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def cast(value: Any, dtype: torch.dtype) -> Any:
    """Casts as autocast does, which leaves float64 and anything but floating-point tensors alone."""
    eligible = isinstance(value, Tensor) and value.is_floating_point() and value.dtype != torch.float64
    if not eligible or value.dtype == dtype:
        return value
    check_storage("a tensor that autocast converts", value)
    return value.to(dtype)


def autocast_input(x: Tensor) -> tuple[Tensor, Tensor]:
    """A network's input under autocast, and a tensor of the dtype and device that its weights should then have.

    On the CPU they stay in float32, since the kernels round them as they pack them.
    """
    dtype = autocast_dtype(x)
    if dtype is None or x.dtype == torch.float64 or not x.is_floating_point():
        return x, x
    return cast(x, dtype), x.new_empty(0, dtype=torch.float32 if x.is_cpu else dtype)


def autocast_loss_inputs(*values: Any) -> tuple[Any, ...]:
    """Under autocast, mixed dtypes meet in float32. Equal ones stay, since kernels sum in float32 anyway."""
    if autocast_dtype(values[0]) is None:
        return values
    if all(value.dtype == values[0].dtype for value in values if isinstance(value, Tensor)):
        return values
    return tuple(cast(value, torch.float32) for value in values)
