"""Draws the 3D cubes world. It follows the camera, colours, crop and resizing of the paper's matplotlib plots,
but has its own rasteriser, so frames are close to the paper's and not equal to them.

Resizing is linear. So the large picture is cut once into patches that the same cubes can cover, each patch is
resized once, and a frame is a weighted sum of those.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy import sparse

from pyrep.envs.palette import palette

Array = NDArray[Any]

_COLOURS = [(128, 0, 128), (0, 128, 0), (255, 165, 0), (0, 0, 255), (165, 42, 42)]
_CANVAS, _ROWS, _COLUMNS = (480, 640), slice(215, 455), slice(80, 570)
_LINE_WIDTH = 100 / 72  # one point, in pixels
_ELEVATION, _AZIMUTH = np.radians([30, -60])
_BACK = np.array([np.cos(_ELEVATION) * np.cos(_AZIMUTH), np.cos(_ELEVATION) * np.sin(_AZIMUTH), np.sin(_ELEVATION)])
_RIGHT = np.array([-np.sin(_AZIMUTH), np.cos(_AZIMUTH), 0])
_EYE = 0.5 + 10 * _BACK
_VISIBLE_FACES = np.array(
    [
        [[0, 0, 1], [1, 0, 1], [1, 1, 1], [0, 1, 1]],
        [[0, 0, 0], [1, 0, 0], [1, 0, 1], [0, 0, 1]],
        [[1, 0, 0], [1, 1, 0], [1, 1, 1], [1, 0, 1]],
    ]
)
_PIXELS = np.mgrid[_ROWS, _COLUMNS].reshape(2, -1).T + 0.5
_FRAMES_AT_ONCE = 128


def _project(points: Array) -> Array:
    """Points of the unit box, as (row, column) on the canvas."""
    offsets = points - _EYE
    up, right = (offsets @ axis / -(offsets @ _BACK) for axis in (np.cross(_BACK, _RIGHT), _RIGHT))
    return np.stack([(0.09 - up) * _CANVAS[0], (right + 0.095) * _CANVAS[1]], -1) / 0.185


def _draw(faces: Array, pixels: Array) -> tuple[Array, Array]:
    """For convex quadrilaterals [F, 4, 2]: which pixels they cover, and how much of each their outlines darken."""
    sides = (np.roll(faces, -1, 1) - faces)[..., None, :]
    offsets = pixels - faces[..., None, :]
    turns = sides[..., 0] * offsets[..., 1] - sides[..., 1] * offsets[..., 0]
    inside = ((turns >= 0).all(1) | (turns <= 0).all(1)).any(0)
    along = ((offsets * sides).sum(-1) / (sides**2).sum(-1)).clip(0, 1)
    distance = np.linalg.norm(offsets - along[..., None] * sides, axis=-1).min((0, 1))
    return inside, (_LINE_WIDTH / 2 + 0.5 - distance).clip(0, 1)


def _lanczos(before: int, after: int) -> Any:
    """Pillow's resizing along one axis, as a matrix."""
    resized = Image.fromarray(np.eye(before, dtype=np.float32)).resize((before, after), Image.Resampling.LANCZOS)
    return np.asarray(resized)


class CubesRenderer:
    def __init__(self, size: int, objects: int) -> None:
        self.size, self.image_shape = size, (10 * size, 10 * size, 3)
        self.colours = np.vstack([palette(_COLOURS, objects), [0, 0, 0]]).astype(np.float32)
        self._down, self._across = (_lanczos(span.stop - span.start, 10 * size) for span in (_ROWS, _COLUMNS))

        low, high = -1 / 48, 1 + 1 / 48
        floor, outline = _draw(
            _project(np.array([[[low, low, low], [high, low, low], [high, high, low], [low, high, low]]])), _PIXELS
        )
        background = np.where(floor, 128.0, 255.0) * (1 - 0.5 * outline)
        self.background = (
            (self._down @ background.reshape(self._down.shape[1], -1) @ self._across.T).ravel().astype(np.float32)
        )

        corners = np.stack([*np.divmod(np.arange(size**2), size), np.zeros(size**2)], 1)
        in_box = (corners[:, None, None] + _VISIBLE_FACES + [0.05 * size, 0.05 * size, 0]) / [
            1.1 * size,
            1.1 * size,
            size,
        ]
        nearest_first = np.argsort(np.linalg.norm(in_box.mean((1, 2)) - _EYE, axis=1))
        # For each pixel, the cells whose cubes would cover it, from the front, and the light that each leaves.
        cells, light = np.full((len(_PIXELS), 2 * size), size**2), np.zeros((len(_PIXELS), 2 * size))
        depth = np.zeros(len(_PIXELS), int)
        for cell in nearest_first:
            faces = _project(in_box[cell])
            near = np.flatnonzero(((faces.min((0, 1)) - 2 < _PIXELS) & (faces.max((0, 1)) + 2 > _PIXELS)).all(1))
            inside, outline = _draw(faces, _PIXELS[near])
            covered = inside | (outline >= 0.5)
            hit = near[covered]
            cells[hit, depth[hit]], light[hit, depth[hit]] = cell, 1 - outline[covered]
            depth[hit] += 1

        stacks = cells[:, : depth.max()].astype(np.uint8)
        _, examples, patch_of_pixel = np.unique(stacks.view(f"V{depth.max()}").ravel(), True, True)
        self.patches = stacks[examples]
        # One term for each cube that can show in each patch: its colour comes in, and the background goes out.
        self.terms = np.nonzero(self.patches < size**2)
        members = [np.flatnonzero(patch_of_pixel == patch) for patch in range(len(self.patches))]
        lit = [self._resized(members[p], light[members[p], rank]) for p, rank in zip(*self.terms, strict=True)]
        hidden = [self._resized(members[p], background[members[p]]) for p in self.terms[0]]
        self.lit, self.hidden = (sparse.csr_array(np.stack(images, 1)) for images in (lit, hidden))

    def _resized(self, pixels: Array, values: Array) -> Array:
        rows, columns = np.divmod(pixels, self._across.shape[1])
        return ((self._down[:, rows] * values.astype(np.float32)) @ self._across[:, columns].T).ravel()

    def __call__(self, positions: Array) -> NDArray[np.uint8]:
        """[N, objects, 2] cells as [N, H, W, 3] frames."""
        frames = np.empty((len(positions), len(self.background), 3), np.uint8)
        for first in range(0, len(positions), _FRAMES_AT_ONCE):
            cells = positions[first : first + _FRAMES_AT_ONCE] @ [self.size, 1]
            occupant = np.full((self.size**2 + 1, len(cells)), -1)
            occupant[cells, np.arange(len(cells))[:, None]] = np.arange(cells.shape[1])
            stacks = occupant[self.patches]
            shown = np.where((stacks >= 0).cumsum(1) == 1, stacks, -1)[self.terms]
            lit = (self.lit @ self.colours[shown].reshape(len(shown), -1)).reshape(-1, len(cells), 3)
            rest = self.background[:, None] - self.hidden @ (shown >= 0).astype(np.float32)
            lit += rest[..., None] + 0.5
            frames[first : first + len(cells)] = lit.clip(0, 255, out=lit).astype(np.uint8).transpose(1, 0, 2)
        return frames.reshape(-1, *self.image_shape)
