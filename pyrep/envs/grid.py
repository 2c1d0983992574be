"""Objects on a grid, which move one cell at a time and block each other. From the C-SWM paper."""

from collections.abc import Callable
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from pyrep.envs.base import PixelEnv, Pixels
from pyrep.envs.cubes import CubesRenderer
from pyrep.envs.shapes import ShapesRenderer
from pyrep.errors import InputError

Look = Literal["shapes", "cubes"]
Cells = NDArray[np.int64]

MOVES = np.array([[-1, 0], [0, 1], [1, 0], [0, -1]])
"""Action `4 * object + move`."""
MAX_SIZE = 12


class GridWorld:
    """The rules and the look, on batches of states [N, objects, 2]."""

    def __init__(self, look: Look = "shapes", size: int = 5, objects: int = 5) -> None:
        if not 2 <= size <= MAX_SIZE:
            raise InputError(f"the grid's size must be from 2 to {MAX_SIZE}, not {size}")
        if not 1 <= objects <= size**2:
            raise InputError(f"a grid of size {size} holds 1 to {size**2} objects, not {objects}")
        self.size, self.objects, self.actions = size, objects, len(MOVES) * objects
        self.render: ShapesRenderer | CubesRenderer = (CubesRenderer if look == "cubes" else ShapesRenderer)(
            size, objects
        )

    def place(self, draw: Callable[[int], Any]) -> Cells:
        """One state. `draw(n)` gives a random integer below n."""
        cells: dict[tuple[int, int], None] = {}
        while len(cells) < self.objects:
            cells[draw(self.size), draw(self.size)] = None
        return np.array(list(cells))

    def step(self, states: Cells, actions: Cells) -> Cells:
        rows, (movers, moves) = np.arange(len(states)), np.divmod(actions, len(MOVES))
        goals = states[rows, movers] + MOVES[moves]
        free = ((goals >= 0) & (goals < self.size)).all(1) & (states != goals[:, None]).any(2).all(1)
        states = states.copy()
        states[rows[free], movers[free]] = goals[free]
        return states

    def play(self, episodes: int, steps: int, seed: int) -> tuple[Cells, Cells]:
        """States [episodes, steps + 1, objects, 2] and actions, from the same random streams as the paper's data."""
        starts = np.random.RandomState(seed)
        states = [np.stack([self.place(starts.randint) for _ in range(episodes)])]
        actions = np.random.RandomState(seed).randint(self.actions, size=(episodes, steps))
        for column in actions.T:
            states.append(self.step(states[-1], column))
        return np.stack(states, 1), actions


class GridEnv(PixelEnv):
    def __init__(self, look: Look = "shapes", size: int = 5, objects: int = 5, render_mode: str | None = None) -> None:
        self.world = GridWorld(look, size, objects)
        super().__init__(self.world.render.image_shape, self.world.actions, render_mode)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Pixels, dict[str, Any]]:
        super().reset(seed=seed)
        self.state = self.world.place(self.np_random.integers)[None]
        return self.observe()

    def step(self, action: int) -> tuple[Pixels, float, bool, bool, dict[str, Any]]:
        self.check_action(action)
        self.state = self.world.step(self.state, np.array([action], np.int64))
        frame, info = self.observe()
        return frame, 0.0, False, False, info

    def observe(self) -> tuple[Pixels, dict[str, Any]]:
        return self.world.render(self.state)[0], {"positions": self.state[0].copy()}
