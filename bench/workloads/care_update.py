"""A whole update, sampled from a replay buffer, against the yardstick's CARE on a fixed batch."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from bench.workload import Workload, update_contenders
from bench.yardstick import plain_updates
from pyrep.agents import care
from pyrep.agents.care.model import Spaces
from pyrep.agents.care.update import Learner
from pyrep.data.task_replay import TaskReplay

DIMENSIONS = "tasks,preset"
SHAPES = ["10,paper"]


def set_up(tasks: int, preset: str, *, dtype: torch.dtype, device: str) -> Workload:
    config = care.configure(preset=preset, precision="fp32" if dtype == torch.float32 else "bf16")
    replay = TaskReplay(20_000, tasks, 39, 4, scale_rewards=False, device=torch.device(device))
    random = np.random.default_rng(0)
    for _ in replay.rows:
        states, next_states = random.normal(size=(2, tasks, 39))
        replay.add(states, random.uniform(-1, 1, (tasks, 4)), random.random(tasks), next_states, np.zeros(tasks))
    spaces = Spaces(39, 4, dict.fromkeys(map(str, range(tasks)), ""), tasks, 768)

    def ours(graph: Any) -> Callable[[], object]:
        return Learner(
            care.Agent(replace(config, graph=graph), spaces, torch.randn(tasks, 768)).to(device), replay
        ).update

    yardstick = partial(plain_updates.care, tasks=tasks, encoders=6 if tasks <= 10 else 10)
    return Workload(update_contenders(ours, yardstick, dtype, device), flops=1.48e9 * tasks)
