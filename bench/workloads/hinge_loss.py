import torch

from bench.workload import Workload, contenders_for
from bench.yardstick import plain_ops
from pyrep.ops import samples

DIMENSIONS = "batch,slots,dim"
SHAPES = ["1024,5,2", "1024,3,4", "700,11,37", "8192,16,64"]


def set_up(batch: int, slots: int, dim: int, *, dtype: torch.dtype, device: str) -> Workload:
    sample = samples.hinge_loss(batch, slots, dim).to(dtype, device)
    # Three inputs are read twice, and three gradients written.
    return Workload(contenders_for(sample, plain_ops.hinge_loss), traffic=9 * sample.tensors[0].nbytes)
