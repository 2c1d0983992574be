"""From a sweep file to its runs. All settings are checked here, before anything starts."""

import hashlib
import itertools
import json
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, NamedTuple

from pyrep.agents import departures, package_of
from pyrep.errors import InputError
from pyrep.run.config import Checked, Count, Natural, Unsigned, choose
from pyrep.run.folder import stored_settings
from pyrep.run.typed_files import read_toml, settings_in, with_plain_keys

MOST_RUNS = 10_000


class Job(NamedTuple):
    method: str
    settings: dict[str, Any]
    name: str
    """Of its folder. It follows from the run's own settings, so a file can grow without renaming any."""


@dataclass(frozen=True, kw_only=True)
class Options(Checked):
    """The keys of a sweep file that are not a run's settings."""

    out: Path | None = None
    cpus: Count = 1
    gpus: Unsigned | None = None
    retries: Natural = 10

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.gpus is not None and not (self.gpus == 0 or 0.001 <= self.gpus <= 1):
            raise InputError(f"gpus must be 0, or a share of one GPU from 0.001 to 1, not {self.gpus}")


class Plan(NamedTuple):
    jobs: list[Job]
    out: Path
    options: Options


def read_plan(file: Path, **overrides: Any) -> Plan:
    """`overrides` replace the file's out, cpus, gpus or retries, unless they are None."""
    common = read_toml(file)
    try:
        common = with_plain_keys(common)
        own = {field.name: common.pop(field.name) for field in fields(Options) if field.name in common}
        given = {key: value for key, value in overrides.items() if value is not None}
        options = Options(**settings_in(own, Options, file) | given)
        grids = common.pop("grid", [{}])
        grids = grids if isinstance(grids, list) else [grids]
        if not grids or not all(isinstance(grid, dict) for grid in grids):
            raise InputError("grid must be one or more [[grid]] tables")
        jobs = {job.name: job for job in _jobs([common | with_plain_keys(grid) for grid in grids], file)}
    except InputError as error:
        raise InputError(f"{file}: {error}") from error
    return Plan(list(jobs.values()), (options.out or Path("runs", file.stem)).resolve(), options)


def _jobs(grids: list[dict[str, Any]], file: Path) -> Iterator[Job]:
    axes = [{key: value if isinstance(value, list) else [value] for key, value in grid.items()} for grid in grids]
    if (count := sum(math.prod(map(len, grid.values())) for grid in axes)) > MOST_RUNS:
        raise InputError(f"it has {count:,} runs, and a sweep may have {MOST_RUNS:,}")
    for grid in axes:
        for key, values in grid.items():
            if not values:
                raise InputError(f"{key} is an empty list")
            if any(isinstance(value, list | dict) for value in values):
                raise InputError(f"{key} must be one value or a flat list. Only [[grid]] starts a table")
        if "method" not in grid:
            raise InputError('it needs a method, on a line such as method = "mpr"')
        # Seeds vary slowest, so that a sweep that is half done has every experiment.
        keys = sorted(grid, key=lambda key: key != "seed")
        for chosen in itertools.product(*(grid[key] for key in keys)):
            yield _job(dict(zip(keys, chosen, strict=True)), file)


def _job(table: dict[str, Any], file: Path) -> Job:
    agent = package_of(method := table.pop("method"))
    own = [field.name for field in fields(Options)]
    for key in table:
        if choose("setting", key, [*agent.Config.__dataclass_fields__, *own, "grid"]) in own:
            raise InputError(f"{key} holds for the whole sweep, so it belongs above the first [[grid]]")
    settings = stored_settings(agent.configure(**settings_in(table, agent.Config, file)))
    return Job(method, settings, _name(method, settings))


def _name(method: str, settings: Mapping[str, Any]) -> str:
    changes = departures(method, settings)
    identity = [method, settings["env"], settings["preset"], changes, settings["seed"]]
    digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:8]
    words = [settings["env"], settings["preset"], *(f"{k}={Path(str(v)).name}" for k, v in changes.items())]
    readable = re.sub(r"[^\w=.,-]+", "_", "-".join([method, *filter(None, words)]), flags=re.ASCII)[:100]
    return f"{readable}-seed{settings['seed']}-{digest}"
