"""Records an update once and replays it, since these small networks spend much of their time in Python and launches."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from pyrep.errors import InputError
from pyrep.nn import EMA
from pyrep.pixels import Array
from pyrep.run.branching import Branching
from pyrep.run.recording import Recording

Update = Callable[[], dict[str, Tensor]]

# They build what is built on first use: Adam's moments, cuBLAS's handles and cuDNN's plans.
FIRST_CALLS = 3
STREAMS = 16
"""How many ops a CUDA graph may run side by side."""


def replayed(
    update: Update,
    device: torch.device,
    graph: str,
    optimisers: Sequence[Optimizer] = (),
    owner: nn.Module | None = None,
) -> Update:
    """`update` must have fixed shapes, read nothing back, and take all that varies from tensors changed in place.

    `graph` is the setting of that name. `update` moves each EMA in `owner` once. What a call returns holds until the
    next one.
    """

    def detached() -> dict[str, Tensor]:
        return {name: value.detach() for name, value in update().items()}

    replay: Update = detached
    if device.type == "cuda" and graph == "on":
        replay = _CudaGraph(detached, optimisers, device)
    elif device.type == "cpu" and graph == "on":
        replay = _CpuGraph(detached)
    averages = [] if owner is None else [module for module in owner.modules() if isinstance(module, EMA)]

    def counted() -> dict[str, Tensor]:
        """An EMA counts its calls in Python, which a replay skips."""
        counts, outputs = [average.calls for average in averages], replay()
        for average, count in zip(averages, counts, strict=True):
            average.calls = count + 1
        return outputs

    return counted


def replayed_policy(
    policy: Callable[[Tensor], Tensor], example: Array, device: torch.device, graph: str
) -> Callable[[Array], Array]:
    """The same for choosing actions, from arrays like `example`."""
    inputs = torch.tensor(example, device=device)
    replay = replayed(torch.no_grad()(lambda: {"actions": policy(inputs)}), device, graph)

    def act(observations: Array) -> Array:
        inputs.copy_(torch.from_numpy(observations), non_blocking=True)
        return replay()["actions"].cpu().numpy()

    return act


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


@contextmanager
def _own_workspaces() -> Iterator[None]:
    """Makes a capture allocate cuBLAS's workspaces in its graph's memory, and share them with nothing later.

    torch frees the shared ones under a live graph, when `torch.compile` records a graph or another is deleted.
    """
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()


class _CudaGraph:
    """The first calls branch too, so that they take the same routes and prepare every stream."""

    def __init__(self, update: Update, optimisers: Sequence[Optimizer], device: torch.device) -> None:
        self._update, self._optimisers, self._calls = update, optimisers, 0
        self._streams, self._graph = [torch.cuda.Stream(device) for _ in range(STREAMS)], torch.cuda.CUDAGraph()

    def __call__(self) -> dict[str, Tensor]:
        self._calls += 1
        first, caller = self._streams[0], torch.cuda.current_stream(self._streams[0].device)
        if self._calls <= FIRST_CALLS:
            first.wait_stream(caller)
            with torch.cuda.stream(first):
                self._outputs = self._branched()
            caller.wait_stream(first)
            return self._outputs
        if self._calls == FIRST_CALLS + 1:
            self._set_capturable(True)
            with _own_workspaces(), torch.cuda.device(first.device), torch.cuda.graph(self._graph, stream=first):
                self._outputs = self._branched()
            self._set_capturable(False)
        self._graph.replay()
        return self._outputs

    def _branched(self) -> dict[str, Tensor]:
        with Branching(self._streams):
            return self._update()

    def _set_capturable(self, capturable: bool) -> None:
        """Fused Adam is the same either way, but it refuses a capture without this, and warns outside one."""
        for optimiser in self._optimisers:
            for group in optimiser.param_groups:
                group["capturable"] = capturable
