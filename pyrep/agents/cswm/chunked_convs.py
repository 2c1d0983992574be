"""Trains the extractor on the CPU a few images at a time, with the results of the whole batch.

At the paper's size one activation is 330 MB. Run whole, every pass over it goes through main memory and faults in
a fresh tensor. Here only each convolution's output is stored, because BatchNorm must see all of it before any of it
moves on. All else is done, and in backward redone, on chunks that stay in cache.
"""

import math
import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pyrep.ops._precision import autocast_dtype
from pyrep.ops.conv2d import conv2d, gradients

CHUNK_ELEMENTS = 1_300_000


def chunked_convs(frames: Tensor, convs: Any, norms: Any, slope: float) -> Tensor:
    """conv, (norm, leaky ReLU, conv)... on uint8 frames over 255, in training mode."""
    dtype = autocast_dtype(frames) or convs[0].weight.dtype
    weights = [convs[0].weight / 255, *(conv.weight for conv in convs[1:])]
    tensors = [t.to(dtype) for weight, conv in zip(weights, convs, strict=True) for t in (weight, conv.bias)]
    tensors += [t for norm in norms for t in (norm.weight, norm.bias)]
    with torch.autocast("cpu", enabled=False):
        return _ChunkedConvs.apply(frames, convs, norms, slope, *tensors)


class _Blocks:
    """An extractor's whole-batch tensors, recycled between updates because fresh ones are slow to fault in."""

    def __init__(self, batch: int) -> None:
        self.batch = batch
        self._free: defaultdict[int, list[Any]] = defaultdict(list)

    def take(self, like: Tensor, *, channels_last: bool = True) -> Tensor:
        size = self.batch * like[0].nbytes
        free = self._free[size]
        block = free.pop() if free else np.empty(size, np.uint8)
        lease = block.view()
        weakref.finalize(lease, free.append, block)  # once the last tensor over it is gone
        values, (_, channels, height, width) = torch.from_numpy(lease).view(like.dtype), like.shape
        if channels_last:
            return values.view(-1, height, width, channels).permute(0, 3, 1, 2)
        return values.view(-1, channels, height, width)


_BLOCKS: weakref.WeakKeyDictionary[Any, _Blocks] = weakref.WeakKeyDictionary()


def _blocks_for(convs: Any, batch: int) -> _Blocks:
    if convs not in _BLOCKS or _BLOCKS[convs].batch != batch:
        _BLOCKS[convs] = _Blocks(batch)
    return _BLOCKS[convs]


def _rows(x: Tensor) -> Tensor:
    """[pixels, channels]."""
    return x.permute(0, 2, 3, 1).reshape(-1, x.shape[1])


@dataclass
class _Norm:
    """A BatchNorm with this batch's statistics."""

    scale: Tensor
    shift: Tensor
    mean: Tensor
    variance: Tensor
    eps: float

    def activate(self, y: Tensor, slope: float) -> Tensor:
        return F.leaky_relu_(F.batch_norm(y, self.mean, self.variance, self.scale, self.shift, eps=self.eps), slope)

    def parameter_gradients(self, grad: Tensor, y: Tensor) -> Tensor:
        arguments = self.scale, None, None, self.mean, (self.variance + self.eps).rsqrt(), True, self.eps
        return torch.stack(torch.ops.aten.native_batch_norm_backward(grad, y, *arguments, [False, True, True])[1:])

    def input_gradient(self, totals: Tensor, count: int, grad: Tensor, y: Tensor) -> Tensor:
        """`gain * (grad - mean(grad) - normal * mean(grad * normal))`, as one affine map of y and one of grad."""
        gain, (mean_product, mean_grad) = self.scale * (self.variance + self.eps).rsqrt(), totals / count
        out = F.batch_norm(y, self.mean, self.variance, -gain * mean_product, -gain * mean_grad, eps=self.eps)
        width = y.shape[3]
        # Whole image rows at a time, since torch is slow to broadcast over a short last dimension.
        rows, grads = (_rows(x).view(-1, width * len(gain)) for x in (out, grad))
        rows.addcmul_(grads, gain.repeat(width).to(rows.dtype))
        return out


