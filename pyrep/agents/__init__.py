"""The methods. Each is a package with Config, configure, train, resume, load, evaluate and summarise."""

import importlib
from collections.abc import Mapping
from typing import Any

from pyrep.run.config import choose
from pyrep.run.folder import stored_settings

METHODS = ("cswm", "mpr", "care")
DECIDING = ("env", "preset", "objects")
"""The settings that decide the defaults of the others."""
_INCIDENTAL = ("seed", "device", "graph", "checkpoint_seconds", "workers")


def package_of(method: str) -> Any:
    return importlib.import_module(f"pyrep.agents.{choose('method', method, METHODS)}")


def departures(method: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    """What sets a run's experiment apart from the plain preset in its environment. `settings` are as stored."""
    plain = stored_settings(package_of(method).configure(**{key: settings[key] for key in DECIDING if key in settings}))
    plain["objects"] = None
    return {key: value for key, value in settings.items() if key not in _INCIDENTAL and value != plain.get(key)}
