"""Packages that only some of pyrep needs."""

import importlib
from typing import Any

from pyrep.errors import InputError


def from_extra(extra: str, module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InputError(f"this needs {module} ({error}): run `pip install '.[{extra}]'` in pyrep's folder") from error
