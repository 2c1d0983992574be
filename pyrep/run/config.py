"""Settings as frozen dataclasses, with presets as data. Nothing here imports torch, so that --help is quick."""

import difflib
import math
import typing
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields
from functools import cache, partial
from pathlib import Path
from typing import Annotated, Any, Literal

from pyrep.errors import InputError


@dataclass(frozen=True)
class Within:
    low: float
    high: float = math.inf


Count = Annotated[int, Within(1)]
Natural = Annotated[int, Within(0)]
Seed = Annotated[int, Within(0, 2**32 - 1)]
Positive = Annotated[float, Within(1e-12)]
Unsigned = Annotated[float, Within(0)]
Fraction = Annotated[float, Within(0, 1)]


@dataclass(frozen=True, kw_only=True)
class Checked:
    """Refuses any value that its field's type does not allow."""

    def __post_init__(self) -> None:
        for name, hint in hints_of(type(self)).items():
            object.__setattr__(self, name, _checked(name, getattr(self, name), hint))


hints_of: Callable[[type], dict[str, Any]] = cache(partial(typing.get_type_hints, include_extras=True))


@dataclass(frozen=True, kw_only=True)
class RunConfig(Checked):
    preset: str = "paper"
    """Named settings. Several may be joined with commas, and flags override them."""
    seed: Seed = 1
    """Seeds the weights and every random draw in training."""
    out: Path | None = None
    """The run's folder, which must be new or empty. Default: a new one under runs/."""
    device: str = "auto"
    """cpu, cuda, cuda:N, or auto for a GPU if there is one."""
    precision: Literal["fp32", "bf16"] = "fp32"
    """bf16 runs the networks under autocast. Weights and losses stay float32."""
    graph: Literal["on", "off"] = "on"
    """Record the update once, and replay it. On a GPU that is a CUDA graph. Turn it off if you add hooks or Python
    logic to the update."""
    checkpoint_seconds: Unsigned = 60.0
    """Time between checkpoints, or longer if saving would take over 1% of the run. 0 saves at every step."""


def _checked(name: str, value: Any, hint: Any) -> Any:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if type(None) in arguments:
        return None if value is None else _checked(name, value, arguments[0])
    if origin is Literal:
        return choose(name, value, arguments)
    if origin is Annotated:
        value, limits = _checked(name, value, arguments[0]), arguments[1]
        if not (limits.low <= value <= limits.high and math.isfinite(value)):
            wanted = f"at least {limits.low}" if limits.high == math.inf else f"from {limits.low} to {limits.high}"
            raise InputError(f"{name} must be {wanted}, not {value}")
        return value
    if hint is Path and isinstance(value, str | Path):
        return Path(value).expanduser()
    if hint is float and type(value) is int:
        return float(value)
    if not isinstance(value, hint) or (isinstance(value, bool) and hint is not bool):
        raise InputError(f"{name} must be of type {hint.__name__}, not {value!r}")
    return value


def choose(what: str, value: Any, choices: Iterable[str], typed: str | None = None) -> Any:
    """`value` if it is among the choices, and otherwise an error with a suggestion, which quotes `typed`."""
    choices = list(choices)
    if value in choices:
        return value
    close = difflib.get_close_matches(str(value), choices, 1)
    hint = f"Did you mean {close[0]!r}?" if close else f"Choose from {', '.join(choices)}."
    raise InputError(f"unknown {what} {typed or value!r}. {hint}")


def build_config[Config: RunConfig](
    kind: type[Config], base: Mapping[str, Any], presets: Mapping[str, Mapping[str, Any]], settings: Mapping[str, Any]
) -> Config:
    """Defaults, then `base`, then each preset that `settings` names, then `settings`."""
    values = dict(base)
    for name in str(settings.get("preset", "paper")).split(","):
        values |= presets[choose("preset", name.strip(), presets)]
    for key in settings:
        choose("setting", key, (field.name for field in fields(kind)))
    return kind(**values | dict(settings))
