"""Images in the dtypes and layouts that people have them in, as uint8 with channels last."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from pyrep.errors import InputError

Array = NDArray[Any]

MAX_CHANNELS = 16


class PixelScale:
    """Converts pixels to uint8 a piece at a time. With `stretch`, floats that lie in 0..1 are scaled up."""

    def __init__(self, *, stretch: bool = True) -> None:
        self.stretch, self.stretched, self.peak = stretch, False, 0.0

    def convert(self, pixels: Array, name: str) -> Array:
        if pixels.dtype.kind not in "buif":
            raise InputError(f"{name} holds {pixels.dtype}, not pixels")
        if pixels.dtype == np.uint8 or pixels.size == 0:
            return pixels.astype(np.uint8, copy=False)
        low, high = float(pixels.min()), float(pixels.max())
        if not np.isfinite([low, high]).all():
            raise InputError(f"{name} has NaN or infinite pixels")
        if low < -1e-3 or high > 255.001:
            raise InputError(f"{name} has pixels from {low:g} to {high:g}, but they must lie in 0..1 or 0..255")
        if pixels.dtype.kind in "ui":
            return pixels.astype(np.uint8)
        if self.stretch and high <= 1.001:
            self.stretched = self.stretched or high > 0
            pixels = pixels * np.float32(255)
        else:
            self.peak = max(self.peak, high)
        return np.rint(pixels).astype(np.uint8)


def channels_last(frames: Array, name: str) -> Array:
    """A view of [N, H, W], [N, C, H, W] or [N, H, W, C] as the last of these."""
    if frames.ndim == 3:
        return frames[..., None]
    if frames.ndim != 4:
        raise InputError(f"{name} must hold images, but each entry has shape {list(frames.shape[1:])}")
    first, middle, last = frames.shape[1:]
    if last <= MAX_CHANNELS and last < min(first, middle):
        return frames
    if first <= MAX_CHANNELS and first < min(middle, last):
        return frames.transpose(0, 2, 3, 1)
    raise InputError(
        f"{name} has frames of shape {[first, middle, last]}, and neither end looks like channels: "
        f"there must be at most {MAX_CHANNELS}, and fewer than rows or columns"
    )