class _ChunkedConvs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, frames: Tensor, convs: Any, norms: Any, slope: float, *tensors: Tensor) -> Tensor:
        ctx.convs, ctx.slope, ctx.norms = convs, slope, []
        ctx.blocks = _blocks_for(convs, len(frames))
        outputs: list[Tensor] = []
        for i, conv in enumerate(convs):
            statistics = []
            for chunk in _chunks(frames, convs):
                x = _layer_input(ctx, i, frames, outputs, chunk, tensors[0].dtype)
                y = conv2d(x, tensors[2 * i], tensors[2 * i + 1], stride=conv.stride, padding=conv.padding)
                if len(outputs) == i:
                    outputs.append(ctx.blocks.take(y, channels_last=i < len(norms)))
                outputs[i][chunk] = y
                if i < len(norms):
                    statistics.append((len(y), *_moments(y, norms[i].weight)))
            if i < len(norms):
                scale, shift = tensors[2 * (len(convs) + i) :][:2]
                ctx.norms.append(_finish_norm(norms[i], scale, shift, statistics, outputs[i][:, 0].numel()))
        ctx.save_for_backward(frames, *outputs[:-1], *tensors[: 2 * len(convs) : 2])
        return outputs[-1].detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise RuntimeError("for second derivatives through the extractor, give it float images instead of uint8")
        frames, *saved = ctx.saved_tensors
        outputs, weights = saved[: len(ctx.norms)], saved[len(ctx.norms) :]
        # A bias before BatchNorm has no effect, so only the last has a gradient.
        conv_grads = [[torch.zeros_like(w, dtype=ctx.norms[0].scale.dtype), w.new_zeros(len(w))] for w in weights]
        conv_grads[-1][1] = grad.sum((0, 2, 3))
        norm_grads = [norm.scale.new_zeros(2, len(norm.scale)) for norm in ctx.norms]
        carried = torch.empty(0)
        for i, conv in reversed(list(enumerate(ctx.convs))):
            for chunk in _chunks(frames, ctx.convs):
                y_grad = grad[chunk].contiguous(memory_format=torch.channels_last)
                if i < len(outputs):
                    y_grad = ctx.norms[i].input_gradient(
                        norm_grads[i], outputs[i][:, 0].numel(), y_grad, outputs[i][chunk]
                    )
                x = _layer_input(ctx, i, frames, outputs, chunk, weights[0].dtype)
                x_grad, weight_grad = gradients(y_grad, x, weights[i], conv.stride, conv.padding, wants_x=i > 0)
                conv_grads[i][0] += weight_grad
                if i > 0:  # every hidden layer has one shape, so this chunk of `carried` can be overwritten
                    carried = carried if carried.numel() else ctx.blocks.take(x)
                    torch.ops.aten.leaky_relu_backward.grad_input(x_grad, x, ctx.slope, True, grad_input=carried[chunk])
                    norm_grads[i - 1] += ctx.norms[i - 1].parameter_gradients(carried[chunk], outputs[i - 1][chunk])
            grad = carried
        return None, None, None, None, *(tensor for pair in (*conv_grads, *norm_grads) for tensor in pair)


def _chunks(frames: Tensor, convs: Any) -> Iterator[slice]:
    channels = max(frames.shape[1], convs[0].out_channels // convs[0].stride[0] ** 2)
    most = max(1, CHUNK_ELEMENTS // (channels * frames[0, 0].numel()))
    # Equal chunks, since oneDNN prepares for each size anew.
    step = math.ceil(len(frames) / math.ceil(len(frames) / most))
    return (slice(first, first + step) for first in range(0, len(frames), step))


def _layer_input(
    ctx: Any, i: int, frames: Tensor, outputs: Sequence[Tensor], chunk: slice, dtype: torch.dtype
) -> Tensor:
    if i == 0:
        return frames[chunk].to(dtype, memory_format=torch.channels_last)
    return ctx.norms[i - 1].activate(outputs[i - 1][chunk], ctx.slope)


def _moments(y: Tensor, like: Tensor) -> tuple[Tensor, Tensor]:
    """Means and variances [W, C], in the dtype of `like`. Short sums, one per image column, keep their digits."""
    columns = _rows(y).view(-1, y.shape[3] * y.shape[1])
    unused = like.new_zeros(columns.shape[1])
    mean, variance = torch.batch_norm_update_stats(columns, unused, unused, 0.0)
    return mean.view(-1, len(like)), variance.view(-1, len(like))


def _finish_norm(module: Any, scale: Tensor, shift: Tensor, statistics: Any, count: int) -> _Norm:
    """Pools the chunks' moments."""
    sizes, means, variances = zip(*statistics, strict=True)
    shares, centres = scale.new_tensor(sizes) / sum(sizes), torch.stack(means)
    mean = shares @ centres.mean(1)
    variance = shares @ (torch.stack(variances) + (centres - mean).square()).mean(1)
    track_moments(module, mean, variance, count)
    return _Norm(scale, shift, mean, variance, module.eps)


def track_moments(module: Any, mean: Tensor, variance: Tensor, count: int) -> None:
    """Moves a BatchNorm's running moments, as `count` values with these would have."""
    module.running_mean.lerp_(mean, module.momentum)
    module.running_var.lerp_(variance * count / max(1, count - 1), module.momentum)
    module.num_batches_tracked += 1
