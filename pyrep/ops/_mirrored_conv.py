"""How `conv2d` runs a layer with few outputs on the CPU: as the transpose of a layer with few inputs.

The kernel's vectors lie along the outputs, so they would be mostly empty.
"""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from pyrep.ops._op import Op
from pyrep.ops._workspace import workspace


def mirrored_conv(x: Tensor, weight: Tensor, bias: Tensor | None, padding: tuple[int, ...], relu: bool) -> Tensor:
    """`conv2d` at stride 1, with less padding than the kernel's size."""
    out = _op(*_mirrored(x, weight, padding)).permute(0, 3, 1, 2)
    out = out if bias is None else out + bias[:, None, None]
    return out.relu_() if relu else out


def mirrored_gradients(grad: Tensor, x: Tensor, weight: Tensor, padding: tuple[int, ...], wants_x: bool) -> Any:
    """Those of x and the weight."""
    tensors, padding = _mirrored(x, weight, padding)
    grads = _op.registered_backward(grad.permute(0, 2, 3, 1), list(tensors), [], [wants_x, True], padding)
    return grads[0].permute(0, 3, 1, 2) if wants_x else None, grads[-1].flip(1, 2).permute(3, 0, 1, 2)


def _mirrored(x: Tensor, weight: Tensor, padding: tuple[int, ...]) -> tuple[tuple[Tensor, Tensor], tuple[int, ...]]:
    tensors = x.permute(0, 2, 3, 1), weight.permute(1, 2, 3, 0).flip(1, 2)
    return tensors, tuple(weight.shape[i + 2] - 1 - padding[i] for i in (0, 1))


class TransposedConv(Op):
    """From [N, H, W, C], with a weight [C, h, w, O]. Each pass is the other pass of `conv2d`'s kernel."""

    name = "transposed_conv"
    options_schema = "int[] padding"

    def reference(self, tensors: Any, *options: Any) -> Tensor:
        x, weight = (tensor.permute(0, 3, 1, 2) for tensor in tensors)
        return F.conv_transpose2d(x, weight, padding=options[0]).permute(0, 2, 3, 1)

    def allocate(self, tensors: Any, *options: Any) -> list[Tensor]:
        x, weight = tensors
        sides = (x.shape[i + 1] + weight.shape[i + 1] - 1 - 2 * options[0][i] for i in (0, 1))
        return [x.new_empty(x.shape[0], *sides, weight.shape[3])]

    def forward(self, kernels: Any, context: int, tensors: Any, outputs: list[Tensor], *options: Any) -> None:
        (x, weight), (out,) = tensors, outputs
        _convolve(kernels, context, (out, weight, None), (out, None, None), x, options[0])  # reads only out's shape

    def backward(
        self, kernels: Any, context: int, grad: Tensor, tensors: Any, kept: Any, grads: Any, *options: Any
    ) -> None:
        (x, weight), (x_grad, weight_grad) = tensors, grads
        if x_grad is not None:
            _convolve(kernels, context, (grad, weight, None), None, x_grad, options[0])
        if weight_grad is not None:
            _convolve(kernels, context, (grad, weight, None), (None, weight_grad, None), x, options[0])


def _convolve(kernels: Any, context: int, tensors: Any, grads: Any, out: Tensor, padding: Any) -> None:
    kernels.conv2d(context, (tensors, grads, out, workspace), (1, 1), padding, False, False, False, None)


_op = TransposedConv()
