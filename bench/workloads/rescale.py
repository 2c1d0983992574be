import torch

from bench.workload import Workload, contenders_for
from pyrep.ops import samples

DIMENSIONS = "rows,width"
SHAPES = ["32,3136", "700,50", "4096,3000"]


def set_up(rows: int, width: int, *, dtype: torch.dtype, device: str) -> Workload:
    sample = samples.rescale(rows, width).to(dtype, device)
    return Workload(contenders_for(sample), traffic=5 * sample.tensors[0].nbytes)
