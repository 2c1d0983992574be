"""An op's passes under autograd, for calls whose tensors are all of the same kinds."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from pyrep.ops import _backend
from pyrep.ops._workspace import workspace


class RepeatedOp:
    """Stands in for an `Op`. A pass that is one kernel launch is checked and laid out only the first time."""

    def __init__(self, op: Any) -> None:
        self._op = op
        self._shortcuts: dict[Any, Any] = {}
        self.registered_backward, self.reference_backward = op.registered_backward, op.reference_backward

    def run(self, tensors: Any, options: Any) -> list[Tensor]:
        return self._launch("forward", tensors, lambda: self._op.run(tensors, options))

    def run_backward(self, grad: Tensor, tensors: Any, kept: Any, needs: Sequence[bool], options: Any) -> Any:
        inputs = *tensors, *kept, grad
        return self._launch(needs, inputs, lambda: self._op.run_backward(grad, tensors, kept, needs, options))

    def _launch(self, key: Any, inputs: Any, compute: Callable[[], Any]) -> Any:
        if key not in self._shortcuts:
            results, self._shortcuts[key] = _backend.native.find_shortcut(compute, inputs)
            return results
        shortcut = self._shortcuts[key]
        return (shortcut and shortcut.run(inputs, torch.get_num_threads(), workspace)) or compute()
