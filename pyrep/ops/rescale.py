"""Min-max rescaling, which MuZero and SPR apply to latent states."""

import math
from typing import Any

from torch import Tensor

from pyrep.ops._checks import check_float, check_number
from pyrep.ops._op import Op
from pyrep.ops._precision import accumulator, widened


def rescale(x: Tensor, *, eps: float = 1e-5) -> Tensor:
    """`(x - min) / (max - min + eps)` for each row of [..., D]."""
    check_float("x", x)
    if x.dim() == 0:
        raise ValueError("x must have shape [..., D], not []")
    eps = check_number("eps", eps, at_least=0)
    return _op((x,), eps) if x.shape[-1] > 1 else x * (0.0 if eps else math.nan)  # a lone value gives 0 / eps


def reference(x: Tensor, *, eps: float = 1e-5) -> Tensor:
    if x.shape[-1] == 0:
        return x.clone()
    values = widened(x)
    low, high = values.amin(-1, keepdim=True), values.amax(-1, keepdim=True)
    return ((values - low) / (high - low + eps)).to(x.dtype)


class Rescale(Op):
    name = "rescale"
    options_schema = "float eps"

    def reference(self, tensors: Any, *options: Any) -> Tensor:
        return reference(tensors[0], eps=options[0])

    def allocate(self, tensors: Any, *options: Any) -> list[Tensor]:
        (x,) = tensors
        return [x.new_empty(size=x.shape), x.new_empty(size=(*x.shape[:-1], 2), dtype=accumulator(x))]

    def saved_work(self, tensors: Any, *options: Any) -> int:
        return 16 * tensors[0].numel()

    def forward(self, kernels: Any, context: int, tensors: Any, outputs: list[Tensor], *options: Any) -> None:
        kernels.rescale(context, *tensors, *outputs, None, *options)

    def backward(
        self, kernels: Any, context: int, grad: Tensor, tensors: Any, kept: Any, grads: Any, *options: Any
    ) -> None:
        kernels.rescale(context, *tensors, grad, *kept, *grads, *options)


_op = Rescale()
