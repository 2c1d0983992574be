"""A whole update, sampled from a full replay buffer, against the yardstick's on a fixed batch."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from bench.workload import Workload, update_contenders
from bench.yardstick import plain_updates
from pyrep.agents import mpr
from pyrep.agents.mpr.model import Spaces
from pyrep.agents.mpr.update import Learner, new_replay

DIMENSIONS = "entries"
SHAPES = ["100000"]


def set_up(entries: int, *, dtype: torch.dtype, device: str) -> Workload:
    config, random = mpr.configure(precision="fp32" if dtype == torch.float32 else "bf16"), np.random.default_rng(0)
    replay = new_replay(config, (84, 84, 1), entries, torch.device(device))
    frames = random.integers(256, size=(1000, 84, 84, 1), dtype=np.uint8)
    for step in range(entries):
        replay.add(frames[step % 1000], step % 6, float(step % 50 == 0), step % 300 == 299)

    def ours(graph: Any) -> Callable[[], object]:
        return Learner(mpr.Agent(replace(config, graph=graph), Spaces(1, 6)).to(device), replay).update

    return Workload(update_contenders(ours, plain_updates.mpr, dtype, device), flops=11e9)
