"""Finds runs, and sorts them into experiments whose seeds may be pooled."""

import json
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

from pyrep.agents import departures
from pyrep.errors import InputError
from pyrep.report.statistics import Mean, mean_of
from pyrep.run.folder import RunFolder


class Run(NamedTuple):
    folder: RunFolder
    results: dict[str, Any]
    log: list[dict[str, float]]


@dataclass
class Experiment:
    """Runs that differ only in their seed."""

    env: str
    preset: str
    changes: dict[str, Any]
    runs: list[Run] = field(default_factory=list)
    label: str = ""
    """Tells it from the others in its environment."""

    def values(self, metric: str) -> list[float]:
        return [run.results["metrics"][metric] for run in self.runs if metric in run.results["metrics"]]

    def mean(self, metric: str) -> Mean | None:
        return mean_of(values) if (values := self.values(metric)) else None


class Group(NamedTuple):
    """Experiments of one method under one protocol."""

    method: str
    protocol: dict[str, Any]
    experiments: list[Experiment]


def _folders(paths: Iterable[str | PathLike[str]]) -> Iterator[Path]:
    seen: set[Path] = set()
    for path in (Path(given).expanduser() for given in paths):
        found = False
        for parent, children, _ in os.walk(path, followlinks=True):
            folder = Path(parent)
            is_run, is_new = RunFolder.exists(folder), folder.resolve() not in seen
            children[:] = sorted(children) if is_new and not is_run else []
            found |= is_run or not is_new
            seen.add(folder.resolve())
            if is_run and is_new:
                yield folder
        if not found:
            raise InputError(f"there is no run in {path}" if path.is_dir() else f"{path} is not a folder")


def _key(*parts: Any) -> str:
    return json.dumps(parts, sort_keys=True)


def gather(paths: Iterable[str | PathLike[str]]) -> tuple[list[Group], dict[str, str]]:
    """The groups, and why each other run was left out."""
    groups: dict[str, Group] = {}
    experiments: dict[str, Experiment] = {}
    seeds: dict[str, Path] = {}
    left_out = {}
    for path in _folders(paths):
        try:
            folder = RunFolder(path)
            results, log, changes = folder.read_results(), folder.read_log(), departures(folder.method, folder.settings)
        except InputError as error:
            left_out[str(path)] = str(error)
            continue
        if results is None or not results["metrics"]:
            left_out[str(path)] = "It has not finished." if results is None else "It was not evaluated."
            continue
        method, protocol = folder.method, dict(results["protocol"])
        env = protocol.pop("env", "")  # games are the rows of one benchmark
        # Facts hold what the data and the descriptions were, which the same file names do not settle.
        key = _key(method, protocol, env, folder.settings["preset"], changes, folder.facts)
        if (first := seeds.setdefault(_key(key, folder.settings["seed"]), path)) != path:
            left_out[str(path)] = f"It repeats the settings and the seed of {first}."
            continue
        if key not in experiments:
            experiments[key] = Experiment(env, folder.settings["preset"], changes)
            groups.setdefault(_key(method, protocol), Group(method, protocol, [])).experiments.append(experiments[key])
        experiments[key].runs.append(Run(folder, results, log))
    for group in groups.values():
        _label(group)
    return list(groups.values()), left_out


def _label(group: Group) -> None:
    """The preset, and the changes to it that the protocol does not state."""
    counts: dict[tuple[str, str], int] = {}
    for experiment in group.experiments:
        shown = [f"{k}={v}" for k, v in experiment.changes.items() if group.protocol.get(k) != v and k != "hold_out"]
        label = ", ".join([experiment.preset, *shown])
        counts[experiment.env, label] = count = counts.get((experiment.env, label), 0) + 1
        experiment.label = label if count == 1 else f"{label} (other inputs, {count})"
    group.experiments.sort(key=lambda experiment: (experiment.env, experiment.preset != "paper", experiment.label))
