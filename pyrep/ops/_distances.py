"""The layout in which the all-pairs distance kernels read their keys."""

import torch.nn.functional as F
from torch import Tensor

from pyrep.ops._backend import native


def key_panels(keys: Tensor) -> Tensor:
    """[N, D] as [panels, D, KEY_PANEL], padded with zeros."""
    padded = F.pad(keys, (0, 0, 0, -len(keys) % native.KEY_PANEL))
    return padded.unflatten(0, (len(padded) // native.KEY_PANEL, native.KEY_PANEL)).mT.contiguous()
