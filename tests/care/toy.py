"""Tiny multi-task problems."""

from functools import partial

import gymnasium
import numpy as np

from pyrep.agents import care
from pyrep.agents.care.text import DESCRIPTIONS
from pyrep.run.typed_files import read_toml

SHIPPED = read_toml(DESCRIPTIONS)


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
