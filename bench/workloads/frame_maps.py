"""With C-SWM's kernel and patch. `moving` is the percentage of values that differ from the background."""

import torch
import torch.nn.functional as F
from torch import Tensor

from bench.workload import Workload, contenders_for
from pyrep.ops import samples

DIMENSIONS = "batch,channels,side,hidden,moving"
SHAPES = ["256,6,50,32,3", "256,6,50,32,10", "40,3,84,24,1"]


def _plain(w1: Tensor, bn_weight: Tensor, bn_bias: Tensor, w2: Tensor, frames: Tensor, _: Tensor) -> Tensor:
    """With torch's own BatchNorm, which is quicker than the reference's."""
    hidden = F.conv2d(frames.permute(0, 3, 1, 2).to(w1.dtype) / 255, w1, padding=4)
    return F.conv2d(F.leaky_relu(F.batch_norm(hidden, None, None, bn_weight, bn_bias, True), 0.1), w2, stride=5)


def set_up(
    batch: int, channels: int, side: int, hidden: int, moving: int, *, dtype: torch.dtype, device: str
) -> Workload:
    sample = samples.frame_maps(batch, channels, side, hidden, 9, 5, moving).to(dtype, device)
    return Workload(contenders_for(sample, _plain))
