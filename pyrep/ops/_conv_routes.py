"""Checks `conv2d`'s arguments, and chooses the quickest way to run it."""

import math
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from pyrep.ops import _backend
from pyrep.ops._checks import check_float, check_like

# Each thread sums a gradient of its own. Weights that leave the cache repay that only over several images.
_CACHED_WEIGHTS, _MOST_WEIGHTS, _IMAGES_PER_THREAD = 2**18, 2**20, 4
# So few output channels leave the matrix tile one vector wide.
_FEW_OUTPUTS = 8
# With fewer products in all, each extra torch op costs more than the best route gains.
_TINY_PRODUCTS = 2**19
# torch skips oneDNN for one image of up to this many values, unless both sides of the kernel are over 3.
_BARE_VALUES = 20480
# Over so few pixels, turning a contiguous weight channels last takes longer than torch's whole bare call.
_FEW_PIXELS = 16

_Route = Literal["pixels", "planes", "product", "torch"]
"""The kernel, on an input that is channels last or contiguous; a matrix per image; or `F.conv2d`."""


class _Plan(NamedTuple):
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    routes: tuple[_Route, _Route]
    """For an input that is not contiguous, and for one that is."""
    trains_in_torch: bool = False
    """Whether torch is quicker when gradients follow. The kernel gives one image's backward pass to one thread."""
    is_heavy: bool = False
    """Whether the weights leave the cache."""


def route_for(plan: _Plan, x: Tensor, is_contiguous: bool) -> _Route:
    if not _backend.has_layer_kernels(x) or (plan.is_heavy and len(x) < _IMAGES_PER_THREAD * torch.get_num_threads()):
        return "torch"
    return plan.routes[is_contiguous]


def plan_conv(x: Tensor, like: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any) -> _Plan:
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
    pixels = x.shape[0] * math.prod(output_sides(x.shape[2:], weight.shape[2:], stride, padding))
    is_heavy, is_large = weights > _CACHED_WEIGHTS, weights >= _CACHED_WEIGHTS // 4
    is_bare = len(x) == 1 and min(weight.shape[2:]) <= 3 and x.numel() <= _BARE_VALUES
    routes: tuple[_Route, _Route] = "pixels", "planes"
    if is_bare and is_large and pixels <= _FEW_PIXELS and weight.shape[2:] != (1, 1):
        routes = "pixels", "torch"
    elif is_heavy or weights * pixels >= _TINY_PRODUCTS:
        routes = _routes(x, weight, stride, padding)
    return _Plan(stride, padding, routes, is_bare or (len(x) == 1 and is_large), is_heavy)


def _routes(x: Tensor, weight: Tensor, stride: Any, padding: Any) -> tuple[_Route, _Route]:
    (outputs, channels, *kernel), area = weight.shape, x.shape[2] * x.shape[3]
    # bfloat16 multiplies pairs of channels, which planes keep apart.
    planes: _Route = "planes" if channels > 1 and x.dtype != torch.bfloat16 else "pixels"
    if x.dtype == torch.float32 and (*kernel, *stride, *padding) == (1, 1, 1, 1, 0, 0):
        # Each image then has its own gradient of the weight, which should be no larger than the image.
        return "torch" if weight.numel() <= 16 else "pixels", "product" if outputs < area else planes
    return "pixels", planes


def mirroring_pays(dtype: torch.dtype, weight_shape: Any, stride: Any, padding: Any, pixels: int) -> bool:
    """Whether `mirrored_backward` can serve a layer with this many output pixels in all, and is quicker."""
    outputs, channels, *kernel = weight_shape
    if dtype != torch.float32 or outputs > _FEW_OUTPUTS or outputs >= channels:
        return False
    inputs = channels * math.prod(kernel)
    can_mirror = tuple(stride) == (1, 1) and all(padding[i] < kernel[i] for i in (0, 1))
    return can_mirror and inputs > channels and inputs >= 16 * outputs and inputs * pixels >= _TINY_PRODUCTS // 2


def output_sides(sides: Any, kernel: Any, stride: Any, padding: Any) -> list[int]:
    return [(sides[i] + 2 * padding[i] - kernel[i]) // stride[i] + 1 for i in (0, 1)]


def _pair(name: str, value: Any, least: int) -> tuple[int, ...]:
    pair = tuple(value) if isinstance(value, tuple | list) else (value, value)
    if len(pair) != 2 or not all(isinstance(each, int) and least <= each < 2**31 for each in pair):
        raise ValueError(f"{name} must be one or two integers of at least {least}, not {value!r}")
    return pair
