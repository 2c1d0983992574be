"""Takes a call that needs no gradient straight to the kernel launch that the last call like it ended in.

A small network's forward pass takes less time than the Python that checks and arranges its arguments.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from pyrep.ops import _backend
from pyrep.ops._op import unobserved
from pyrep.ops._plans import remember
from pyrep.ops._workspace import workspace

_shortcuts: dict[tuple[Any, ...], tuple[Any, tuple[int, ...], tuple[int, ...]] | None] = {}


def by_shortcut(function: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """`function(*arguments)`, whose result is like its first argument in dtype and device.

    Its route must not depend on the tensors' values, and it must not change what a kernel has written.
    """
    call = None if is_compiling() else _backend.native.call_without_gradients(arguments, torch.is_grad_enabled())
    if call is None or torch._C._is_any_autocast_enabled() or not unobserved():
        return function(*arguments)
    (signature, tensors), threads = call, torch.get_num_threads()
    key = function, _backend.cpu, threads, signature
    if known := _shortcuts.get(key):
        shortcut, shape, strides = known
        out = tensors[0].new_empty_strided(shape, strides)
        if shortcut.run(tensors, out, threads, workspace):
            return out
    elif key not in _shortcuts:
        out, shortcut = _backend.native.find_shortcut(function, arguments, tensors)
        remember(_shortcuts, key, shortcut and (shortcut, tuple(out.shape), out.stride()))
        return out
    return function(*arguments)
