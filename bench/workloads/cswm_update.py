"""A whole update at the paper's size, against the yardstick's, which does not even draw a batch."""

from functools import partial

import torch

from bench.workload import Workload, update_contenders
from bench.yardstick import plain_updates
from pyrep import data
from pyrep.agents import cswm
from pyrep.agents.cswm import datasets, sampling, update

DIMENSIONS = "world"
SHAPES = ["shapes", "pong", "cubes"]
# Millions of multiply-adds per sample in forward, with the edge network's outer layers moved to the nodes. Backward
# doubles that, except for the first convolution, whose input needs no gradient.
_FIRST_CONV = {"shapes": 0.48, "pong": 77.76, "cubes": 4.32}
_THE_REST = {"shapes": 10.7, "pong": 5.5, "cubes": 122.7}


def set_up(world: str, *, dtype: torch.dtype, device: str) -> Workload:
    config = cswm.configure(env=world, precision="fp32" if dtype == torch.float32 else "bf16")
    episodes = data.collect(world, 120, config.episode_steps)
    model = cswm.WorldModel(config, datasets.spaces_of(config, episodes, None)).to(device)
    learner = update.Learner(model, sampling.Sampler(episodes, config, torch.device(device)))
    flops = 2e6 * config.batch_size * (2 * _FIRST_CONV[world] + 3 * _THE_REST[world])
    return Workload(update_contenders(learner.update, partial(plain_updates.cswm, world), dtype, device), flops)
