"""C-SWM's contrastive loss, with one negative per sample."""

from typing import Any

from torch import Tensor

from pyrep.ops._checks import check_choice, check_float, check_like, check_number
from pyrep.ops._op import Op
from pyrep.ops._plans import planned
from pyrep.ops._precision import autocast_loss_inputs, widened
from pyrep.ops._reduction import REDUCTIONS, Reduction, empty_loss, reduce, row_losses


def hinge_loss(
    pred: Tensor,
    target: Tensor,
    negative: Tensor,
    *,
    anchor: Tensor | None = None,
    margin: float = 1.0,
    sigma: float = 0.5,
    reduction: Reduction = "mean",
) -> Tensor:
    """`E(pred, target) + max(0, margin - E(negative, anchor))` for each sample.

    All tensors are [B, K, D], and `E(x, y)` is the mean over K of `|x - y|^2 / (2 sigma^2)`. `anchor` defaults
    to `target`. The loss is float32, or float64 for float64 inputs.
    """
    tensors, margin, sigma = checked_arguments(pred, target, negative, anchor, margin, sigma, reduction)
    return _op(tensors, margin, sigma, reduction)


def reference(
    pred: Tensor,
    target: Tensor,
    negative: Tensor,
    *,
    anchor: Tensor | None = None,
    margin: float = 1.0,
    sigma: float = 0.5,
    reduction: Reduction = "mean",
) -> Tensor:
    slack = margin - energy(negative, target if anchor is None else anchor, sigma)
    return reduce(energy(pred, target, sigma) + slack.relu(), reduction)


def energy(x: Tensor, y: Tensor, sigma: float) -> Tensor:
    return (widened(x) - widened(y)).square().sum(-1).mean(-1) / (2 * sigma**2)


def energy_scale(slots: int, sigma: float) -> float:
    """Turns a squared distance over all slots into an energy. A mean over no slots is NaN."""
    return 1 / (2 * sigma**2 * slots) if slots else float("nan")


def checked_arguments(
    pred: Tensor, target: Tensor, negative: Tensor, anchor: Tensor | None, margin: float, sigma: float, reduction: str
) -> tuple[tuple[Any, ...], float, float]:
    tensors = autocast_loss_inputs(pred, target, negative, anchor)
    return tensors, *planned(_check, *tensors, margin, sigma, reduction)


def _check(
    pred: Tensor, target: Tensor, negative: Tensor, anchor: Tensor | None, margin: float, sigma: float, reduction: str
) -> tuple[float, float]:
    check_float("pred", pred, "BKD")
    shape = pred.shape
    check_like("target", target, "pred", pred, shape)
    check_like("negative", negative, "pred", pred, shape)
    if anchor is not None:
        check_like("anchor", anchor, "pred", pred, shape)
    check_choice("reduction", reduction, REDUCTIONS)
    return check_number("margin", margin, at_least=0), check_number("sigma", sigma, at_least=1e-15)


class HingeLoss(Op):
    name = "hinge_loss"
    options_schema = "float margin, float sigma, str reduction"

    def reference(self, tensors: Any, *options: Any) -> Tensor:
        margin, sigma, reduction = options
        return reference(*tensors[:3], anchor=tensors[3], margin=margin, sigma=sigma, reduction=reduction)

    def allocate(self, tensors: Any, *options: Any) -> list[Tensor]:
        pred = tensors[0]
        rows = pred.shape[0]
        out = empty_loss(pred, (rows,), options[2])
        return [out, out.new_empty(rows)]

    def saved_work(self, tensors: Any, *options: Any) -> int:
        return 2 * tensors[0].numel()

    def forward(self, kernels: Any, context: int, tensors: Any, outputs: list[Tensor], *options: Any) -> None:
        margin, sigma, reduction = options
        (out, slack), (rows, slots, _) = outputs, tensors[0].shape
        losses = row_losses(rows, reduction, out=out)
        kernels.hinge_loss(context, tensors, [None] * 4, slack, losses, energy_scale(slots, sigma), margin)

    def backward(
        self, kernels: Any, context: int, grad: Tensor, tensors: Any, kept: Any, grads: Any, *options: Any
    ) -> None:
        margin, sigma, reduction = options
        rows, slots, _ = tensors[0].shape
        losses = row_losses(rows, reduction, grad=grad)
        kernels.hinge_loss(context, tensors, grads, kept[0], losses, energy_scale(slots, sigma), margin)


_op = HingeLoss()
