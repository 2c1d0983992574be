"""BatchNorm in training, with the batch's moments and with derivatives of every order. torch's has no third."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

# torch's kernel for channels last beats the reference reliably only where they fill whole cache lines.
_CHANNELS_IN_A_LINE = 16


def reference(maps: Tensor, weight: Tensor, bias: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """The normalised maps [N, C, H, W], and each channel's mean and variance."""
    mean = maps.mean((0, 2, 3), keepdim=True)
    centred = maps + -mean  # subtracting would negate a whole map's gradient
    variance = (centred * centred).mean((0, 2, 3), keepdim=True)
    gain = weight[:, None, None] * (variance + eps).rsqrt()
    return centred * gain + bias[:, None, None], mean.detach(), variance.detach()


def batch_norm(maps: Tensor, weight: Tensor, bias: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor]:
    """`reference` on torch's kernels, for plain tensors that no tracer or transform is watching."""
    count = maps.numel() // len(weight)
    if count == 1 or len(weight) % _CHANNELS_IN_A_LINE:  # torch reports the unbiased variance, which one value lacks
        return reference(maps, weight, bias, eps)
    mean, variance = weight.new_zeros(2, len(weight))
    return _BatchNorm.apply(maps, weight, bias, mean, variance, eps), mean, variance * (1 - 1 / count)


class _BatchNorm(Function):
    @staticmethod
    def forward(
        ctx: Any, maps: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, eps: float
    ) -> Tensor:
        out, *statistics = torch.native_batch_norm(maps, weight, bias, mean, variance, True, 1.0, eps)
        ctx.save_for_backward(maps, weight, bias, *statistics)
        ctx.eps = eps
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        maps, weight, bias, *statistics = ctx.saved_tensors
        if torch.is_grad_enabled():
            out, pull_back = torch.func.vjp(lambda x, w, b: reference(x, w, b, ctx.eps)[0], maps, weight, bias)[:2]
            grads = pull_back(grad.to(out.dtype))
        else:
            options = True, ctx.eps, ctx.needs_input_grad[:3]
            grads = torch.ops.aten.native_batch_norm_backward(grad, maps, weight, None, None, *statistics, *options)
        return *grads, None, None, None
