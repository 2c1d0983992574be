"""Takes a call straight to the kernel launch, or else the step, that the first call like it ended in.

A small network's passes take less time than the Python that checks and arranges their arguments.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from pyrep.ops import _backend
from pyrep.ops._last_step import LastStep, Step, heard_steps, last_step, listening
from pyrep.ops._op import unobserved
from pyrep.ops._plans import remember
from pyrep.ops._workspace import workspace

_shortcuts: dict[tuple[Any, ...], Any] = {}


def by_shortcut(function: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """`function(*arguments)`, for a function that may end in one op, and gives that op its tensors in their order.

    Its route must not depend on the tensors' values, and it must not change what a kernel has written.
    """
    call = None if is_compiling() else _backend.native.describe_call(arguments, torch.is_grad_enabled())
    if call is None or torch._C._is_any_autocast_enabled() or not unobserved():
        return function(*arguments)
    (signature, tensors, wants_grad), threads = call, torch.get_num_threads()
    key = function, _backend.cpu, threads, signature
    if known := _shortcuts.get(key):
        if isinstance(known, LastStep):
            return known(tensors)
        if results := known.run(tensors, threads, workspace):
            return results[0]
    elif key not in _shortcuts:
        with listening() as steps:
            (result,), launch = _backend.native.find_shortcut(lambda: [function(*arguments)], tensors)
        remember(_shortcuts, key, launch if launch and not wants_grad else last_step(steps, tensors, result))
        return result
    return function(*arguments)


def as_last_step(function: Callable[..., Tensor], *tensors: Tensor | None) -> Tensor:
    """`function(*tensors)`, which a shortcut may call in place of all that led up to it."""
    result = function(*tensors)
    if not is_compiling() and (steps := heard_steps.get()) is not None:
        steps.append(Step(function, tensors, result))
    return result
