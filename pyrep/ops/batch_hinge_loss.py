"""The contrastive hinge against every other sample of the batch."""

from typing import Any

import torch
from torch import Tensor

from pyrep.ops._backend import native
from pyrep.ops._distances import empty_panels
from pyrep.ops._op import Op
from pyrep.ops._precision import widened
from pyrep.ops._reduction import Reduction, reduce
from pyrep.ops.hinge_loss import checked_arguments, energy, energy_scale


def batch_hinge_loss(
    pred: Tensor,
    target: Tensor,
    negative: Tensor | None = None,
    *,
    anchor: Tensor | None = None,
    margin: float = 1.0,
    sigma: float = 0.5,
    reduction: Reduction = "mean",
) -> Tensor:
    """`E(pred[b], target[b])` plus the mean over c != b of `max(0, margin - E(negative[c], anchor[b]))`.

    As `hinge_loss`, but each sample meets all the other rows of `negative`, in memory that grows with B alone.
    `negative` and `anchor` default to `target`. A batch of one has no negative term.
    """
    negative = target if negative is None else negative
    tensors, margin, sigma = checked_arguments(pred, target, negative, anchor, margin, sigma, reduction)
    return _loss(_op, tensors, margin, sigma, reduction)


def reference(
    pred: Tensor,
    target: Tensor,
    negative: Tensor | None = None,
    *,
    anchor: Tensor | None = None,
    margin: float = 1.0,
    sigma: float = 0.5,
    reduction: Reduction = "mean",
) -> Tensor:
    tensors = pred, target, target if negative is None else negative, anchor
    return _loss(_op.reference, tensors, margin, sigma, reduction)


def _loss(hinge_sums: Any, tensors: Any, margin: float, sigma: float, reduction: str) -> Tensor:
    pred, target, negative, anchor = tensors
    sums = hinge_sums((widened(target if anchor is None else anchor), widened(negative)), margin, sigma)
    return reduce(energy(pred, target, sigma) + sums / max(pred.shape[0] - 1, 1), reduction)


class BatchHingeSums(Op):
    """The part that is quadratic in B: for each anchor, the sum of its hinges."""

    name = "batch_hinge_loss"
    options_schema = "float margin, float sigma"

    def reference(self, tensors: Any, *options: Any) -> Tensor:
        (anchor, negative), (margin, sigma) = tensors, options
        own = torch.eye(anchor.shape[0], dtype=torch.bool, device=anchor.device)
        return (margin - energy(negative, anchor[:, None], sigma)).relu().masked_fill(own, 0).sum(1)

    def allocate(self, tensors: Any, *options: Any) -> list[Tensor]:
        return [tensors[0].new_empty(tensors[0].shape[0])]

    def saved_work(self, tensors: Any, *options: Any) -> int:
        return 8 * tensors[0].shape[0] * tensors[0].numel()

    def forward(self, kernels: Any, context: int, tensors: Any, outputs: list[Tensor], *options: Any) -> None:
        self._sweep(kernels, context, tensors, False, outputs[0], None, options)

    def backward(
        self, kernels: Any, context: int, grad: Tensor, tensors: Any, kept: Any, grads: Any, *options: Any
    ) -> None:
        for swapped in (False, True):
            if grads[swapped] is not None:
                self._sweep(kernels, context, tensors, swapped, grads[swapped], grad, options)

    @staticmethod
    def _sweep(
        kernels: Any, context: int, tensors: Any, swapped: bool, out: Tensor, grad: Tensor | None, options: Any
    ) -> None:
        (margin, sigma), queries, keys = options, tensors[swapped], tensors[not swapped]
        scale = energy_scale(queries.shape[1], sigma)
        count, slots, dim = keys.shape
        has_few_long_keys = not kernels.cuda and count <= native.KEY_PANEL // 2 and slots * dim >= 8 * count
        panels = None if has_few_long_keys else empty_panels(keys)  # they would be mostly empty
        kernels.batch_hinge_loss(context, queries, keys, panels, out, grad, swapped, scale, margin)


_op = BatchHingeSums()
