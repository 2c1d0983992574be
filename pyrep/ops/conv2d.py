"""A convolution with its bias and ReLU, for the small images and layers of RL."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pyrep.ops._conv_routes import mirroring_pays, output_sides, plan_conv, route_for
from pyrep.ops._layer_op import LayerOp
from pyrep.ops._mirrored_conv import mirrored_backward
from pyrep.ops._op import will_backward
from pyrep.ops._plans import planned
from pyrep.ops._precision import autocast_input, cast, in_input_dtype
from pyrep.ops._shortcuts import as_last_step, by_shortcut

Pair = int | tuple[int, ...]


def conv2d(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, stride: Pair = 1, padding: Pair = 0, relu: bool = False
) -> Tensor:
    """`F.conv2d` on [N, C, H, W], and then a ReLU if asked. It is quickest with both tensors channels last."""
    return by_shortcut(_conv2d, x, weight, bias, stride, padding, relu)


def _conv2d(x: Tensor, weight: Tensor, bias: Tensor | None, stride: Pair, padding: Pair, relu: bool) -> Tensor:
    x, like = autocast_input(x)
    if like is not x:
        weight, bias = cast(weight, like.dtype), cast(bias, like.dtype)
    plan = planned(plan_conv, x, like, weight, bias, stride, padding)
    stride, padding, route = plan.stride, plan.padding, route_for(plan, x, x.is_contiguous())
    if route == "torch" or (plan.trains_in_torch and will_backward((x, weight, bias))):
        return as_last_step(partial(_in_torch, stride, padding, relu), x, weight, bias)
    if route == "product":
        return _mix_planes(x, weight, bias, relu)
    planar, planar_weight = route == "planes", weight.is_contiguous()
    tensors = x if planar else x.permute(0, 2, 3, 1), weight if planar_weight else weight.permute(0, 2, 3, 1), bias
    keep = relu and (torch.compiler.is_exporting() or will_backward(tensors))
    return _op(tensors, stride, padding, relu, planar, planar_weight, keep).permute(0, 3, 1, 2)


def gradients(
    grad: Tensor, x: Tensor, weight: Tensor, stride: Any, padding: Any, *, wants_x: bool
) -> tuple[Any, Tensor]:
    """Those of x and the weight, with no ReLU, for a backward pass of one's own. All are best channels last."""
    plan = planned(plan_conv, x, x, weight, None, stride, padding)
    if route_for(plan, x, False) == "torch":
        geometry = plan.stride, plan.padding, (1, 1), False, (0, 0), 1
        return torch.ops.aten.convolution_backward(grad, x, weight, None, *geometry, (wants_x, True, False))[:2]
    grad, x, weight = (tensor.permute(0, 2, 3, 1) for tensor in (grad, x, weight))
    options = plan.stride, plan.padding, False, False, False, False
    grads = _op.registered_backward(grad, [x, weight, None], [], [wants_x, True, False], *options)
    return grads[0].permute(0, 3, 1, 2) if wants_x else None, grads[-1].permute(0, 3, 1, 2)


def _in_torch(stride: Pair, padding: Pair, relu: bool, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    out = reference(x, weight, bias, stride=stride, padding=padding)
    return out.relu_() if relu else out


def _mix_planes(x: Tensor, weight: Tensor, bias: Tensor | None, relu: bool) -> Tensor:
    weights, planes = weight.flatten(1).expand(x.shape[0], -1, -1), x.flatten(2)
    out = weights.bmm(planes) if bias is None else bias[:, None].baddbmm(weights, planes)
    return (out.relu_() if relu else out).unflatten(2, x.shape[2:])


def reference(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, stride: Pair = 1, padding: Pair = 0, relu: bool = False
) -> Tensor:
    out = F.conv2d(*in_input_dtype(x, weight, bias), stride, padding)
    return out.relu() if relu else out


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
        sides = output_sides(x.shape[2 if planar else 1 :], weight.shape[2 if planar_weight else 1 :], stride, padding)
        shape = x.shape[0], *sides, weight.shape[0]
        return [x.new_empty(*shape), x.new_empty(*shape, dtype=torch.bool)] if keep else [x.new_empty(*shape)]

    def saved_work(self, tensors: Any, *options: Any) -> int:
        (x, weight, _), (stride, _, _, _, planar_weight, _) = tensors, options
        pixels = x.numel() // (weight.shape[1 if planar_weight else 3] * stride[0] * stride[1])
        return 2 * pixels * weight.numel()

    def backward(
        self, kernels: Any, context: int, grad: Tensor, tensors: Any, kept: Any, grads: Any, *options: Any
    ) -> None:
        stride, padding, _, planar, planar_weight, _ = options
        weight = tensors[1].shape
        channels, *kernel = weight[1:] if planar_weight else (weight[3], *weight[1:3])
        if not mirroring_pays(grad.dtype, (weight[0], channels, *kernel), stride, padding, grad.numel() // weight[0]):
            return super().backward(kernels, context, grad, tensors, kept, grads, *options)
        x, weight, x_grad, weight_grad = (
            tensor.permute(0, 2, 3, 1) if turn and tensor is not None else tensor
            for tensor, turn in zip((*tensors[:2], *grads[:2]), (planar, planar_weight) * 2, strict=True)
        )
        grad = grad.where(kept[0], 0) if kept else grad
        return mirrored_backward(kernels, context, grad, (x, weight), (x_grad, weight_grad, grads[2]), padding)

    def run_kernel(self, kernels: Any, arguments: Any, kept: Any, *options: Any) -> None:
        kernels.conv2d(*arguments, *options[:5], kept[0] if kept else None)


_op = Conv2d()
