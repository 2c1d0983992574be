"""C-SWM's medium extractor in training, for frames in which little moves."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pyrep.ops import _backend, _batch_norm
from pyrep.ops._checks import check_exact, check_float, check_like, check_number
from pyrep.ops._op import Op, untraced
from pyrep.ops._precision import autocast_dtype, autocast_loss_inputs, widened
from pyrep.ops._workspace import workspace
from pyrep.ops.conv2d import conv2d

# What the dense route costs, in the time of one tap of a stamp: for a call, for each hidden value, and for each tap.
_CALL_COST, _VALUE_COST, _TAP_COST = 1e6, 20, 0.25
# A stamp takes as long with fewer hidden channels than this.
_LANES = 8


def frame_maps(
    frames: Tensor,
    w1: Tensor,
    bn_weight: Tensor,
    bn_bias: Tensor,
    w2: Tensor,
    *,
    background: Tensor | None = None,
    slope: float = 0.0,
    eps: float = 1e-5,
    moments: Tensor | None = None,
) -> Tensor:
    """A convolution of uint8 frames [N, H, W, C] over 255, BatchNorm, a leaky ReLU, and a convolution of patches.

    `w1` [M, C, k, k] has an odd k, and its padding keeps the size. `w2` [O, M, p, p] has stride p. The result is
    [N, O, H // p, W // p]. `moments` [2, M] receives the batch's means and variances. `background` [H, W, C] does not
    change the result, but on the CPU the time follows the number of values that differ from it. By default it is black.
    """
    check_float("w1", w1, "MCkk")
    check_float("w2", w2, "OMpp")
    dtype = w1.dtype if w1.dtype == torch.float64 else autocast_dtype(w1) or w1.dtype
    w1, bn_weight, bn_bias, w2 = autocast_loss_inputs(w1, bn_weight, bn_bias, w2)
    (hidden, channels, kernel, _), patch = w1.shape, w2.shape[2]
    check_exact("frames", frames, "w1", w1, torch.uint8, ("N", "H", "W", channels))
    check_like("w1", w1, "w1", w1, (hidden, channels, kernel | 1, kernel | 1))
    check_like("bn_weight", bn_weight, "w1", w1, (hidden,))
    check_like("bn_bias", bn_bias, "w1", w1, (hidden,))
    check_like("w2", w2, "w1", w1, (w2.shape[0], hidden, patch, patch))
    if not 0 < patch <= min(frames.shape[1:3]):
        raise ValueError(f"w2 has patches of {patch}, which do not fit frames of {list(frames.shape[1:3])}")
    background = frames.new_zeros(frames.shape[1:]) if background is None else background
    check_exact("background", background, "w1", w1, torch.uint8, frames.shape[1:])
    tensors = (*map(widened, (w1, bn_weight, bn_bias, w2)), frames, background)
    options = check_number("slope", slope), check_number("eps", eps, at_least=0)
    if not (_backend.has_layer_kernels(w1) and frames.numel() and w2.numel()):
        packed = _op.reference(tensors, *options)
    elif _is_still(frames, background, w1):
        packed = _op(tensors, *options)
    else:
        packed = _densely(tensors, options, conv2d, _batch_norm.batch_norm)
    return _unpacked(packed, tensors, moments).to(dtype)


def reference(
    frames: Tensor,
    w1: Tensor,
    bn_weight: Tensor,
    bn_bias: Tensor,
    w2: Tensor,
    *,
    background: Tensor | None = None,
    slope: float = 0.0,
    eps: float = 1e-5,
    moments: Tensor | None = None,
) -> Tensor:
    tensors = w1, bn_weight, bn_bias, w2, frames, background
    return _unpacked(_op.reference(tensors, slope, eps), tensors, moments)


def _densely(tensors: Any, options: Any, convolve: Any, normalise: Any) -> Tensor:
    (w1, bn_weight, bn_bias, w2, frames, _), (slope, eps) = tensors, options
    hidden = convolve(frames.permute(0, 3, 1, 2).to(w1.dtype) / 255, w1, padding=w1.shape[2] // 2)
    hidden, *moments = normalise(hidden, bn_weight, bn_bias, eps)
    maps = convolve(F.leaky_relu(hidden, slope), w2, stride=w2.shape[2])
    return torch.cat([part.flatten() for part in (*moments, maps)])


def _is_still(frames: Tensor, background: Tensor, w1: Tensor) -> bool:
    """Whether stamping the changes should beat a dense convolution, as a few frames show. A tracer cannot look."""
    if torch.compiler.is_compiling() or not untraced() or type(frames) is not Tensor:
        return True
    taps, values = math.prod(w1.shape[1:]), math.prod(frames.shape[:3]) * max(len(w1), _LANES)
    affordable = _TAP_COST + (_VALUE_COST + _CALL_COST / values) / taps
    if affordable >= 2:
        return True
    few = frames[:: math.ceil(len(frames) / 4)]
    # Each thread stamps the background too, as if it were one more frame.
    backgrounds = min(1, torch.get_num_threads() / len(frames)) * background.count_nonzero().item() / background.numel()
    return (few != background).count_nonzero().item() / few.numel() + backgrounds <= affordable


def _maps_shape(tensors: Any) -> tuple[int, ...]:
    (outputs, _, patch, _), (batch, height, width, _) = tensors[3].shape, tensors[4].shape
    return batch, outputs, height // patch, width // patch


def _unpacked(packed: Tensor, tensors: Any, moments: Tensor | None) -> Tensor:
    hidden = tensors[0].shape[0]
    if moments is not None:
        check_float("moments", moments)
        check_exact("moments", moments, "w1", packed, moments.dtype, (2, hidden))
        moments.copy_(packed.detach()[: 2 * hidden].view(2, hidden))
    return packed[2 * hidden :].view(_maps_shape(tensors))


class FrameMaps(Op):
    """The tensors are the four weights, the frames and the background. The result is the moments, then the maps."""

    name = "frame_maps"
    options_schema = "float slope, float eps"

    def reference(self, tensors: Any, *options: Any) -> Tensor:
        return _densely(tensors, options, F.conv2d, _batch_norm.reference)

    def allocate(self, tensors: Any, *options: Any) -> list[Tensor]:
        w1 = tensors[0]
        return [w1.new_empty(2 * w1.shape[0] + math.prod(_maps_shape(tensors))), w1.new_empty(2 * w1.shape[0])]

    def forward(self, kernels: Any, context: int, tensors: Any, outputs: list[Tensor], *options: Any) -> None:
        packed, moments = outputs
        kernels.frame_maps(context, tensors, None, packed[len(moments) :], moments, *options, workspace)
        packed[: len(moments)] = moments

    def backward(
        self, kernels: Any, context: int, grad: Tensor, tensors: Any, kept: Any, grads: Any, *options: Any
    ) -> None:
        kernels.frame_maps(context, tensors, grads[:4], grad[len(kept[0]) :], kept[0], *options, workspace)


_op = FrameMaps()
