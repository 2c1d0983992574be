"""The losses as modules that hold their settings."""

from torch import Tensor, nn

from pyrep import ops
from pyrep.ops import Reduction


class _Hinge(nn.Module):
    def __init__(self, *, margin: float = 1.0, sigma: float = 0.5, reduction: Reduction = "mean") -> None:
        super().__init__()
        self.margin, self.sigma, self.reduction = margin, sigma, reduction

    def extra_repr(self) -> str:
        return f"margin={self.margin}, sigma={self.sigma}, reduction={self.reduction!r}"


class HingeLoss(_Hinge):
    """See `pyrep.ops.hinge_loss`."""

    def forward(self, pred: Tensor, target: Tensor, negative: Tensor, *, anchor: Tensor | None = None) -> Tensor:
        return ops.hinge_loss(
            pred, target, negative, anchor=anchor, margin=self.margin, sigma=self.sigma, reduction=self.reduction
        )


class BatchHingeLoss(_Hinge):
    """See `pyrep.ops.batch_hinge_loss`."""

    def forward(
        self, pred: Tensor, target: Tensor, negative: Tensor | None = None, *, anchor: Tensor | None = None
    ) -> Tensor:
        return ops.batch_hinge_loss(
            pred, target, negative, anchor=anchor, margin=self.margin, sigma=self.sigma, reduction=self.reduction
        )


class CosineLoss(nn.Module):
    """See `pyrep.ops.cosine_loss`."""

    def __init__(self, *, eps: float = 1e-8, reduction: Reduction = "mean") -> None:
        super().__init__()
        self.eps, self.reduction = eps, reduction

    def forward(self, pred: Tensor, target: Tensor, *, weight: Tensor | None = None) -> Tensor:
        return ops.cosine_loss(pred, target, weight=weight, eps=self.eps, reduction=self.reduction)

    def extra_repr(self) -> str:
        return f"eps={self.eps}, reduction={self.reduction!r}"
