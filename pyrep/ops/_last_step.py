"""Notes the step in which a call ends, so that later calls like it can go straight there."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from pyrep.ops._checks import check_storage

_CHANNELS_LAST, _CHANNELS_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)


class Step(NamedTuple):
    function: Callable[..., Tensor]
    tensors: Sequence[Tensor | None]
    result: Tensor
    """Equal to `function(*tensors)`."""


heard_steps: ContextVar[list[Step] | None] = ContextVar("heard_steps", default=None)
"""While this is a list, steps add themselves to it."""


@contextmanager
def listening() -> Iterator[list[Step]]:
    steps: list[Step] = []
    token = heard_steps.set(steps)
    try:
        yield steps
    finally:
        heard_steps.reset(token)


@dataclass(frozen=True, slots=True)
class LastStep:
    function: Callable[..., Tensor]
    sources: list[int | None]
    """Which of the call's tensors each of the function's is."""
    turned: list[int]
    """The function's tensors that are viewed as channels last."""
    turns_result: bool

    def __call__(self, given: Sequence[Tensor]) -> Tensor:
        tensors: list[Any] = [None if source is None else given[source] for source in self.sources]
        for place in self.turned:
            check_storage("a tensor", tensors[place])
            tensors[place] = tensors[place].permute(*_CHANNELS_LAST)
        result = self.function(*tensors)
        return result.permute(*_CHANNELS_FIRST) if self.turns_result else result


def last_step(steps: list[Step], given: Sequence[Tensor], result: Tensor) -> LastStep | None:
    """None unless there was one step, which took the `given` tensors in their order and gave the call's result."""
    if len(steps) != 1:
        return None
    function, taken, out = steps[0]
    places = [place for place, tensor in enumerate(taken) if tensor is not None]
    if len(places) != len(given) or not _is_view(result, out, _CHANNELS_FIRST):
        return None
    turned = {place: tensor for place, tensor in zip(places, given, strict=True) if taken[place] is not tensor}
    if not all(_is_view(taken[place], tensor, _CHANNELS_LAST) for place, tensor in turned.items()):
        return None
    sources = [None if tensor is None else places.index(place) for place, tensor in enumerate(taken)]
    return LastStep(function, sources, list(turned), result is not out)


def _is_view(view: Any, tensor: Tensor, order: tuple[int, ...]) -> bool:
    """Whether `view` is the tensor itself, or the tensor with its dimensions in this order."""
    return view is tensor or (tensor.dim() == len(order) and view.is_set_to(tensor.permute(order)))
