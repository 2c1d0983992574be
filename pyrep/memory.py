"""Refuses work that cannot fit, before it starts."""

import os

from pyrep.errors import InputError


def check_fits(what: str, size: float) -> None:
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if size > total:
        raise InputError(f"{what} would take {size / 1e9:.1f} GB, and this machine has {total / 1e9:.1f} GB of memory")
