"""What an op gives the runner."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from pyrep import ops
from pyrep.ops.samples import Sample, probe, relative_error, with_gradients
from pyrep.run.graphs import FIRST_CALLS

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@dataclass
class Contender:
    forward: Callable[[], object]
    step: Callable[[], object]
    """Forward and backward."""
    error: Callable[[], float] | None
    """Against the reference in float64. None where there is nothing to compare."""


@dataclass
class Workload:
    contenders: dict[str, Contender]
    """Ours have names that start with "pyrep". The others are baselines."""
    flops: float = 0
    """The necessary matrix arithmetic of a step."""
    traffic: float = 0
    """The bytes that a step must read and write."""


def compiled(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return torch.compile(function, fullgraph=True, dynamic=False)


def contenders_for(
    sample: Sample, eager: Callable[..., Tensor] | None = None, **others: Callable[..., Tensor]
) -> dict[str, Contender]:
    """Ours, a plain version (the reference by default), both compiled, and any others, on one sample."""
    ours, eager = partial(sample.call, ops), eager or partial(sample.call, ops.reference)
    functions = {"pyrep": ours, "pyrep compiled": compiled(ours), "eager": eager, "compiled": compiled(eager)}
    functions |= {name.replace("_", " "): function for name, function in others.items()}
    expected = sample.expected()
    return {name: _contender(function, sample.tensors, expected) for name, function in functions.items()}


def passes(function: Callable[..., Tensor], tensors: Sequence[Tensor]) -> tuple[Callable[[], Any], Callable[[], Any]]:
    """Forward, and forward with backward."""
    leaves, forward = [tensor for tensor in tensors if tensor.requires_grad], partial(function, *tensors)
    grad = probe(forward())
    return forward, (lambda: torch.autograd.grad(forward(), leaves, grad)) if leaves else forward


def _contender(function: Callable[..., Tensor], tensors: Sequence[Tensor], expected: list[Tensor]) -> Contender:
    forward, step = passes(function, tensors)

    def error() -> float:
        pairs = zip(with_gradients(forward(), tensors), expected, strict=True)
        return max(relative_error(actual, exact.to(actual.dtype)) for actual, exact in pairs)

    return Contender(forward, step, error)


def update_contenders(
    ours: Callable[[str], Callable[[], object]],
    yardstick: Callable[..., Callable[[], None]],
    dtype: torch.dtype,
    device: str,
) -> dict[str, Contender]:
    """Our whole update beside the yardstick's. They train different random models, so no values are compared.

    `ours` builds an update for a value of the setting `graph`.
    """

    def theirs(transform: Callable[..., Any]) -> Callable[[], None]:
        autocast = torch.autocast(torch.device(device).type, dtype, enabled=dtype != torch.float32)
        with torch.device(device):
            return yardstick(lambda function: autocast(transform(function)))

    updates = {"pyrep": ours("on")}
    if device != "cpu":
        with patch("pyrep.run.graphs.STREAMS", 1):
            updates["pyrep, one stream"] = ours("on")
        updates["pyrep, no graph"] = ours("off")
    for update in updates.values():
        for _ in range(FIRST_CALLS + 1):  # which record it
            update()
    updates |= {"eager": theirs(lambda function: function), "compiled": theirs(torch.compile)}
    if device != "cpu":
        updates["compiled, with graphs"] = theirs(partial(torch.compile, mode="reduce-overhead"))
    # One callable for both, so that it is timed once.
    return {name: Contender(update, update, None) for name, update in updates.items()}
