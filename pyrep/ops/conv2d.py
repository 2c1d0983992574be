"""A convolution with its bias and ReLU, for the small images and layers of RL."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pyrep.ops import _backend
from pyrep.ops._checks import check_float, check_like
from pyrep.ops._layer_op import LayerOp
from pyrep.ops._op import will_backward
from pyrep.ops._plans import planned
from pyrep.ops._precision import autocast_input, cast
from pyrep.ops._shortcuts import by_shortcut

Pair = int | tuple[int, ...]

# Larger weights leave the cache, and fewer output pixels do not repay packing them. oneDNN takes both.
_MOST_WEIGHTS, _MOST_WEIGHTS_PER_PIXEL = 2**18, 2048
# Packing this many takes less time than oneDNN takes to start.
_FEW_WEIGHTS = 2**15
# So few output channels leave the matrix tile one vector wide.
_FEW_OUTPUTS = 8
# With fewer products for each input value, a copy to channels last would take much of the time.
_FEW_PRODUCTS = 256
# With fewer products in all, each extra torch op costs more than the best layout gains.
_TINY_PRODUCTS = 2**17


def conv2d(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, stride: Pair = 1, padding: Pair = 0, relu: bool = False
) -> Tensor:
    """`F.conv2d` on [N, C, H, W], and then a ReLU if asked. It is quickest with both tensors channels last."""
    return by_shortcut(_conv2d, x, weight, bias, stride, padding, relu)


def _conv2d(x: Tensor, weight: Tensor, bias: Tensor | None, stride: Pair, padding: Pair, relu: bool) -> Tensor:
    x, like = autocast_input(x)
    if like is not x:
        weight, bias = cast(weight, like.dtype), cast(bias, like.dtype)
    stride, padding, suits, is_light, is_product, is_narrow = planned(_plan, x, like, weight, bias, stride, padding)
    if not (suits and _backend.has_layer_kernels(x)) or (is_narrow and not x.is_contiguous()):
        out = reference(x, weight, bias, stride=stride, padding=padding)
        return out.relu_() if relu else out
    if is_product and x.is_contiguous():
        return _mix_planes(x, weight, bias, relu)
    planar, planar_weight = is_light and x.is_contiguous(), weight.is_contiguous()
    tensors = x if planar else x.permute(0, 2, 3, 1), weight if planar_weight else weight.permute(0, 2, 3, 1), bias
    keep = relu and (torch.compiler.is_exporting() or will_backward(tensors))
    return _op(tensors, stride, padding, relu, planar, planar_weight, keep).permute(0, 3, 1, 2)


def gradients(
    grad: Tensor, x: Tensor, weight: Tensor, stride: Any, padding: Any, *, wants_x: bool
) -> tuple[Any, Tensor]:
    """Those of x and the weight, with no ReLU, for a backward pass of one's own. All are best channels last."""
    plan = planned(_plan, x, x, weight, None, stride, padding)
    if plan.is_narrow or not (plan.suits and _backend.has_layer_kernels(x)):
        geometry = plan.stride, plan.padding, (1, 1), False, (0, 0), 1
        return torch.ops.aten.convolution_backward(grad, x, weight, None, *geometry, (wants_x, True, False))[:2]
    grad, x, weight = (tensor.permute(0, 2, 3, 1) for tensor in (grad, x, weight))
    options = plan.stride, plan.padding, False, False, False, False
    grads = _op.registered_backward(grad, [x, weight, None], [], [wants_x, True, False], *options)
    return grads[0].permute(0, 3, 1, 2) if wants_x else None, grads[-1].permute(0, 3, 1, 2)


def _mix_planes(x: Tensor, weight: Tensor, bias: Tensor | None, relu: bool) -> Tensor:
    weights, planes = weight.flatten(1).expand(x.shape[0], -1, -1), x.flatten(2)
    out = weights.bmm(planes) if bias is None else bias[:, None].baddbmm(weights, planes)
    return (out.relu_() if relu else out).unflatten(2, x.shape[2:])


