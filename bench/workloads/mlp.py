"""C-SWM's block: Linear, ReLU, Linear, LayerNorm, ReLU, Linear."""

import torch

from bench.workload import Workload, contenders_for
from pyrep.ops import samples

DIMENSIONS = "rows,inputs,width,outputs"
SHAPES = ["5120,25,512,2", "1280,104,400,1", "32,16,64,4", "32,64,512,6"]


def set_up(rows: int, inputs: int, width: int, outputs: int, *, dtype: torch.dtype, device: str) -> Workload:
    sample = samples.mlp(rows, inputs, (f"{width} bias relu", f"{width} bias norm affine relu", f"{outputs} bias"))
    return Workload(contenders_for(sample.to(dtype, device)), flops=6 * rows * width * (inputs + width + outputs))
