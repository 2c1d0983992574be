"""Replays an update as one CUDA graph, since on a GPU these small networks spend their time in launches."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

Update = Callable[[], dict[str, Tensor]]

# They build what is built on first use: Adam's moments, cuBLAS's workspaces and cuDNN's plans.
EAGER_CALLS = 3


def replayed(update: Update, optimisers: Sequence[Optimizer], *, enabled: bool) -> Update:
    """`update` must have fixed shapes, read nothing back, and take all that varies from tensors changed in place.

    What a call returns holds until the next one.
    """
    on_gpu = optimisers[0].param_groups[0]["params"][0].is_cuda
    return _Replayed(update, optimisers) if enabled and on_gpu else update


class _Replayed:
    def __init__(self, update: Update, optimisers: Sequence[Optimizer]) -> None:
        self._update, self._calls = update, 0
        self._groups = [group for optimiser in optimisers for group in optimiser.param_groups]
        self._stream = torch.cuda.Stream(self._groups[0]["params"][0].device)
        self._graph = torch.cuda.CUDAGraph()

    def __call__(self) -> dict[str, Tensor]:
        self._calls += 1
        with torch.cuda.device(self._stream.device):
            if self._calls <= EAGER_CALLS:
                self._stream.wait_stream(torch.cuda.current_stream())
                with torch.cuda.stream(self._stream):
                    self._outputs = self._detached()
                torch.cuda.current_stream().wait_stream(self._stream)
                return self._outputs
            if self._calls == EAGER_CALLS + 1:
                for group in self._groups:
                    group["capturable"] = True
                with torch.cuda.graph(self._graph, stream=self._stream):
                    self._outputs = self._detached()
            self._graph.replay()
            return self._outputs

    def _detached(self) -> dict[str, Tensor]:
        return {name: value.detach() for name, value in self._update().items()}
