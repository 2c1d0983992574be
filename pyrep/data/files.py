"""Episode files: our HDF5 format, the C-SWM authors' HDF5 layout, and `.npz`."""

import math
import zipfile
import zlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from os import PathLike
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import h5py
import numpy as np

from pyrep.data.assembly import Assembler, read_at_one_scale
from pyrep.data.episodes import Episodes
from pyrep.data.npz import read_npz
from pyrep.errors import InputError
from pyrep.memory import check_fits
from pyrep.pixels import PixelScale
from pyrep.storage import check_format, new_file

FORMAT = 1
_CHUNK_BYTES = 2**20


def save(episodes: Episodes, path: str | PathLike[str]) -> None:
    """Writes a new HDF5 file, whole or not at all."""
    frames = episodes.frames
    rows = min(len(frames), max(1, _CHUNK_BYTES // frames[0].nbytes))

    def compressed(first: int) -> bytes:
        return zlib.compress(frames[first : first + rows].tobytes().ljust(rows * frames[0].nbytes, b"\0"), 1)

    with new_file(Path(path)) as unfinished, h5py.File(unfinished, "w") as file, ThreadPoolExecutor() as pool:
        details = {"pyrep_format": FORMAT, "world": episodes.world, "action_count": episodes.action_count}
        file.attrs.update({key: value for key, value in details.items() if value is not None})
        for name in ("lengths", "actions", "positions"):
            if getattr(episodes, name) is not None:
                file.create_dataset(name, data=getattr(episodes, name), compression="gzip")
        stored = file.create_dataset(
            "frames", frames.shape, np.uint8, chunks=(rows, *frames.shape[1:]), compression="gzip"
        )
        firsts = range(0, len(frames), rows)
        for first, chunk in zip(firsts, pool.map(compressed, firsts), strict=True):  # HDF5 would use one core
            stored.id.write_direct_chunk((first, 0, 0, 0), chunk)


def load(path: str | PathLike[str], episodes: int | None = None) -> Episodes:
    """Reads and checks a file, or its first `episodes`. Memory follows their size as uint8, whatever the dtype.

    Only in pyrep's own format is the rest left unread.
    """
    if episodes is not None and episodes < 1:
        raise InputError(f"episodes must be at least 1, not {episodes}")
    return _read(Path(path).expanduser(), episodes).first(episodes)


def _read(path: Path, episodes: int | None) -> Episodes:
    if not path.is_file():
        raise InputError(f"{path} is not a file")
    try:
        if h5py.is_hdf5(path):
            with h5py.File(path) as file:
                return (
                    _read_ours(file, episodes)
                    if "pyrep_format" in file.attrs
                    else read_at_one_scale(partial(_read_authors, file))
                )
        return read_at_one_scale(partial(read_npz, path))
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except (OSError, EOFError, KeyError, ValueError, UnpicklingError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} is truncated, damaged, or neither HDF5 nor .npz ({error})") from error


def _read_ours(file: Any, episodes: int | None) -> Episodes:
    check_format(file.attrs["pyrep_format"], FORMAT)
    lengths = file["lengths"][:episodes]
    # A whole file is read to its end, so that arrays that are too long are noticed.
    transitions = frames = None
    if len(lengths) < len(file["lengths"]):
        transitions = int(lengths.sum())
        frames = transitions + len(lengths)
    check_fits("its frames", (frames or len(file["frames"])) * math.prod(file["frames"].shape[1:]))
    ends = {"frames": frames, "positions": frames, "actions": transitions}
    arrays = {name: file[name][:end] for name, end in ends.items() if name in file}
    count = file.attrs.get("action_count")
    return Episodes(lengths=lengths, action_count=count and int(count), world=file.attrs.get("world"), **arrays)


def _read_authors(file: Any, scale: PixelScale) -> Episodes:
    """One group per episode, named by its number, with obs, action and next_obs."""
    assembler = Assembler()
    for name in sorted(file, key=lambda name: (len(name), name)):
        group = file[name]
        if not isinstance(group, h5py.Group) or not {"obs", "action", "next_obs"} <= set(group):
            raise InputError(f"{name!r} is not an episode: each must be a group with obs, action and next_obs")
        before, after = (scale.convert(group[key][()], f"{key} of episode {name}") for key in ("obs", "next_obs"))
        assembler.add(f"episode {name}", before, group["action"][()], after)
    return assembler.finish()
