"""The momentum update of target networks and weight averages."""

import functools
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.autograd.graph import increment_version

from pyrep.ops import _backend
from pyrep.ops._checks import check_device, check_float, check_like, check_number
from pyrep.ops._op import KERNELS, dense, is_wrapper, library, named_range, unobserved, untraced
from pyrep.ops._precision import widened

SIXTEEN_BITS = (torch.bfloat16, torch.float16)

Masters = Iterable[Tensor | None] | None


def ema_update_(
    targets: Iterable[Tensor], sources: Iterable[Tensor], *, decay: float | Tensor, masters: Masters = None
) -> None:
    """`target = decay * target + (1 - decay) * source` for each pair, in place and outside autograd.

    `decay` is a float in [0, 1], or a 0-d tensor. On a GPU that tensor is read by the kernel, so a captured graph
    can vary it. Decays of 0 and 1 are exact. A pair that is listed twice moves once.

    Small steps round away in 16 bits. To keep them, give each 16-bit target a float32 tensor in `masters`, and the
    others None. It holds the unrounded average, and restarts from the target wherever the two disagree.
    """
    _update(_listed("targets", targets), _listed("sources", sources), masters and list(masters), decay, None)


class EmaLists:
    """`ema_update_` for lists that are updated again and again, and so checked only once."""

    def __init__(self, targets: list[Tensor], sources: list[Tensor], masters: list[Tensor | None]) -> None:
        self._lists = targets, sources, masters if any(master is not None for master in masters) else None
        self._plan = _backend.native.EmaPlan(True)

    def update(self, decay: float) -> None:
        _update(*self._lists, decay, self._plan)

    def update_if_unchanged(self, decay: float) -> bool:
        """False, with nothing done, if any tensor has changed its memory, layout, dtype or device.

        Also under a tracer or a tensor mode, which must see the registered op.
        """
        if not untraced():
            return False
        with named_range("pyrep::ema_update_"):
            return _run_directly(*self._lists, checked_decay(decay), None, self._plan)


@torch.no_grad()
def reference(
    targets: Iterable[Tensor], sources: Iterable[Tensor], *, decay: float | Tensor, masters: Masters = None
) -> None:
    targets = list(targets)
    masters = list(masters or [None] * len(targets))
    decay = decay.double() if isinstance(decay, Tensor) and decay.device.type != "mps" else decay
    results = [_blended(*triple, decay) for triple in zip(targets, sources, masters, strict=True)]
    for target, master, result in zip(targets, masters, results, strict=True):
        target.copy_(result)
        if master is not None:
            master.copy_(result)


def _blended(target: Tensor, source: Tensor, master: Tensor | None, decay: float | Tensor) -> Tensor:
    start, end = widened(target), widened(source)
    if master is not None:
        start = master.where(master.to(target.dtype) == target, start)
    if isinstance(decay, Tensor):
        decay = decay.to(start.device)
        return end.where(decay == 0, start.where(decay == 1, start.lerp(end, (1 - decay).to(start.dtype))))
    return end.clone() if decay == 0 else start.clone() if decay == 1 else start.lerp(end, 1 - decay)


def _update(targets: list[Any], sources: list[Any], masters: Any, decay: float | Tensor, plan: Any) -> None:
    masters = masters or None
    if isinstance(decay, Tensor):
        check_float("decay", decay, "")
        value, on_device = 0.0, decay.detach()
    else:
        value, on_device = checked_decay(decay), None
    compiling = torch.compiler.is_compiling()
    if not compiling and unobserved() and _run_directly(targets, sources, masters, value, on_device, plan):
        return
    _check_lists(targets, sources, masters)
    if compiling:  # functionalisation would make a repeated tensor two unrelated ones
        firsts = [i for i, target in enumerate(targets) if not any(target is other for other in targets[:i])]
        targets, sources = [targets[i] for i in firsts], [sources[i] for i in firsts]
        masters = masters and [masters[i] for i in firsts]
    transformed = torch._C._are_functorch_transforms_active()
    if transformed or (not compiling and any(map(is_wrapper, targets + sources))) or not _all_native(targets):
        reference(targets, sources, decay=decay, masters=masters)
    elif targets:
        owners = [i for i, master in enumerate(masters or ()) if master is not None]
        # torch.export cannot take a no_grad block that has no results.
        with nullcontext() if torch.compiler.is_exporting() else torch.no_grad():
            _registered(targets, sources, [masters[i] for i in owners], owners, value, on_device)


