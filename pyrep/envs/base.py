"""What the built-in Gymnasium environments share."""

from typing import Any

import gymnasium
import numpy as np
from numpy.typing import NDArray

from pyrep.errors import InputError

Pixels = NDArray[np.uint8]


class PixelEnv(gymnasium.Env[Pixels, int]):
    """Observations are uint8 [H, W, C], and `info["positions"]` has each object's true position. There is no reward."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 5}  # noqa: RUF012

    def __init__(self, image_shape: tuple[int, ...], actions: int, render_mode: str | None) -> None:
        self.observation_space = gymnasium.spaces.Box(0, 255, image_shape, np.uint8)
        self.action_space: Any = gymnasium.spaces.Discrete(actions)
        self.render_mode = render_mode

    def observe(self) -> tuple[Pixels, dict[str, Any]]:
        raise NotImplementedError

    def check_action(self, action: int) -> None:
        if not self.action_space.contains(action):
            raise InputError(f"action must be an integer from 0 to {self.action_space.n - 1}, not {action!r}")

    def render(self) -> Any:
        return self.observe()[0][..., -3:] if self.render_mode else None
