import torch

from bench.workload import Workload, contenders_for
from bench.yardstick import plain_ops
from pyrep.ops import samples

DIMENSIONS = "steps,batch,dim"
SHAPES = ["5,32,512", "3,700,300", "16,1024,2048"]


def set_up(steps: int, batch: int, dim: int, *, dtype: torch.dtype, device: str) -> Workload:
    sample = samples.cosine_loss(steps, batch, dim).to(dtype, device)
    sample.tensors[1].requires_grad_(False)  # the target comes from a momentum network
    # Two inputs are read twice, and one gradient written.
    return Workload(contenders_for(sample, plain_ops.cosine_loss), traffic=5 * sample.tensors[0].nbytes)