class _Plan(NamedTuple):
    stride: Pair
    padding: Pair
    suits: bool
    """Whether the kernel does."""
    is_light: bool = False
    """Whether it should read a contiguous input as it is."""
    is_product: bool = False
    """Whether a contiguous input is best taken as one matrix for each image."""
    is_narrow: bool = False
    """Whether oneDNN is quicker for an input that is channels last already."""


def _plan(x: Tensor, like: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any) -> _Plan:
    """Checks the arguments."""
    check_float("x", x, "NCHW")
    check_float("weight", weight, "OChw")
    check_like("weight", weight, "x", like, (weight.shape[0], x.shape[1], *weight.shape[2:]))
    if bias is not None:
        check_like("bias", bias, "x", like, weight.shape[:1])
    stride, padding = _pair("stride", stride, 1), _pair("padding", padding, 0)
    if any(not 0 < weight.shape[i + 2] <= x.shape[i + 2] + 2 * padding[i] for i in (0, 1)):
        raise ValueError(f"weight has a kernel of {list(weight.shape[2:])}, which does not fit {list(x.shape[2:])}")
    weights = weight.numel()
    if torch.compiler.is_compiling():  # one program may serve every size of image
        return _Plan(stride, padding, 0 < weights <= _MOST_WEIGHTS)
    pixels = x.shape[0] * math.prod(_output_sides(x.shape[2:], weight.shape[2:], stride, padding))
    suits = 0 < weights <= min(_MOST_WEIGHTS, max(_FEW_WEIGHTS, _MOST_WEIGHTS_PER_PIXEL * pixels))
    if weights * pixels < _TINY_PRODUCTS:
        return _Plan(stride, padding, suits, is_light=True)
    is_light = x.shape[1] > 1 and x.dtype != torch.bfloat16 and weights * pixels < _FEW_PRODUCTS * x.numel()
    is_pointwise = (*weight.shape[2:], *stride, *padding) == (1, 1, 1, 1, 0, 0)
    # Each image then has its own gradient of the weight, which should be no larger than the image.
    is_product = is_pointwise and x.dtype == torch.float32 and weight.shape[0] < x.shape[2] * x.shape[3]
    is_narrow = x.dtype == torch.float32 and weight.shape[0] <= _FEW_OUTPUTS <= x.shape[1] and not is_pointwise
    return _Plan(stride, padding, suits, is_light, is_product, is_narrow)


def _output_sides(sides: Any, kernel: Any, stride: Any, padding: Any) -> list[int]:
    return [(sides[i] + 2 * padding[i] - kernel[i]) // stride[i] + 1 for i in (0, 1)]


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
    """Its tensors are channels last in shape too, but for a `planar` input or a `planar_weight`.

    With `keep`, forward notes which outputs the ReLU let through.
    """

    name = "conv2d"
    options_schema = "int[] stride, int[] padding, bool relu, bool planar, bool planar_weight, bool keep"

    def reference(self, tensors: Any, *options: Any) -> Tensor:
        x, weight = (tensors[i] if options[3 + i] else tensors[i].permute(0, 3, 1, 2) for i in (0, 1))
        out = reference(x, weight, tensors[2], stride=options[0], padding=options[1], relu=options[2])
        return out.permute(0, 2, 3, 1)

    def allocate(self, tensors: Any, *options: Any) -> list[Tensor]:
        (x, weight, _), (stride, padding, _, planar, planar_weight, keep) = tensors, options
        sides = _output_sides(x.shape[2 if planar else 1 :], weight.shape[2 if planar_weight else 1 :], stride, padding)
        shape = x.shape[0], *sides, weight.shape[0]
        return [x.new_empty(*shape), x.new_empty(*shape, dtype=torch.bool)] if keep else [x.new_empty(*shape)]

    def saved_work(self, tensors: Any, *options: Any) -> int:
        (x, weight, _), (stride, _, _, _, planar_weight, _) = tensors, options
        pixels = x.numel() // (weight.shape[1 if planar_weight else 3] * stride[0] * stride[1])
        return 2 * pixels * weight.numel()

    def run_kernel(self, kernels: Any, arguments: Any, kept: Any, *options: Any) -> None:
        kernels.conv2d(*arguments, *options[:5], kept[0] if kept else None)


_op = Conv2d()
