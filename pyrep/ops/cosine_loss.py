"""The negative cosine similarity of MPR, SPR and BYOL."""

from typing import Any

import torch
from torch import Tensor

from pyrep.ops._backend import native
from pyrep.ops._checks import check_choice, check_device, check_float, check_like, check_number
from pyrep.ops._op import Op
from pyrep.ops._plans import planned
from pyrep.ops._precision import accumulator, autocast_loss_inputs, widened
from pyrep.ops._reduction import REDUCTIONS, Reduction, empty_loss, reduce, row_losses


def cosine_loss(
    pred: Tensor, target: Tensor, *, weight: Tensor | None = None, eps: float = 1e-8, reduction: Reduction = "mean"
) -> Tensor:
    """`-weight * dot(pred / max(|pred|, eps), target / max(|target|, eps))` for each row of [..., D].

    `weight` broadcasts to [...], and may be a boolean mask. "mean" divides by the number of rows, whatever the
    weights. The loss is float32, or float64 for float64 inputs.
    """
    pred, target = autocast_loss_inputs(pred, target)
    eps = planned(_check, pred, target, eps, reduction)
    return _op((pred, target, weight if weight is None else _weight_per_row(weight, pred)), eps, reduction)


def _check(pred: Tensor, target: Tensor, eps: float, reduction: str) -> float:
    check_float("pred", pred)
    if pred.dim() == 0:
        raise ValueError("pred must have shape [..., D], not []")
    check_like("target", target, "pred", pred, pred.shape)
    check_choice("reduction", reduction, REDUCTIONS)
    return check_number("eps", eps, at_least=0)


def reference(
    pred: Tensor, target: Tensor, *, weight: Tensor | None = None, eps: float = 1e-8, reduction: Reduction = "mean"
) -> Tensor:
    losses = -(_unit(widened(pred), eps) * _unit(widened(target), eps)).sum(-1)
    return reduce(losses if weight is None else losses * weight.to(losses.dtype), reduction)


def _unit(x: Tensor, eps: float) -> Tensor:
    """`F.normalize`, zoomed first so that no square overflows or vanishes."""
    if x.shape[-1] == 0:
        return x
    zoom = x.detach().abs().amax(-1, keepdim=True).clamp(min=max(eps, torch.finfo(x.dtype).tiny))
    x = x / zoom
    return x / x.square().sum(-1, keepdim=True).clamp(min=(eps / zoom).square()).sqrt()


def _weight_per_row(weight: Tensor, pred: Tensor) -> Tensor:
    check_device("weight", weight, "pred", pred)
    rows = pred.shape[:-1]
    if weight.is_complex() or weight.is_quantized:
        raise TypeError(f"weight must be real, not {weight.dtype}")
    if weight.shape != rows:
        extra = len(rows) - weight.dim()
        if extra < 0 or any(size != 1 and size != rows[extra + i] for i, size in enumerate(weight.shape)):
            raise ValueError(f"weight must broadcast to {list(rows)}, but has shape {list(weight.shape)}")
        weight = weight.expand(rows)
    return weight.to(accumulator(pred))


class CosineLoss(Op):
    name = "cosine_loss"
    options_schema = "float eps, str reduction"

    def reference(self, tensors: Any, *options: Any) -> Tensor:
        return reference(*tensors[:2], weight=tensors[2], eps=options[0], reduction=options[1])

    def allocate(self, tensors: Any, *options: Any) -> list[Tensor]:
        pred = tensors[0]
        rows = pred.shape[:-1]
        out = empty_loss(pred, rows, options[1])
        return [out, out.new_empty(size=(*rows, native.COSINE_ROW_VALUES))]

    def saved_work(self, tensors: Any, *options: Any) -> int:
        return 100 * tensors[0].numel()

    def forward(self, kernels: Any, context: int, tensors: Any, outputs: list[Tensor], *options: Any) -> None:
        (eps, reduction), (out, kept) = options, outputs
        losses = row_losses(kept.numel() // native.COSINE_ROW_VALUES, reduction, out=out)
        kernels.cosine_loss(context, tensors, [None] * 3, kept, losses, eps)

    def backward(
        self, kernels: Any, context: int, grad: Tensor, tensors: Any, kept: Any, grads: Any, *options: Any
    ) -> None:
        eps, reduction = options
        losses = row_losses(kept[0].numel() // native.COSINE_ROW_VALUES, reduction, grad=grad)
        kernels.cosine_loss(context, tensors, grads, kept[0], losses, eps)


_op = CosineLoss()
