"""Checks a call's arguments only the first time that it sees their like, since that takes longer than a small op."""

from collections.abc import Callable
from typing import Any

from torch.compiler import is_compiling

from pyrep.ops._backend import native

_MOST_PLANS = 4096
_plans: dict[tuple[Any, bytes], Any] = {}


def planned[Plan](plan: Callable[..., Plan], *arguments: Any) -> Plan:
    """`plan(*arguments)`. Of a tensor it may read only the shape, dtype and device, and it must keep none."""
    signature = None if is_compiling() else native.signature(arguments)
    if signature is None:
        return plan(*arguments)
    found = _plans.get((plan, signature), _plans)  # a plan may be None
    if found is _plans:
        found = plan(*arguments)
        remember(_plans, (plan, signature), found)
    return found


def remember(table: dict[Any, Any], key: Any, value: Any) -> None:
    if len(table) >= _MOST_PLANS:
        table.clear()
    table[key] = value
