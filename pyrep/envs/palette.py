"""Colours that tell objects apart."""

import colorsys
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray


def palette(first: Sequence[tuple[int, int, int]], count: int) -> NDArray[np.uint8]:
    """[count, 3]: the given colours, then hues a golden ratio apart at three brightnesses."""
    extra = [
        colorsys.hsv_to_rgb((0.15 + 0.618034 * i) % 1, 0.9 - 0.25 * (i % 2), 255 - 60 * (i % 3)) for i in range(count)
    ]
    return np.array([*first, *extra][:count]).astype(np.uint8)
