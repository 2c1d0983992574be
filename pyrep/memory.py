"""Refuses work that cannot fit, before it starts."""

import os
from pathlib import Path
from typing import Any

from pyrep.errors import InputError

_CGROUPS = Path("/sys/fs/cgroup")


def host_memory() -> int:
    """The machine's, or less if a container or a job scheduler sets a limit."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    membership = Path("/proc/self/cgroup")
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, group = line.split(":", 2)
        for level in (Path(group), *Path(group).parents):
            folder = _CGROUPS / controllers / level.relative_to("/")
            files = [path for name in ("memory.max", "memory.limit_in_bytes") if (path := folder / name).exists()]
            limits += [int(text) for path in files if (text := path.read_text().strip()).isdecimal()]
    return min(limits)


def check_fits(what: str, size: float, device: Any = None) -> None:
    """`device` is a torch device. By default it is the CPU."""
    if device is not None and device.type == "cuda":
        import torch

        where, total = f"the GPU {device}", torch.cuda.get_device_properties(device).total_memory
    else:
        where, total = "this machine", host_memory()
    if size > total:
        raise InputError(f"{what} would take {size / 1e9:.1f} GB, and {where} has {total / 1e9:.1f} GB of memory")
