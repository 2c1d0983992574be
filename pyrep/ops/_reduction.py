"""What every loss does with its per-row values."""

from collections.abc import Sequence
from typing import Literal

from torch import Tensor

from pyrep.ops._precision import accumulator

Reduction = Literal["mean", "sum", "none"]
REDUCTIONS = ("mean", "sum", "none")


def reduce(losses: Tensor, reduction: str) -> Tensor:
    if reduction == "none":
        return losses
    return losses.mean() if reduction == "mean" else losses.sum()


def empty_loss(like: Tensor, rows: Sequence[int], reduction: str) -> Tensor:
    return like.new_empty(size=rows if reduction == "none" else (), dtype=accumulator(like))


def row_losses(
    rows: int, reduction: str, *, out: Tensor | None = None, grad: Tensor | None = None
) -> tuple[Tensor | None, Tensor | None, Tensor | None, float]:
    """The kernels' view of a loss: per-row values, their total, the incoming gradient, and the divisor."""
    divisor = float(rows) if reduction == "mean" else 1.0
    if out is None or reduction == "none":
        return out, None, grad, divisor
    return out.new_empty(rows), out, None, divisor
