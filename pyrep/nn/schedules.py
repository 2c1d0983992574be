"""Decay schedules for `EMA`: functions of the number of averaging updates already made."""

import math
from collections.abc import Callable
from functools import partial

Schedule = Callable[[int], float]


def linear_warmup(decay: float) -> Schedule:
    """`min(decay, (1 + n) / (10 + n))`, as in TensorFlow's moving average."""
    return partial(_linear_warmup, decay)


def power_warmup(decay: float, *, inv_gamma: float = 1.0, power: float = 2 / 3, min_decay: float = 0.0) -> Schedule:
    """`1 - (1 + n / inv_gamma) ** -power`, kept within [min_decay, decay], as in ema-pytorch and timm."""
    return partial(_power_warmup, decay, inv_gamma, power, min_decay)


def cosine_decay(start: float, updates: int, *, end: float = 1.0) -> Schedule:
    """From `start` to `end` along half a cosine, and then constant, as in BYOL."""
    if updates < 1:
        raise ValueError(f"updates must be at least 1, not {updates}")
    return partial(_cosine_decay, start, updates, end)


# Partials of these, unlike closures, can be pickled with the module that holds them.
def _linear_warmup(decay: float, n: int) -> float:
    return min(decay, (1 + n) / (10 + n))


def _power_warmup(decay: float, inv_gamma: float, power: float, min_decay: float, n: int) -> float:
    return min(decay, max(min_decay, 1 - (1 + n / inv_gamma) ** -power))


def _cosine_decay(start: float, updates: int, end: float, n: int) -> float:
    return end - (end - start) * (math.cos(math.pi * min(n / updates, 1)) + 1) / 2
