"""A whole update at the paper's size, against the yardstick's, which does not even draw a batch."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from bench.workload import Workload, update_contenders
from bench.yardstick import plain_updates
from pyrep import data
from pyrep.agents import cswm
from pyrep.agents.cswm import datasets, sampling, update

DIMENSIONS = "world"
SHAPES = ["shapes", "pong", "cubes"]
# Millions of multiply-adds per sample in forward, with the edge network's outer layers moved to the nodes. Backward
# doubles that, except for the first convolution, whose input needs no gradient. In Pong, only the 3.5% of values
# that move need that one.
_FIRST_CONV = {"shapes": 0.48, "pong": 0.035 * 77.76, "cubes": 4.32}
_THE_REST = {"shapes": 10.7, "pong": 5.5, "cubes": 122.7}


def set_up(world: str, *, dtype: torch.dtype, device: str) -> Workload:
    config = cswm.configure(env=world, precision="fp32" if dtype == torch.float32 else "bf16")
    episodes = data.collect(world, 120, config.episode_steps)

    def ours(graph: Any) -> Callable[[], object]:
        model = cswm.WorldModel(replace(config, graph=graph), datasets.spaces_of(config, episodes, None)).to(device)
        return update.Learner(model, sampling.Sampler(episodes, config, torch.device(device))).update

    flops = 2e6 * config.batch_size * (2 * _FIRST_CONV[world] + 3 * _THE_REST[world])
    return Workload(update_contenders(ours, partial(plain_updates.cswm, world), dtype, device), flops)
