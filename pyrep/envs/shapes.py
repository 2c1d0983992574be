"""Draws the 2D shapes world, pixel for pixel as the C-SWM paper's data has it."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyrep.envs.palette import palette

CELL = 10
_COLOURS = [(228, 26, 28), (55, 126, 184), (77, 175, 74), (152, 78, 163), (255, 127, 0)]


def _masks() -> NDArray[np.bool_]:
    row, column = np.mgrid[:CELL, :CELL]
    circle = (row - 5) ** 2 + (column - 5) ** 2 < 25
    triangle = (5 - row / 2 <= column) & (column < 5 + row / 2)
    return np.stack([circle, triangle, np.ones_like(circle)])


class ShapesRenderer:
    def __init__(self, size: int, objects: int) -> None:
        self.size = size
        self.image_shape = (CELL * size, CELL * size, 3)
        self.sprites = _masks()[np.arange(objects) % 3, ..., None] * palette(_COLOURS, objects)[:, None, None]

    def __call__(self, positions: NDArray[Any]) -> NDArray[np.uint8]:
        """[N, objects, 2] cells as [N, H, W, 3] frames."""
        frames = np.zeros((len(positions), self.size, CELL, self.size, CELL, 3), np.uint8)
        frames[np.arange(len(positions))[:, None], positions[..., 0], :, positions[..., 1]] = self.sprites
        return frames.reshape(-1, *self.image_shape)
