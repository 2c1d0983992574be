"""Reads `.npz` files of frames and actions. docs/cswm-data.md lists the layouts."""

import math
import pickle
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy

from pyrep.data.assembly import Assembler
from pyrep.data.episodes import Array, Episodes
from pyrep.errors import InputError
from pyrep.pixels import MAX_CHANNELS, PixelScale

NAMES = {
    "frames": ("obs", "observations", "observation", "frames", "images", "image", "pixels"),
    "next frames": ("next_obs", "next_observations", "next_observation", "next_frames", "next_images"),
    "actions": ("action", "actions", "act", "acts"),
    "lengths": ("lengths", "episode_lengths", "ep_lengths"),
    "episode ids": ("episode", "episode_id", "episode_ids", "episode_index"),
    "starts": ("episode_starts", "episode_start", "is_first"),
    "ends": (
        "done",
        "dones",
        "terminal",
        "terminals",
        "terminated",
        "terminations",
        "truncated",
        "truncations",
        "timeouts",
        "is_last",
    ),
}
_VALUES_AT_ONCE = 2**20


class _ArraysOnly(pickle.Unpickler):
    """NumPy pickles ragged arrays. This rebuilds arrays from them, and nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "numpy" and name in ("ndarray", "dtype"):
            return getattr(np, name)
        if module in ("numpy.core.multiarray", "numpy._core.multiarray") and name in ("_reconstruct", "scalar"):
            return super().find_class("numpy._core.multiarray", name)
        raise InputError(f"it holds a pickled {module}.{name}, and only arrays are loaded")


def _numeric(part: Any) -> Array:
    """Episodes that happen to be equally long are saved as one array with an object per value."""
    part = np.asarray(part)
    return np.array(part.tolist()) if part.dtype.hasobject else part


class _Archive:
    def __init__(self, archive: zipfile.ZipFile, scale: PixelScale) -> None:
        self.archive, self.scale = archive, scale
        self.members = {name.removesuffix(".npy").lower(): name for name in archive.namelist()}

    def keys(self, role: str, suffix: str = "") -> list[str]:
        return [name + suffix for name in NAMES[role] if name + suffix in self.members]

    def find(self, role: str, suffix: str = "") -> Any:
        keys = self.keys(role, suffix)
        if len(keys) > 1:
            raise InputError(f"both {keys[0]} and {keys[1]} could be the {role}: keep one")
        return self.read(keys[0], pixels="frames" in role) if keys else None

    def read(self, key: str, *, pixels: bool = False) -> Any:
        """An array, or a list of them if ragged. Pixels become uint8 as they stream in."""
        with self.archive.open(self.members[key]) as file:
            header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
            shape, fortran, dtype = header(file)
            if dtype.hasobject:
                parts = [_numeric(part) for part in _ArraysOnly(file).load()]
                return [self.scale.convert(part, key) for part in parts] if pixels else parts
            if math.prod(shape) * dtype.itemsize > self.archive.getinfo(self.members[key]).file_size:
                raise InputError(f"{key} is cut short")
            values = np.empty(math.prod(shape), np.uint8 if pixels else dtype)
            for first in range(0, len(values), _VALUES_AT_ONCE):
                out = values[first : first + _VALUES_AT_ONCE]
                piece = np.frombuffer(file.read(len(out) * dtype.itemsize), dtype)
                out[:] = self.scale.convert(piece, key) if pixels else piece
            return values.reshape(shape, order="F" if fortran else "C")


def read_npz(path: Path, scale: PixelScale) -> Episodes:
    assembler = Assembler()
    with zipfile.ZipFile(path) as file:
        for index, episode in enumerate(_episodes(_Archive(file, scale))):
            assembler.add(f"episode {index}", *episode)
    return assembler.finish()


def _episodes(archive: _Archive) -> Iterator[tuple[Any, ...]]:
    """Each episode's frames, actions and next frames."""
    roles = "frames", "actions", "next frames"
    pattern = re.compile(rf"(?:{'|'.join(NAMES['frames'])})(_?(\d+))")
    numbered = sorted((int(match[2]), match[1]) for key in archive.members if (match := pattern.fullmatch(key)))
    if numbered and not archive.keys("frames"):
        yield from (tuple(archive.find(role, suffix) for role in roles) for _, suffix in numbered)
        return
    frames, actions, next_frames = (archive.find(role) for role in roles)
    if frames is None:
        raise InputError(
            f"it has {', '.join(archive.members) or 'nothing'}, but no frames: "
            f"name them {' or '.join(NAMES['frames'][:4])}"
        )
    if not isinstance(frames, list) and frames.ndim < 3:
        raise InputError(f"the frames must be images, but have shape {list(frames.shape)}")
    if isinstance(frames, list) or _has_episode_axis(frames, actions, archive):
        yield from _by_episode(archive, frames, actions, next_frames)
    else:
        yield from _cut(archive, frames, actions, next_frames)


