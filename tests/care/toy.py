"""Tiny multi-task problems."""

from functools import partial

import gymnasium
import numpy as np
import torch

from pyrep.agents import care
from pyrep.agents.care.model import Spaces
from pyrep.agents.care.text import DESCRIPTIONS
from pyrep.agents.care.update import Learner
from pyrep.data.task_replay import TaskReplay
from pyrep.run.typed_files import read_toml

SHIPPED = read_toml(DESCRIPTIONS)
SMALL = {"width": 32, "depth": 2, "context_size": 16, "module_width": 16, "modules": 2, "batch_per_task": 32}


class Echo(gymnasium.Env):
    """Shows -1 or 1, and wants that times `sign` back. The state tells the sign only if it is `visible`."""

    observation_space = gymnasium.spaces.Box(-1, 1, (2,))
    action_space = gymnasium.spaces.Box(-2, 2, (1,))

    def __init__(self, sign=1, visible=False, turns=1):
        self.sign, self.visible, self.turns = sign, visible, turns

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = self.turns
        return self.show(), {}

    def show(self):
        self.shown = self.np_random.choice([-1, 1])
        return np.float32([self.shown, self.sign * self.visible])

    def step(self, action):
        miss, self.left = abs(action[0] - self.sign * self.shown), self.left - 1
        return self.show(), -miss, not self.left, False, {"success": miss < 0.7}


def echo_tasks(**options):
    texts = SHIPPED["door-open-v3"], SHIPPED["door-close-v3"]
    pairs = zip(("same", "opposite"), texts, (1, -1), strict=True)
    return [care.Task(name, text, partial(Echo, sign, **options)) for name, text, sign in pairs]


def learner_for(device="cpu", **settings):
    torch.manual_seed(0)
    config, random = care.configure(**SMALL | settings), np.random.default_rng(0)
    replay = TaskReplay(40, 3, 5, 2, scale_rewards=False, device=torch.device(device))
    for _ in range(40):
        states, next_states = random.normal(size=(2, 3, 5))
        replay.add(states, random.uniform(-1, 1, (3, 2)), random.normal(size=3), next_states, random.random(3) < 0.2)
    agent = care.Agent(config, Spaces(5, 2, dict.fromkeys("abc", ""), 3, 12), torch.randn(3, 12))
    return Learner(agent.to(device), replay)
