import torch
from torch import Tensor

from bench.workload import Workload, compiled, contenders_for
from pyrep.ops import samples

DIMENSIONS = "batch,slots,dim"
SHAPES = ["1024,5,2", "256,8,32"]


def by_matmul(pred: Tensor, target: Tensor) -> Tensor:
    """Distances from a matrix product: fast, but B x B in memory, and inexact for close pairs."""
    batch, slots, _ = pred.shape
    x, others = target.flatten(1).float(), 1 - torch.eye(batch, device=pred.device)
    squares = x.square().sum(1)
    energies = (squares[:, None] + squares - 2 * x @ x.T) * (2 / slots)
    return (pred - target).square().sum((1, 2)).mean() * (2 / slots) + ((1 - energies).relu() * others).sum() / (
        batch * (batch - 1)
    )


def set_up(batch: int, slots: int, dim: int, *, dtype: torch.dtype, device: str) -> Workload:
    sample = samples.batch_hinge_loss(batch, slots, dim).to(dtype, device)
    contenders = contenders_for(sample, matmul=by_matmul, matmul_compiled=compiled(by_matmul))
    return Workload(contenders, flops=6 * batch**2 * slots * dim)
