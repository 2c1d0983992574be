"""With C-SWM's kernel and patch. `moving` is the percentage of values that differ from the background."""

import torch

from bench.workload import Workload, contenders_for
from pyrep.ops import samples

DIMENSIONS = "batch,channels,side,hidden,moving"
SHAPES = ["256,6,50,32,3", "256,6,50,32,10", "40,3,84,24,1"]


def set_up(
    batch: int, channels: int, side: int, hidden: int, moving: int, *, dtype: torch.dtype, device: str
) -> Workload:
    return Workload(contenders_for(samples.frame_maps(batch, channels, side, hidden, 9, 5, moving).to(dtype, device)))
