"""A convolution with its bias and ReLU, for the small images and layers of RL."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pyrep.ops import _backend
from pyrep.ops._checks import check_float, check_like
from pyrep.ops._layer_op import LayerOp
from pyrep.ops._op import will_backward
from pyrep.ops._precision import autocast_input, cast

Pair = int | tuple[int, ...]

# Larger weights leave the cache, and fewer outputs do not repay copying the patches. oneDNN takes both.
_MOST_WEIGHTS, _FEWEST_OUTPUTS = 2**17, 17


def conv2d(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, stride: Pair = 1, padding: Pair = 0, relu: bool = False
) -> Tensor:
    """`F.conv2d` on [N, C, H, W], and then a ReLU if asked. It is quickest with both tensors channels last."""
    check_float("x", x, "NCHW")
    check_float("weight", weight, "OChw")
    x, like = autocast_input(x)
    if like is not x:
        weight, bias = cast(weight, like.dtype), cast(bias, like.dtype)
    check_like("weight", weight, "x", like, (weight.shape[0], x.shape[1], *weight.shape[2:]))
    if bias is not None:
        check_like("bias", bias, "x", like, weight.shape[:1])
    stride, padding = _pair("stride", stride, 1), _pair("padding", padding, 0)
    if any(not 0 < weight.shape[i + 2] <= x.shape[i + 2] + 2 * padding[i] for i in (0, 1)):
        raise ValueError(f"weight has a kernel of {list(weight.shape[2:])}, which does not fit {list(x.shape[2:])}")
    if not (
        _backend.has_layer_kernels(x) and 0 < weight.numel() <= _MOST_WEIGHTS and weight.shape[0] >= _FEWEST_OUTPUTS
    ):
        return reference(x, weight, bias, stride=stride, padding=padding, relu=relu)
    tensors = x.permute(0, 2, 3, 1), weight.permute(0, 2, 3, 1), bias
    keep = relu and (torch.compiler.is_exporting() or will_backward(tensors))
    return _op(tensors, stride, padding, relu, keep).permute(0, 3, 1, 2)


def reference(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, stride: Pair = 1, padding: Pair = 0, relu: bool = False
) -> Tensor:
    out = F.conv2d(x, weight.to(x.dtype), bias if bias is None else bias.to(x.dtype), stride, padding)
    return out.relu() if relu else out


def _pair(name: str, value: Any, least: int) -> tuple[int, ...]:
    pair = tuple(value) if isinstance(value, tuple | list) else (value, value)
    if len(pair) != 2 or not all(isinstance(each, int) and least <= each < 2**31 for each in pair):
        raise ValueError(f"{name} must be one or two integers of at least {least}, not {value!r}")
    return pair


class Conv2d(LayerOp):
    """Its tensors are channels last in shape too. With `keep`, forward notes which outputs the ReLU let through."""

    name = "conv2d"
    options_schema = "int[] stride, int[] padding, bool relu, bool keep"

    def reference(self, tensors: Any, *options: Any) -> Tensor:
        x, weight = (tensor.permute(0, 3, 1, 2) for tensor in tensors[:2])
        out = reference(x, weight, tensors[2], stride=options[0], padding=options[1], relu=options[2])
        return out.permute(0, 2, 3, 1)

    def allocate(self, tensors: Any, *options: Any) -> list[Tensor]:
        (x, weight, _), (stride, padding, _, keep) = tensors, options
        sides = [(x.shape[i + 1] + 2 * padding[i] - weight.shape[i + 1]) // stride[i] + 1 for i in (0, 1)]
        shape = x.shape[0], *sides, weight.shape[0]
        return [x.new_empty(shape), x.new_empty(shape, dtype=torch.bool)] if keep else [x.new_empty(shape)]

    def run_kernel(self, kernels: Any, arguments: Any, kept: Any, *options: Any) -> None:
        kernels.conv2d(*arguments, *options[:3], kept[0] if kept else None)


_op = Conv2d()
