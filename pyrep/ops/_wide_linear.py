"""How `mlp` runs a layer on the CPU when its weight is much larger than its rows."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from pyrep.ops import _backend
from pyrep.ops._layer_op import LayerOp
from pyrep.ops._precision import in_input_dtype

_FEWEST_INPUTS, _FEWEST_WEIGHTS = 128, 2**16


def wide_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear` in the dtype of `x`."""
    suits = weight.numel() >= _FEWEST_WEIGHTS and x.numel() and x.shape[-1] >= _FEWEST_INPUTS
    if suits and _backend.has_layer_kernels(x):
        return _op((x, weight, bias))
    return _op.reference((x, weight, bias))


class WideLinear(LayerOp):
    name = "wide_linear"
    options_schema = ""

    def reference(self, tensors: Any, *options: Any) -> Tensor:
        return F.linear(*in_input_dtype(*tensors))

    def allocate(self, tensors: Any, *options: Any) -> list[Tensor]:
        return [tensors[0].new_empty(size=(*tensors[0].shape[:-1], tensors[1].shape[0]))]

    def run_kernel(self, kernels: Any, arguments: Any, kept: Any, *options: Any) -> None:
        kernels.wide_linear(*arguments)


_op = WideLinear()
