"""Builds `Episodes` from arrays in the forms that people save them in."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from pyrep.data.episodes import Array, Episodes
from pyrep.errors import InputError
from pyrep.pixels import PixelScale, channels_last


def read_at_one_scale(read: Callable[[PixelScale], Episodes]) -> Episodes:
    """Only a whole file tells 0..1 from 0..255, so one that turns out to have merely dark pieces is read again."""
    scale = PixelScale()
    episodes = read(scale)
    if 0 < scale.peak < 16:
        raise InputError(
            f"the brightest pixel is {scale.peak:g}, which fits neither 0..1 nor 0..255: rescale or clip them"
        )
    if not (scale.peak and scale.stretched):
        return episodes
    del episodes
    return read(PixelScale(stretch=False))


def tidy_actions(actions: Array) -> Array:
    """int64 [T] for whole numbers in one column, whatever their dtype, and otherwise float32 [T, A]."""
    if actions.dtype.kind not in "buif":
        raise InputError(f"actions must be numbers, not {actions.dtype}")
    actions = actions.reshape(len(actions), -1)
    if actions.shape[1] == 1 and (np.abs(actions) < 2**31).all() and (actions == np.rint(actions)).all():
        return actions[:, 0].astype(np.int64)
    return actions.astype(np.float32)


class Assembler:
    """Collects episodes one by one. It takes over the arrays that it is given."""

    def __init__(self) -> None:
        self._frames: list[Array] = []
        self._actions: list[Array] = []

    def add(self, name: str, frames: Array, actions: Array | None, next_frames: Array | None = None) -> None:
        """Action t is the one taken at frame t. A last action that leads to no frame is dropped."""
        frames = channels_last(frames, name)
        if self._frames and frames.shape[1:] != self._frames[0].shape[1:]:
            raise InputError(
                f"{name} has frames of shape {list(frames.shape[1:])}, "
                f"but earlier ones are {list(self._frames[0].shape[1:])}"
            )
        counts = (len(frames),) if next_frames is not None else (len(frames) - 1, len(frames))
        if actions is not None and (actions.ndim == 0 or len(actions) not in counts):
            raise InputError(f"{name} has {len(frames)} frames, but actions of shape {list(actions.shape)}")
        if next_frames is None:
            self._keep(frames, actions, 0, len(frames) - 1)
            return
        next_frames = channels_last(next_frames, name)
        if next_frames.shape != frames.shape:
            raise InputError(
                f"{name} has observations of shape {list(frames.shape)}, but next ones of {list(next_frames.shape)}"
            )
        # Where one transition does not start from the last one's end, a new episode begins.
        starts = [t for t in range(len(frames)) if t == 0 or not np.array_equal(frames[t], next_frames[t - 1])]
        for start, stop in zip(starts, [*starts[1:], len(frames)], strict=False):
            self._keep(np.concatenate([frames[start:stop], next_frames[stop - 1 : stop]]), actions, start, stop)

    def _keep(self, frames: Array, actions: Array | None, start: int, stop: int) -> None:
        if stop > start:
            self._frames.append(frames)
            if actions is not None:
                self._actions.append(actions[start:stop].reshape(stop - start, -1))

    def finish(self, **details: Any) -> Episodes:
        if not self._frames:
            raise InputError("there are no transitions: an episode needs two frames or more")
        if len(self._actions) not in (0, len(self._frames)) or len({part.shape[1] for part in self._actions}) > 1:
            raise InputError("the episodes' actions differ in size, or some episodes have none")
        lengths = np.array([len(part) - 1 for part in self._frames])
        frames = self._joined(int(lengths.sum()) + len(lengths))
        return Episodes(
            frames, lengths, tidy_actions(np.concatenate(self._actions)) if self._actions else None, **details
        )

    def _joined(self, count: int) -> Array:
        """All the frames in one array, without ever holding two copies of them."""
        parts, shape = self._frames, (count, *self._frames[0].shape[1:])
        owner = parts[0].base
        if (
            isinstance(owner, np.ndarray)
            and owner.flags.c_contiguous
            and all(part.base is owner and part.strides[0] == part[0].size for part in parts)
        ):
            # Slices of one array, in order: each frame moves towards the front, or stays.
            frames, filled = owner.reshape(-1)[: math.prod(shape)].reshape(shape), 0
            for piece in (part[i : i + 256] for part in parts for i in range(0, len(part), 256)):
                frames[filled : filled + len(piece)] = piece
                filled += len(piece)
            return frames
        frames = np.empty(shape, np.uint8)
        while parts:  # last first, so that the allocator can return each part as it is freed
            count -= len(parts[-1])
            frames[count : count + len(parts[-1])] = parts[-1]
            parts.pop()
        return frames
