"""An exponential moving average of a model."""

import copy
from itertools import chain
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo

from pyrep.nn.schedules import Schedule
from pyrep.ops._backend import native
from pyrep.ops.ema_update import SIXTEEN_BITS, EmaLists, checked_decay


class EMA(nn.Module):
    """Keeps an averaged copy of `model` in `.module`, and moves it at each `.update()`.

    `model` is followed, not owned: it is no part of this module's parameters or state dict. The copy is in eval
    mode and takes no gradients. It follows the model to other devices and dtypes, and 16-bit tensors are averaged
    in float32.

    Args:
        decay: The weight of the old average, or a schedule of it such as `power_warmup(0.999)`.
        update_every: Only every n-th call to `update` acts. The decay applies per action.
        update_after: During this many first calls, the model is copied instead of averaged.
        buffers: What happens to floating-point buffers. Integer tensors are always copied.
        device: Keeps the copy there, wherever the model is.
    """

    def __init__(
        self,
        model: nn.Module,
        *,
        decay: float | Schedule = 0.999,
        update_every: int = 1,
        update_after: int = 0,
        buffers: Literal["average", "copy"] = "average",
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        if update_every < 1 or update_after < 0:
            raise ValueError(
                f"update_every must be at least 1 and update_after at least 0, not {update_every} and {update_after}"
            )
        if buffers not in ("average", "copy"):
            raise ValueError(f"buffers must be 'average' or 'copy', not {buffers!r}")
        self.decay = decay if callable(decay) else checked_decay(decay)
        self.update_every, self.update_after, self.buffer_rule, self.device = (
            update_every,
            update_after,
            buffers,
            device,
        )
        self.module = copy.deepcopy(model).requires_grad_(False).eval().to(device)
        self.calls = 0
        self._followed: tuple[nn.Module, dict[int, Any]] = model, {}  # in a tuple, so that it is not a child
        self._masters: dict[str, Tensor] = {}
        self._pairing: _Pairing | None = None

    @property
    def model(self) -> nn.Module:
        model, copies = self._followed
        if copies:
            self._followed = copies.get(id(model), model), {}
        return self._followed[0]

    @property
    def current_decay(self) -> float:
        """The decay of the next update that acts."""
        actions = self.calls // self.update_every - self.update_after // self.update_every
        return 0.0 if actions < 0 else self.decay(actions) if callable(self.decay) else self.decay

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def train(self, mode: bool = True) -> "EMA":
        """Leaves the copy's mode alone: training would let its BatchNorm overwrite the averaged statistics."""
        self.training = mode
        return self

    @_disable_dynamo
    def update(self, model: nn.Module | None = None) -> None:
        """Call after each optimiser step. If `model` is given, it is followed from now on."""
        if model is not None:
            self._followed = model, {}
        if (self.calls + 1) % self.update_every == 0:
            self._move(self.current_decay)
        self.calls += 1

    def reset(self) -> None:
        """Restarts the average from the model as it is now, and the schedule from its beginning."""
        self._move(0.0)
        self.calls = 0

    def _move(self, decay: float) -> None:
        if self._pairing is None or not self._pairing.try_update(self.model, self.module, decay):
            with torch.inference_mode(False), torch.no_grad():
                self._pairing = _Pairing(self)
                self._pairing.update(decay)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        # Not buffers, since casting the module must not round the masters.
        destination[f"{prefix}calls"] = torch.tensor(self.calls, device="cpu")
        destination.update({f"{prefix}masters.{name}": master for name, master in self._masters.items()})

    def _load_from_state_dict(
        self, state: Any, prefix: str, metadata: Any, strict: bool, missing: Any, *rest: Any
    ) -> None:
        if f"{prefix}calls" in state:
            self.calls = int(state.pop(f"{prefix}calls"))
        else:
            missing.append(f"{prefix}calls")
        keys = [key for key in state if key.startswith(f"{prefix}masters.")]
        self._masters = {key.removeprefix(f"{prefix}masters."): state.pop(key).clone() for key in keys}
        self._pairing = None
        super()._load_from_state_dict(state, prefix, metadata, strict, missing, *rest)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_pairing": None, "_followed": (self.model, {})}

    def __deepcopy__(self, memo: dict[int, Any]) -> "EMA":
        """The copy follows the model's copy if the same call makes one, even later, and otherwise the model."""
        clone = memo[id(self)] = type(self).__new__(type(self))
        clone.__setstate__(copy.deepcopy(self.__getstate__() | {"_followed": None}, memo))
        clone._followed = self.model, memo
        return clone

    def extra_repr(self) -> str:
        return f"decay={self.decay}, update_every={self.update_every}, update_after={self.update_after}"


class _Pairing:
    """The two models' tensors, matched by name once, and a quick test of whether that still holds."""

    def __init__(self, ema: EMA) -> None:
        self.roots = ema.model, ema.module
        sources = _named_tensors(ema.model)
        _check_same_structure(_named_tensors(ema.module), sources)
        averaged: dict[str, tuple[Tensor, Tensor]] = {}
        self.copied: list[tuple[Tensor, Tensor]] = []
        copied_buffers = dict(ema.module.named_buffers()) if ema.buffer_rule == "copy" else {}
        for name, target in chain(ema.module.named_parameters(), ema.module.named_buffers()):  # shared ones once
            source = sources[name]
            _follow(name, target, source, ema)
            if source.is_complex():
                averaged[name] = torch.view_as_real(target), torch.view_as_real(source.detach())
            elif source.is_floating_point() and name not in copied_buffers:
                averaged[name] = target, source
            else:
                self.copied.append((target, source))
        self.lists = EmaLists(
            [target for target, _ in averaged.values()],
            [source.to(target.device) for target, source in averaged.values()],
            [ema._masters.get(name) for name in averaged],
        )
        # Sources on another device are fetched for each update, and complex views are made again.
        self.reusable = ema.device is None and not any(source.is_complex() for source in sources.values())

        modules = [module for root in self.roots for module in root.modules()]
        self.tables = [table for m in modules for table in (m._parameters, m._buffers, m._modules)]
        self.members = [member for table in self.tables for member in table.values()]

    def try_update(self, model: nn.Module, module: nn.Module, decay: float) -> bool:
        same_tensors = self.roots == (model, module) and native.dicts_hold(self.tables, self.members)
        if not (self.reusable and same_tensors and self.lists.update_if_unchanged(decay)):
            return False
        self._copy()
        return True

    def update(self, decay: float) -> None:
        self.lists.update(decay)
        self._copy()

    def _copy(self) -> None:
        if self.copied:
            with torch.no_grad():
                targets, sources = zip(*self.copied, strict=True)
                torch._foreach_copy_(targets, sources)


def _named_tensors(module: nn.Module) -> dict[str, Tensor]:
    return dict(module.named_parameters(remove_duplicate=False)) | dict(module.named_buffers(remove_duplicate=False))


def _check_same_structure(targets: dict[str, Tensor], sources: dict[str, Tensor]) -> None:
    for name in sorted(targets.keys() | sources.keys()):
        shapes = [list(tensors[name].shape) if name in tensors else "absent" for tensors in (sources, targets)]
        if shapes[0] != shapes[1]:
            raise ValueError(f"{name} is {shapes[0]} in the model, but {shapes[1]} in its average. Make a new EMA.")


def _follow(name: str, target: Tensor, source: Tensor, ema: EMA) -> None:
    """Gives the target its source's device, dtype and layout, and a master if that dtype needs one."""
    device, master = torch.device(ema.device or source.device), ema._masters.pop(name, None)
    exact = target.detach()
    if master is not None:
        master = master.to(target.device)
        exact = master.where(master.to(target.dtype) == target, target)
    if target.dtype != source.dtype or target.stride() != source.stride() or target.to(device) is not target:
        target.data = torch.empty_like(source, device=device).copy_(exact)
    if source.dtype in SIXTEEN_BITS:
        ema._masters[name] = torch.empty_like(target, dtype=torch.float32).copy_(exact)