def _has_episode_axis(frames: Array, actions: Any, archive: _Archive) -> bool:
    """Only four dimensions leave any doubt: [episodes, steps, H, W] in grey, or [frames, C, H, W]."""
    if frames.ndim != 4 or frames.shape[3] <= min(MAX_CHANNELS, frames.shape[2] - 1):
        return frames.ndim > 4
    count, second = frames.shape[:2]
    if isinstance(actions, list) or second > MAX_CHANNELS:
        return True
    if actions is not None:
        per_step = actions.ndim > 1 and len(actions) == count and actions.shape[1] in (second - 1, second)
        if not per_step or actions.ndim > 2:
            return per_step
        if actions.shape[1] > 1 and actions.dtype.kind != "f":
            return True
    if second in (1, 3) or any(archive.keys(role) for role in ("episode ids", "starts", "ends")):
        return False
    raise InputError(
        f"frames of shape {list(frames.shape)} could be grey episodes of {second} steps, "
        f"or images with {second} channels: "
        "save them with channels last, adding an axis of size 1 for grey"
    )


def _by_episode(archive: _Archive, frames: Any, actions: Any, next_frames: Any) -> Iterator[tuple[Any, ...]]:
    """Rows of episodes, perhaps padded to one length, or of parallel environments with end flags."""
    lengths, flags = archive.find("lengths"), _end_flags(archive)
    for name, rows in (("actions", actions), ("next frames", next_frames), ("lengths", lengths), ("end flags", flags)):
        if rows is not None and (getattr(rows, "ndim", 1) == 0 or len(rows) != len(frames)):
            raise InputError(f"there are {len(frames)} episodes of frames, but the {name} do not match them")
    for index in range(len(frames)):
        row = [None if rows is None else rows[index] for rows in (frames, actions, next_frames)]
        if lengths is not None:
            yield _unpadded(row, int(lengths[index]), int(np.max(lengths)))
        elif flags is not None:
            yield from _split(row, _counts_from_ends(flags[index]))
        else:
            yield tuple(row)


def _unpadded(row: list[Any], length: int, longest: int) -> tuple[Any, ...]:
    frames, actions, next_frames = row
    if next_frames is None and longest not in (len(frames), len(frames) - 1):
        raise InputError(
            f"episodes are padded to {len(frames)} frames, but the longest length is {longest}, so it is not clear "
            "whether lengths count frames or actions: pad only to the longest episode"
        )
    count = length + (next_frames is None and longest < len(frames))
    steps = count - (next_frames is None)
    return (
        frames[:count],
        None if actions is None else actions[:steps],
        None if next_frames is None else next_frames[:count],
    )


def _end_flags(archive: _Archive) -> Any:
    """True at each episode's last entry, from whichever markers the file has."""
    ids, starts, ends = (
        archive.find("episode ids"),
        archive.find("starts"),
        [archive.read(k) for k in archive.keys("ends")],
    )
    if any(isinstance(marks, list) for marks in (ids, starts, *ends)):
        return None  # ragged, so already one episode to a row
    if ids is not None:
        return ids != np.roll(ids, -1, -1)
    if starts is not None:
        return np.roll(starts.astype(bool), -1, -1)
    return np.logical_or.reduce([flags.astype(bool) for flags in ends]) if ends else None


def _counts_from_ends(flags: Array) -> Array:
    flags = flags.ravel()
    return np.diff([0, *(np.flatnonzero(flags[:-1]) + 1), len(flags)])


def _cut(archive: _Archive, *arrays: Any) -> Iterator[tuple[Any, ...]]:
    """Episodes that lie end to end."""
    counts, flags = archive.find("lengths"), _end_flags(archive)
    if counts is None:
        counts = np.array([len(arrays[0])]) if flags is None else _counts_from_ends(flags)
    yield from _split(list(arrays), np.asarray(counts).astype(int).ravel())


def _split(arrays: list[Any], counts: Array) -> Iterator[tuple[Any, ...]]:
    """`counts` may be of each episode's frames or of its actions. The totals tell which."""
    frames, actions, next_frames = arrays
    if counts.min(initial=0) < 0 or len(frames) - counts.sum() not in (0, len(counts)):
        raise InputError(
            f"the episodes' markers cover {counts.sum()} steps in {len(counts)} episodes, "
            f"but there are {len(frames)} frames"
        )
    counts = counts + (len(frames) > counts.sum())
    pieces = [[None] * len(counts) if a is None else np.split(a, np.cumsum(counts)[:-1]) for a in (frames, next_frames)]
    if actions is None:
        moves: Any = [None] * len(counts)
    elif np.ndim(actions) and len(actions) in (len(frames), len(frames) - len(counts)):
        moves = np.split(np.asarray(actions), np.cumsum(counts - (len(actions) < len(frames)))[:-1])
    else:
        raise InputError(
            f"there are {len(frames)} frames in {len(counts)} episodes, but actions of shape {list(np.shape(actions))}"
        )
    yield from zip(pieces[0], moves, pieces[1], strict=True)
