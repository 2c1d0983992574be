import torch

from bench.workload import Workload, contenders_for
from pyrep.ops import samples

DIMENSIONS = "queries,keys,dim"
SHAPES = ["2000,2000,10", "100,100,12"]


def set_up(queries: int, keys: int, dim: int, *, dtype: torch.dtype, device: str) -> Workload:
    sample = samples.count_closer(queries, keys, dim).to(dtype, device)
    return Workload(contenders_for(sample), flops=2 * queries * keys * dim)
