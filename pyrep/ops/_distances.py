"""The layout in which the all-pairs distance kernels read their keys."""

from torch import Tensor

from pyrep.ops._backend import native
from pyrep.ops._workspace import workspace

_FAULTING_BYTES = 2**17  # from here on, malloc may hand out fresh pages


def empty_panels(keys: Tensor) -> Tensor:
    """Room for [N, ...] as [panels, D, KEY_PANEL], which the kernels fill."""
    count = keys.shape[0]
    values = count and keys.numel() // count * (count + -count % native.KEY_PANEL)
    size = values * keys.element_size()
    return (
        workspace(size)[:size].view(keys.dtype) if keys.is_cpu and size >= _FAULTING_BYTES else keys.new_empty(values)
    )
