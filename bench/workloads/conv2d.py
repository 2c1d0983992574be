"""With its ReLU, and channels last. The first four are MPR's layers."""

import torch

from bench.workload import Workload, contenders_for
from pyrep.ops import samples

DIMENSIONS = "batch,channels,side,outputs,kernel,stride,padding"
SHAPES = ["64,4,84,32,8,4,0", "64,32,20,64,4,2,0", "64,64,9,64,3,1,0", "32,70,7,64,3,1,1", "100,24,30,48,3,1,1"]
SHAPES += ["32,256,14,256,3,1,1", "32,64,64,1,3,1,1", "32,64,64,3,3,1,1"]


def set_up(*sizes: int, dtype: torch.dtype, device: str) -> Workload:
    batch, channels, side, outputs, kernel, stride, padding = sizes
    sample = samples.conv2d(batch, channels, side, outputs, kernel, stride=stride, padding=padding, relu=True)
    rows, columns = ((size + 2 * padding - kernel) // stride + 1 for size in sample.tensors[0].shape[2:])
    flops = 6 * batch * rows * columns * outputs * channels * kernel**2
    return Workload(contenders_for(sample.channels_last().to(dtype, device)), flops=flops)
