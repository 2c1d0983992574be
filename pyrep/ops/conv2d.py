"""A convolution with its bias and ReLU, for the small images and layers of RL."""

import math
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pyrep.ops import _backend
from pyrep.ops._checks import check_float, check_like
from pyrep.ops._layer_op import LayerOp
from pyrep.ops._mirrored_conv import mirrored_conv, mirrored_gradients
from pyrep.ops._op import will_backward
from pyrep.ops._plans import planned
from pyrep.ops._precision import autocast_input, cast
from pyrep.ops._shortcuts import by_shortcut

Pair = int | tuple[int, ...]

# Each thread sums a gradient of its own. Weights that leave the cache repay that only over several images.
_CACHED_WEIGHTS, _MOST_WEIGHTS, _IMAGES_PER_THREAD = 2**18, 2**20, 4
# So few output channels leave the matrix tile one vector wide.
_FEW_OUTPUTS = 8
# With fewer products in all, each extra torch op costs more than the best route gains.
_TINY_PRODUCTS = 2**19


def conv2d(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, stride: Pair = 1, padding: Pair = 0, relu: bool = False
) -> Tensor:
    """`F.conv2d` on [N, C, H, W], and then a ReLU if asked. It is quickest with both tensors channels last."""
    return by_shortcut(_conv2d, x, weight, bias, stride, padding, relu)


def _conv2d(x: Tensor, weight: Tensor, bias: Tensor | None, stride: Pair, padding: Pair, relu: bool) -> Tensor:
    x, like = autocast_input(x)
    if like is not x:
        weight, bias = cast(weight, like.dtype), cast(bias, like.dtype)
    plan = planned(_plan, x, like, weight, bias, stride, padding)
    stride, padding, route = plan.stride, plan.padding, _route(plan, x, x.is_contiguous())
    if route == "torch" or (plan.is_bare and will_backward((x, weight, bias))):
        out = reference(x, weight, bias, stride=stride, padding=padding)
    elif route == "mirrored":
        out = mirrored_conv(x, weight, padding)
        out = out if bias is None else out + bias[:, None, None]
    elif route == "product":
        weights, planes = weight.flatten(1).expand(x.shape[0], -1, -1), x.flatten(2)
        out = weights.bmm(planes) if bias is None else bias[:, None].baddbmm(weights, planes)
        return (out.relu_() if relu else out).unflatten(2, x.shape[2:])
    else:
        return _run_kernel(x, weight, bias, stride, padding, relu, route == "planes")
    return out.relu_() if relu else out


def _run_kernel(
    x: Tensor, weight: Tensor, bias: Tensor | None, stride: Pair, padding: Pair, relu: bool, planar: bool
) -> Tensor:
    planar_weight = weight.is_contiguous()
    tensors = x if planar else x.permute(0, 2, 3, 1), weight if planar_weight else weight.permute(0, 2, 3, 1), bias
    keep = relu and (torch.compiler.is_exporting() or will_backward(tensors))
    return _op(tensors, stride, padding, relu, planar, planar_weight, keep).permute(0, 3, 1, 2)


def gradients(
    grad: Tensor, x: Tensor, weight: Tensor, stride: Any, padding: Any, *, wants_x: bool
) -> tuple[Any, Tensor]:
    """Those of x and the weight, with no ReLU, for a backward pass of one's own. All are best channels last."""
    plan = planned(_plan, x, x, weight, None, stride, padding)
    route = _route(plan, x, False)
    if route == "mirrored":
        return mirrored_gradients(grad, x, weight, plan.padding, wants_x)
    if route == "torch":
        geometry = plan.stride, plan.padding, (1, 1), False, (0, 0), 1
        return torch.ops.aten.convolution_backward(grad, x, weight, None, *geometry, (wants_x, True, False))[:2]
    grad, x, weight = (tensor.permute(0, 2, 3, 1) for tensor in (grad, x, weight))
    options = plan.stride, plan.padding, False, False, False, False
    grads = _op.registered_backward(grad, [x, weight, None], [], [wants_x, True, False], *options)
    return grads[0].permute(0, 3, 1, 2) if wants_x else None, grads[-1].permute(0, 3, 1, 2)


_Route = Literal["pixels", "planes", "mirrored", "product", "torch"]
"""The kernel, on an input that is channels last or contiguous; its transpose; a matrix per image; or `F.conv2d`."""


class _Plan(NamedTuple):
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    routes: tuple[_Route, _Route]
    """For an input that is not contiguous, and for one that is."""
    is_bare: bool = False
    """Whether torch skips oneDNN for it, and takes less time than an autograd function in Python."""
    is_heavy: bool = False
    """Whether the weights leave the cache."""


def _route(plan: _Plan, x: Tensor, is_contiguous: bool) -> _Route:
    if not _backend.has_layer_kernels(x) or (plan.is_heavy and len(x) < _IMAGES_PER_THREAD * torch.get_num_threads()):
        return "torch"
    return plan.routes[is_contiguous]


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
    if torch.compiler.is_compiling():  # one program may serve every size of batch and image
        return _Plan(stride, padding, ("pixels", "pixels") if 0 < weights <= _CACHED_WEIGHTS else ("torch", "torch"))
    if not 0 < weights <= (_CACHED_WEIGHTS if weight.shape[2:] == (1, 1) else _MOST_WEIGHTS):
        return _Plan(stride, padding, ("torch", "torch"))
    pixels = x.shape[0] * math.prod(_output_sides(x.shape[2:], weight.shape[2:], stride, padding))
    if weights <= _CACHED_WEIGHTS and weights * pixels < _TINY_PRODUCTS:
        return _Plan(stride, padding, ("pixels", "planes"), is_bare=len(x) == 1 and min(weight.shape[2:]) <= 3)
    return _Plan(stride, padding, _routes(x, weight, stride, padding, pixels), is_heavy=weights > _CACHED_WEIGHTS)


def _routes(x: Tensor, weight: Tensor, stride: Any, padding: Any, pixels: int) -> tuple[_Route, _Route]:
    (outputs, channels, *kernel), area = weight.shape, x.shape[2] * x.shape[3]
    # bfloat16 multiplies pairs of channels, which planes keep apart.
    planes: _Route = "planes" if channels > 1 and x.dtype != torch.bfloat16 else "pixels"
    if x.dtype != torch.float32:
        return "pixels", planes
    if (*kernel, *stride, *padding) == (1, 1, 1, 1, 0, 0):
        # Each image then has its own gradient of the weight, which should be no larger than the image.
        return "torch" if weight.numel() <= 16 else "pixels", "product" if outputs < area else planes
    if not outputs <= _FEW_OUTPUTS <= channels:
        return "pixels", planes
    inputs = channels * math.prod(kernel)
    can_mirror = stride == (1, 1) and all(padding[i] < kernel[i] for i in (0, 1))
    if can_mirror and inputs >= 48 * outputs and inputs * pixels >= _TINY_PRODUCTS // 2:
        return "mirrored", "mirrored"
    # oneDNN is quicker where large images have patches that overlap, unless it must turn them first.
    return "torch" if area >= 400 and kernel[0] > stride[0] else "pixels", planes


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
