"""Records an update once and replays it, since these small networks spend much of their time in Python and launches."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from pyrep.errors import InputError
from pyrep.nn import EMA
from pyrep.run.recording import Recording

Update = Callable[[], dict[str, Tensor]]

# They build what is built on first use: Adam's moments, cuBLAS's workspaces and cuDNN's plans.
FIRST_CALLS = 3


def replayed(update: Update, optimisers: Sequence[Optimizer], graph: str, owner: nn.Module | None = None) -> Update:
    """`update` must have fixed shapes, read nothing back, and take all that varies from tensors changed in place.

    `graph` is the setting of that name. `update` moves each EMA in `owner` once. What a call returns holds until the
    next one.
    """
    groups = [group for optimiser in optimisers for group in optimiser.param_groups]
    device = groups[0]["params"][0].device

    def detached() -> dict[str, Tensor]:
        return {name: value.detach() for name, value in update().items()}

    replay: Update = detached
    if device.type == "cuda" and graph == "on":
        replay = _CudaGraph(detached, groups, device)
    elif device.type == "cpu" and graph != "off":
        replay = _CpuGraph(detached)
    averages = [] if owner is None else [module for module in owner.modules() if isinstance(module, EMA)]

    def counted() -> dict[str, Tensor]:
        """An EMA counts its calls in Python, which a replay skips."""
        counts, outputs = [average.calls for average in averages], replay()
        for average, count in zip(averages, counts, strict=True):
            average.calls = count + 1
        return outputs

    return counted


class _CpuGraph:
    """The first calls are recorded too. So they take the same routes, and a resumed run has the same bits."""

    def __init__(self, update: Update) -> None:
        self._update = update
        self._recordings: list[Recording] = []
        self._replay: Update | None = None

    def __call__(self) -> dict[str, Tensor]:
        if self._replay is not None:
            return self._replay()
        self._recordings.append(latest := Recording(self._update))
        if len(self._recordings) == FIRST_CALLS:
            if latest.reads_values or not latest.matches(self._recordings[-2]):
                raise InputError("the update reads values back, or differs from call to call: give it --graph off")
            self._replay, self._recordings = latest.compiled(), []
        return latest.outputs


class _CudaGraph:
    def __init__(self, update: Update, groups: Sequence[dict[str, object]], device: torch.device) -> None:
        self._update, self._groups, self._calls = update, groups, 0
        self._stream, self._graph = torch.cuda.Stream(device), torch.cuda.CUDAGraph()

    def __call__(self) -> dict[str, Tensor]:
        self._calls += 1
        with torch.cuda.device(self._stream.device):
            if self._calls <= FIRST_CALLS:
                self._stream.wait_stream(torch.cuda.current_stream())
                with torch.cuda.stream(self._stream):
                    self._outputs = self._update()
                torch.cuda.current_stream().wait_stream(self._stream)
                return self._outputs
            if self._calls == FIRST_CALLS + 1:
                for group in self._groups:
                    group["capturable"] = True
                with torch.cuda.graph(self._graph, stream=self._stream):
                    self._outputs = self._update()
            self._graph.replay()
            return self._outputs
