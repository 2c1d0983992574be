"""The fused update for `torch.optim.swa_utils.AveragedModel`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from pyrep.nn.schedules import Schedule
from pyrep.ops.ema_update import SIXTEEN_BITS, checked_decay, ema_update_


def ema_multi_avg_fn(decay: float | Schedule = 0.999) -> Callable[[Sequence[Tensor], Sequence[Tensor], Any], None]:
    """A `multi_avg_fn` that copies integers and averages 16 bits in float32."""
    return _MultiAverage(decay if callable(decay) else checked_decay(decay))


class _MultiAverage:
    def __init__(self, decay: float | Schedule) -> None:
        self.decay = decay
        # AveragedModel passes new views each time, so an average is known only by its memory.
        self.masters: dict[tuple[torch.device, int, torch.Size], Tensor] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {"decay": self.decay, "masters": {}}

    @torch.no_grad()
    def __call__(self, averages: Sequence[Tensor], sources: Sequence[Tensor], count: Any) -> None:
        # AveragedModel calls once per device and dtype, and its first update is a copy that it makes itself.
        dtype = averages[0].dtype
        if dtype.is_complex:
            averages, sources = ([torch.view_as_real(t) for t in tensors] for tensors in (averages, sources))
        elif not dtype.is_floating_point:
            torch._foreach_copy_(list(averages), list(sources))
            return
        masters = [self._master(average) for average in averages] if dtype in SIXTEEN_BITS else None
        decay = self.decay(int(count) - 1) if callable(self.decay) else self.decay
        ema_update_(averages, sources, decay=decay, masters=masters)

    def _master(self, average: Tensor) -> Tensor:
        key = average.device, average.data_ptr(), average.shape
        if key not in self.masters:
            self.masters[key] = average.float()
        return self.masters[key]
