"""From a replay buffer's frames to a network's augmented input, in one pass."""

from typing import Any

import torch
from torch import Tensor

from pyrep.ops._checks import check_exact, check_float
from pyrep.ops._op import Op
from pyrep.ops._plans import planned


def stack_frames(frames: Tensor, indices: Tensor, shifts: Tensor, gains: Tensor) -> Tensor:
    """Gathers stacks of uint8 `frames` [F, H, W, C], shifts each stack, and multiplies it by its gain.

    `indices` is int64 [N, S], and one outside 0..F-1 gives a black frame. Output pixel (y, x) is the frame's
    (y, x) + `shifts` (int64 [N, 2]), with edges repeated. The result is [N, S * C, H, W], channels last, in the
    dtype of `gains` [N].
    """
    planned(_check, frames, indices, shifts, gains)
    if gains.requires_grad and torch.is_grad_enabled():
        return stack_frames(frames, indices, shifts, torch.ones_like(gains)) * gains[:, None, None, None]
    return _op((gains, frames, indices, shifts)).permute(0, 3, 1, 2)


def _check(frames: Tensor, indices: Tensor, shifts: Tensor, gains: Tensor) -> None:
    check_float("gains", gains, "N")
    check_exact("frames", frames, "gains", gains, torch.uint8, ("F", "H", "W", "C"))
    check_exact("indices", indices, "gains", gains, torch.int64, (gains.shape[0], "S"))
    check_exact("shifts", shifts, "gains", gains, torch.int64, (gains.shape[0], 2))


def reference(frames: Tensor, indices: Tensor, shifts: Tensor, gains: Tensor) -> Tensor:
    count, height, width, channels = frames.shape
    y, x = (
        (torch.arange(size, device=frames.device) + shifts[:, axis, None].clamp(-size, size)).clamp(0, size - 1)
        for axis, size in enumerate((height, width))
    )
    if count == 0:
        frames = frames.new_zeros(1, height, width, channels)
    present = ((indices >= 0) & (indices < count))[:, None, None]
    pixels = frames[indices[:, None, None].where(present, 0), y[:, :, None, None], x[:, None, :, None]]
    return ((pixels * present[..., None]).flatten(3) * gains[:, None, None, None]).permute(0, 3, 1, 2)


class StackFrames(Op):
    name = "stack_frames"
    options_schema = ""
    differentiable = False

    def reference(self, tensors: Any, *options: Any) -> Tensor:
        return reference(*tensors[1:], tensors[0]).permute(0, 2, 3, 1)  # type: ignore[call-arg]

    def allocate(self, tensors: Any, *options: Any) -> list[Tensor]:
        gains, frames, indices, _ = tensors
        return [gains.new_empty(size=(gains.shape[0], *frames.shape[1:3], indices.shape[1] * frames.shape[3]))]

    def forward(self, kernels: Any, context: int, tensors: Any, outputs: list[Tensor], *options: Any) -> None:
        kernels.stack_frames(context, *tensors, outputs[0])


_op = StackFrames()
