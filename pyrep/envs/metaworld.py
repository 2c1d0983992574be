"""Meta-World's tasks, without its wrappers. A reset's seed picks the goal, so an episode can be played again."""

import pickle
import re
import zlib
from typing import Any

import gymnasium
import numpy as np

from pyrep.extras import from_extra

MAX_STEPS = 500
MT10 = tuple(
    f"{name}-v3"
    for name in (
        *("reach", "push", "pick-place", "door-open", "drawer-open", "drawer-close"),
        *("button-press-topdown", "peg-insert-side", "window-open", "window-close"),
    )
)
"""Written out, so that reports need no Meta-World."""


def _catalogue() -> Any:
    return from_extra("metaworld", "metaworld.env_dict")


def canonical(name: str) -> str:
    """How Meta-World would write a task that is typed as Door_Open, door open or door-open-v2."""
    return re.sub(r"(-v[123])?$", "-v3", re.sub(r"[\s_]+", "-", name.strip().lower()), count=1)


class MetaWorldTask(gymnasium.Env[Any, Any]):
    """One task with v2 rewards and a visible goal. `reset(seed=s)` starts goal `s % goals`.

    The goals follow from `seed` and the task's name alone, whatever other tasks there are. NumPy's global generator,
    and Meta-World's global goal count, are neither read nor changed.
    """

    def __init__(self, name: str, seed: int, goals: int = 50, render_mode: str | None = None) -> None:
        self.env = _catalogue().ALL_V3_ENVIRONMENTS[name](
            reward_function_version="v2", render_mode=render_mode, camera_name=render_mode and "corner2"
        )
        self.name, self.goals, self.render_mode = name, goals, render_mode
        self._seed, self._variations = (seed, zlib.crc32(name.encode())), {}  # type: ignore[var-annotated]
        # Its own observation space gives the goal the bounds [0, 0].
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, self.env.observation_space.shape, np.float64)
        self.action_space = self.env.action_space

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        goal = int(self.np_random.integers(self.goals)) if seed is None else seed % self.goals
        self.env.set_task(self.variation(goal))
        return self.env.reset()

    def variation(self, goal: int) -> Any:
        """As `metaworld.Task`. Only the task's own reset knows which draws it accepts, so it makes them."""
        if goal not in self._variations:
            env = self.env
            env.np_random = np.random.default_rng((*self._seed, goal))
            env._freeze_rand_vec, env.seeded_rand_vec = False, True
            env.reset_model()
            data = {"env_cls": type(env), "rand_vec": env._last_rand_vec, "partially_observable": False}
            self._variations[goal] = from_extra("metaworld", "metaworld").Task(self.name, pickle.dumps(data))
        return self._variations[goal]

    def step(self, action: Any) -> Any:
        return self.env.step(action)

    def render(self) -> Any:
        return self.env.render()[::-1]  # this camera hangs upside down

    def close(self) -> None:
        self.env.close()
        self.env.mujoco_renderer = None  # left until Python exits, its finaliser prints a traceback