def _listed(name: str, tensors: Iterable[Tensor]) -> list[Tensor]:
    if isinstance(tensors, (Tensor, torch.nn.Module)) and not isinstance(tensors, torch.nn.ParameterList):
        raise TypeError(f"{name} must be an iterable of tensors, such as [tensor] or module.parameters()")
    return list(tensors)


def _all_native(targets: list[Tensor]) -> bool:
    return all(_backend.has_kernel(target) for target in targets)


def checked_decay(decay: float) -> float:
    decay = check_number("decay", decay, at_least=0)
    if decay > 1:
        raise ValueError(f"decay must be at most 1, not {decay}")
    return decay


def _check_lists(targets: list[Tensor], sources: list[Tensor], masters: Any) -> None:
    for name, others in (("sources", sources), ("masters", masters or sources)):
        if len(others) != len(targets):
            raise ValueError(f"targets has {len(targets)} tensors, but {name} has {len(others)}")
    for i, target in enumerate(targets):
        name = f"targets[{i}]"
        check_float(name, target)
        check_like(f"sources[{i}]", sources[i], name, target, target.shape)
        if (
            any(step == 0 and size > 1 for size, step in zip(target.shape, target.stride(), strict=True))
            and target.numel()
        ):
            raise ValueError(f"{name} is expanded, so several of its elements share one place in memory")
        if masters and masters[i] is not None:
            check_device(f"masters[{i}]", masters[i], name, target)
            if masters[i].dtype != torch.float32 or target.element_size() != 2 or masters[i].shape != target.shape:
                raise ValueError(f"masters[{i}] must be float32, with the shape of {name}, which must be 16-bit")


@functools.cache
def _recent_plans(kernels: Any) -> deque[Any]:
    return deque(maxlen=8)


def _run_directly(
    targets: list[Any], sources: list[Any], masters: Any, decay: float, on_device: Tensor | None, plan: Any
) -> bool:
    """One native call. False, with nothing changed, unless all are plain, dense, and on one device."""
    if not targets or not isinstance(targets[0], Tensor):
        return False
    if on_device is not None and on_device.is_cpu:
        decay, on_device = checked_decay(on_device.item()), None
    elif on_device is not None:
        on_device = on_device.to(targets[0].device, torch.float64)
    kernels, context = _backend.kernels_for(targets[0])
    lists = targets, sources, masters, decay, on_device
    recent = _recent_plans(kernels)
    # A plan for other tensors gives up at the first pair.
    if not kernels.ema_update(context, (plan,) if plan else tuple(recent), *lists):
        fresh = _backend.native.EmaPlan(False)
        if plan or not kernels.ema_update(context, (fresh,), *lists):
            return False
        recent.appendleft(fresh)
    increment_version(targets)
    if masters:
        increment_version([master for master in masters if master is not None])
    return True


def _kernel(
    targets: list[Tensor],
    sources: list[Tensor],
    present: list[Tensor],
    owners: Sequence[int],
    decay: float,
    on_device: Tensor | None,
) -> None:
    """Any checked lists: a call per device, through contiguous copies where they are needed."""
    by_owner = dict(zip(owners, present, strict=True))
    masters = [by_owner.get(i) for i in range(len(targets))]
    if _run_directly(targets, sources, masters, decay, on_device, None):
        return
    for device in dict.fromkeys(target.device for target in targets):
        here = [i for i, target in enumerate(targets) if target.device == device]
        given = [[tensors[i] for i in here] for tensors in (targets, sources, masters)]
        staged = [[t if t is None else dense(t).as_subclass(Tensor) for t in tensors] for tensors in given]
        if not _run_directly(staged[0], staged[1], staged[2], decay, on_device, None):
            raise ValueError("targets and sources must match, and have memory behind them: was a storage freed?")
        for original, copy in zip(given[0] + given[2], staged[0] + staged[2], strict=True):
            if original is not None and copy is not None and original.data_ptr() != copy.data_ptr():
                original.copy_(copy)


library.define(
    "ema_update_(Tensor(a!)[] targets, Tensor[] sources, Tensor(b!)[] masters, int[] owners, float decay, "
    "Tensor? decay_tensor) -> ()",
    tags=(torch.Tag.pt2_compliant_tag,),
)
library.impl("ema_update_", _disable_dynamo(torch.no_grad()(_kernel)), "CompositeExplicitAutograd")
library.impl("ema_update_", torch.library.fallthrough_kernel, "Negative")  # `dense` resolves lazy negation
torch.library.register_fake("pyrep::ema_update_", lambda *arguments: None, lib=library)
_registered = torch.ops.pyrep.ema_update_.default
KERNELS[_registered] = _kernel
