import torch
from torch import Tensor

from bench.workload import Workload, compiled, contenders_for
from pyrep.ops import samples

DIMENSIONS = "stacks,depth,side,channels"
SHAPES = ["256,4,84,1", "128,3,64,3"]


def by_gather(gains: Tensor, frames: Tensor, indices: Tensor, shifts: Tensor) -> Tensor:
    """As the yardstick's update shifts, which leaves the channels first."""
    side = frames.shape[1]
    present = (indices >= 0) & (indices < len(frames))
    x = (frames[indices * present] * present[..., None, None, None]).permute(0, 1, 4, 2, 3).flatten(1, 2)
    ys, xs = (torch.arange(side, device=x.device) + shifts.T[..., None]).clamp(0, side - 1)
    return x.gather(2, ys[:, None, :, None].expand_as(x)).gather(3, xs[:, None, None].expand_as(x)) * gains.view(
        -1, 1, 1, 1
    )


def set_up(stacks: int, depth: int, side: int, channels: int, *, dtype: torch.dtype, device: str) -> Workload:
    sample = samples.stack_frames(stacks, depth, side, side, channels, frames=2000).to(dtype, device)
    contenders = contenders_for(sample, gather=by_gather, gather_compiled=compiled(by_gather))
    return Workload(contenders, traffic=stacks * depth * side**2 * channels * (1 + dtype.itemsize))
