"""Bodies that attract each other by gravity. From the C-SWM paper, which has it from Jaques et al. (2019)."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter1d

from pyrep.envs.base import PixelEnv, Pixels
from pyrep.envs.palette import palette
from pyrep.errors import InputError

Array = NDArray[Any]

_GRAVITY, _RADIUS, _CLOSEST = 9.8, 3, 4
_SUBSTEPS, _DT = 10, 0.2
_ZOOM = 10  # discs are drawn this much larger, then blurred and sampled
_COLOURS = [(0, 0, 255), (0, 255, 0), (255, 0, 0)]
_PATIENCE = 10_000  # failed starts in a row
_FRAMES_AT_ONCE = 256


class BallsWorld:
    """`size` is the side of the box in tens of pixels. An observation is two frames, the older first."""

    def __init__(self, size: int = 5, objects: int = 3) -> None:
        if not (3 <= size <= 12 and 1 <= objects <= 8):
            raise InputError(f"balls needs a size from 3 to 12 and 1 to 8 objects, not {size} and {objects}")
        self.side, self.objects = 10 * size, objects
        self.image_shape = (self.side, self.side, 6)
        self.colours = palette(_COLOURS, objects).astype(np.float32)
        # Blurring and sampling are linear and separable, so a disc at (row, column) is A[row] @ disc @ A[column].T.
        blur = gaussian_filter1d(np.eye(_ZOOM * self.side), (_ZOOM - 1) / 2, axis=0, mode="mirror")
        sample = (blur[_ZOOM // 2 - 1 :: _ZOOM] + blur[_ZOOM // 2 :: _ZOOM]) / 2
        reach = _ZOOM * _RADIUS
        windows = np.lib.stride_tricks.sliding_window_view(np.pad(sample, [(0, 0), (reach, reach)]), 2 * reach + 1, 1)
        offsets = np.arange(-reach, reach + 1) ** 2
        self._columns = windows.transpose(1, 2, 0).astype(np.float32)
        self._rows = self._columns.transpose(0, 2, 1) @ (offsets[:, None] + offsets < reach**2).astype(np.float32)

    def play(self, episodes: int, steps: int, random: np.random.RandomState) -> Array:
        """Positions (x, y) [episodes, steps + 2, objects, 2]. Starts that would hit a wall or collide are redrawn."""
        kept: list[Array] = []
        count = failures = 0
        while count < episodes:
            attempts = min(4096, 8 * (episodes - count) + failures)
            kept.append(self._simulate(*self._starts(attempts, random), steps + 2))
            count, failures = count + len(kept[-1]), 0 if len(kept[-1]) else failures + attempts
            if failures > _PATIENCE:
                raise InputError(
                    f"{self.objects} balls never last {steps} steps in a box of {self.side} pixels without a "
                    "collision: "
                    "use a larger size, fewer objects or fewer steps"
                )
        return np.concatenate(kept)[:episodes]

    def _starts(self, count: int, random: np.random.RandomState) -> tuple[Array, Array]:
        """Around a ring, in the paper's order of draws. The first two are unused there too."""
        draws = np.array(
            [
                [*random.random_sample(self.objects + 3), random.randint(2), *random.random_sample(2)]
                for _ in range(count)
            ]
        )
        turn, jitter, (radius, spin), drift = draws[:, 2:3], draws[:, 3:-4], draws[:, -4:-2].T, draws[:, -2:]
        angles = 2 * np.pi * (turn + np.arange(self.objects) / self.objects) + np.pad(
            (jitter - 0.5) / 2, [(0, 0), (1, 0)]
        )

        def towards(angles: Array) -> Array:
            return np.stack([np.cos(angles), np.sin(angles)], -1)

        positions = self.side / 2 + self.side / 4 * (0.75 + radius[:, None, None] / 2) * towards(angles)
        return positions, 0.5 * towards(angles + (2 * spin[:, None] - 1) * np.pi / 2) + (drift[:, None] - 0.5)

    def _simulate(self, positions: Array, velocities: Array, frames: int) -> Array:
        """Semi-implicit Euler. Only the runs that stay clear are returned."""
        path, clear = [], np.ones(len(positions), bool)
        far_from_itself = np.diag(np.full(self.objects, np.inf))
        for substep in range(frames * _SUBSTEPS + 1):
            gaps = positions[:, :, None] - positions[:, None]
            distances = np.linalg.norm(gaps, axis=-1) + far_from_itself
            clear &= (np.abs(positions - self.side / 2) < self.side / 2 - _RADIUS).all((1, 2))
            clear &= (distances > _CLOSEST).all((1, 2))
            if substep % _SUBSTEPS == 0:
                path.append(positions)
            velocities = velocities - _DT * _GRAVITY * (gaps / distances[..., None] ** 3).sum(2)
            positions = positions + _DT * velocities
        return np.stack(path[:frames], 1)[clear]

    def render(self, paths: Array) -> Pixels:
        """[N, T + 1, objects, 2] as observations [N, T, H, W, 6]."""
        centres = (_ZOOM * paths).astype(int).reshape(-1, self.objects, 2)
        frames = np.empty((len(centres), self.side**2, 3), np.uint8)
        for first in range(0, len(centres), _FRAMES_AT_ONCE):
            x, y = centres[first : first + _FRAMES_AT_ONCE].transpose(2, 0, 1)
            discs = (self._rows[y] @ self._columns[x]).reshape(len(x), self.objects, -1)
            frames[first : first + len(x)] = (discs.transpose(0, 2, 1) @ self.colours).clip(0, 255)
        movies = frames.reshape(*paths.shape[:2], self.side, self.side, 3)
        return np.concatenate([movies[:, :-1], movies[:, 1:]], -1)


class BallsEnv(PixelEnv):
    """There is one action, which does nothing. Episodes are truncated after `steps`."""

    def __init__(self, size: int = 5, objects: int = 3, steps: int = 10, render_mode: str | None = None) -> None:
        self.world, self.steps = BallsWorld(size, objects), steps
        super().__init__(self.world.image_shape, 1, render_mode)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Pixels, dict[str, Any]]:
        super().reset(seed=seed)
        self.path = self.world.play(1, self.steps, np.random.RandomState(self.np_random.integers(2**32)))
        self.time = 0
        return self.observe()

    def step(self, action: int) -> tuple[Pixels, float, bool, bool, dict[str, Any]]:
        self.check_action(action)
        self.time = min(self.time + 1, self.steps)
        frames, info = self.observe()
        return frames, 0.0, False, self.time == self.steps, info

    def observe(self) -> tuple[Pixels, dict[str, Any]]:
        pair = self.path[:, self.time : self.time + 2]
        return self.world.render(pair)[0, 0], {"positions": pair[0, 1].copy()}
