"""What the CPU's kernels for a single layer share. On a GPU, cuDNN and cuBLAS do that work."""

from abc import abstractmethod
from typing import Any

from torch import Tensor

from pyrep.ops._op import Op
from pyrep.ops._workspace import workspace


class LayerOp(Op):
    """The tensors are the input, the weight and the bias."""

    @abstractmethod
    def run_kernel(self, kernels: Any, arguments: Any, kept: Any, *options: Any) -> None:
        """`arguments` are the first that the kernel takes."""

    def forward(self, kernels: Any, context: int, tensors: Any, outputs: list[Tensor], *options: Any) -> None:
        self.run_kernel(kernels, (context, (tensors, None, outputs[0], workspace)), outputs[1:], *options)

    def backward(
        self, kernels: Any, context: int, grad: Tensor, tensors: Any, kept: Any, grads: Any, *options: Any
    ) -> None:
        self.run_kernel(kernels, (context, (tensors, grads, grad, workspace)), kept, *options)
