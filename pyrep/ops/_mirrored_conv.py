"""The backward pass of a convolution with few outputs on the CPU, as the other passes of a layer with few inputs.

The kernel's vectors lie along the outputs, so they would be mostly empty.
"""

from typing import Any

import torch
from torch import Tensor

from pyrep.ops._workspace import workspace


def mirrored_backward(kernels: Any, context: int, grad: Tensor, tensors: Any, grads: Any, padding: Any) -> None:
    """Fills `grads` for a layer of stride 1, with less padding than its kernel's size.

    `grad` is contiguous. The others may be views in any layout, and all have their channels last in shape.
    """
    (x, weight), (x_grad, weight_grad, bias_grad) = tensors, grads
    turned = weight.permute(3, 1, 2, 0).flip(1, 2).contiguous()
    padding = [weight.shape[i + 1] - 1 - padding[i] for i in (0, 1)]

    def convolve(wanted: Any, out: Tensor) -> None:
        call = (grad, turned, None), wanted, out, workspace
        kernels.conv2d(context, call, (1, 1), padding, False, False, False, None)

    if x_grad is not None:
        out = x_grad if x_grad.is_contiguous() else x.new_empty(x.shape)
        convolve(None, out)
        if out is not x_grad:
            x_grad.copy_(out)
    if weight_grad is not None:
        turned_grad = torch.empty_like(turned)
        convolve((None, turned_grad, None), x.contiguous())
        weight_grad.copy_(turned_grad.flip(1, 2).permute(3, 1, 2, 0))
    if bias_grad is not None:
        torch.sum(grad, (0, 1, 2), out=bias_grad)
