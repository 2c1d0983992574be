"""Two layers, where no matrix product is left per edge."""

import torch
import torch.nn.functional as F
from torch import Tensor

from bench.workload import Workload, compiled, contenders_for
from bench.workloads.edge_messages import Geometric
from pyrep.ops import Layer, samples

DIMENSIONS = "batch,slots,dim,width"
SHAPES = ["1024,5,2,512", "128,16,16,256", "16,64,32,128", "50,7,10,200"]


def factored(z: Tensor, w1: Tensor, b1: Tensor, w2: Tensor, b2: Tensor) -> Tensor:
    _, slots, dim = z.shape
    own, sent = F.linear(z, w1[:, :dim], b1), F.linear(z, w1[:, dim:])
    others = 1 - torch.eye(slots, dtype=z.dtype, device=z.device)[..., None]
    return F.linear(((own[:, :, None] + sent[:, None]).relu() * others).sum(2), w2, b2 * (slots - 1))


def set_up(batch: int, slots: int, dim: int, width: int, *, dtype: torch.dtype, device: str) -> Workload:
    layers = f"{width} bias relu", f"{width} bias"
    sample = samples.edge_network(batch, slots, dim, layers, aggregate="sum").to(dtype, device)
    geometric = Geometric(sample.tensors[0], lambda *w: [Layer(*w[:2], activation="relu"), Layer(*w[2:])])
    contenders = contenders_for(sample, factored=factored, factored_compiled=compiled(factored), geometric=geometric)
    return Workload(contenders, flops=6 * batch * slots * width * (2 * dim + width))
