import copy
import importlib.util
from collections.abc import Callable

import torch
from torch import Tensor, nn

from bench.workload import Contender, Workload
from bench.yardstick import plain_ops
from pyrep import ops
from pyrep.nn import EMA
from pyrep.ops.samples import relative_error

DIMENSIONS = "tensors,elements"
SHAPES = ["300,1000", "12,20000", "160,160000", "4,16000000"]
DECAY = 0.75


@torch.no_grad()
def loop(targets: list[Tensor], sources: list[Tensor], *, decay: float) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.lerp_(source, 1 - decay)


def set_up(count: int, size: int, *, dtype: torch.dtype, device: str) -> Workload:
    model = nn.ParameterList(torch.randn(size, dtype=dtype, device=device) for _ in range(count))
    sources = list(model)

    def contender(targets: list[Tensor], update: Callable[[], object]) -> Contender:
        @torch.no_grad()
        def error() -> float:
            torch._foreach_zero_(targets)
            update()
            return relative_error(torch.cat(targets), torch.cat(sources).double() * (1 - DECAY))

        return Contender(update, update, error)

    def on_lists(function: Callable[..., None]) -> Contender:
        targets = list(copy.deepcopy(model))
        return contender(targets, lambda: function(targets, sources, decay=DECAY))

    ours = EMA(model, decay=DECAY)
    contenders = {
        "pyrep": on_lists(ops.ema_update_),
        "pyrep nn.EMA": contender(list(ours.module), ours.update),
        "eager": on_lists(plain_ops.ema_update_),
        "loop": on_lists(loop),
    }
    if importlib.util.find_spec("ema_pytorch"):  # an offline GPU machine may lack it
        from ema_pytorch import EMA as Theirs

        theirs = Theirs(model, beta=DECAY, min_value=DECAY, update_after_step=0, update_every=1, use_foreach=True)
        for _ in range(2):  # its first updates only copy
            theirs.update()
        contenders["ema-pytorch"] = contender(list(theirs.ema_model), theirs.update)
    return Workload(contenders, traffic=3 * count * sources[0].nbytes)
