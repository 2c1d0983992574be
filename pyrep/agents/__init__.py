"""The methods. Each is a package with Config, configure, train, resume, load, evaluate and summarise."""

import importlib
from typing import Any

from pyrep.run.config import choose

METHODS = ("cswm", "mpr", "care")


def package_of(method: str) -> Any:
    return importlib.import_module(f"pyrep.agents.{choose('method', method, METHODS)}")
