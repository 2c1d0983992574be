"""From settings to the list of tasks."""

import unicodedata
from collections import Counter
from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium

from pyrep.agents.care.config import Config
from pyrep.agents.care.text import DESCRIPTIONS
from pyrep.envs import metaworld
from pyrep.envs.external import making
from pyrep.envs.pool import Make
from pyrep.errors import InputError
from pyrep.run.config import choose
from pyrep.run.typed_files import read_toml


class Task(NamedTuple):
    name: str
    description: str = ""
    make: Make | None = None
    """Builds its Gymnasium environment. Without this, the name is a Meta-World task or a Gymnasium id."""


@cache
def _shipped() -> dict[str, str]:
    return read_toml(DESCRIPTIONS)


def in_metaworld(task: Task) -> bool:
    return task.make is None and task.name in _shipped()


def _spelt(name: str) -> str:
    """A Gymnasium id as it is, and a Meta-World task as that package writes it."""
    name = name.strip()
    if ":" in name or name in gymnasium.registry:
        return name
    return choose("task", metaworld.canonical(name), [*_shipped(), "MT10", "MT50"], typed=name)


def _parts(listing: str) -> list[str]:
    return [part.strip() for part in listing.split(",") if part.strip()]


def _names(listing: str) -> list[str]:
    benchmarks = {"MT10": metaworld.MT10, "MT50": tuple(_shipped())}
    return [name for part in _parts(listing) for name in benchmarks.get(part.upper()) or [_spelt(part)]]


def _tidy(text: str) -> str:
    """A language model would read stray spaces and line breaks as tokens."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def read_tasks(path: Path) -> list[Task]:
    table = read_toml(path)
    for name, text in table.items():
        if not isinstance(text, str) or not text.strip():
            raise InputError(f'{path}: {name} needs a description, on a line such as "{name}" = "Open the door."')
    return [Task(_spelt(name), text) for name, text in table.items()]


def _check_distinct(names: Sequence[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise InputError(f"the task {name} is listed twice")


def find_tasks(config: Config, given: Sequence[Task] | None = None) -> tuple[list[Task], int]:
    """All tasks, with the held-out ones last, and how many are trained on."""
    if given is None:
        given = read_tasks(config.tasks) if config.tasks else []
        _check_distinct([task.name for task in given])
        if config.env is not None or not config.tasks:
            described = {task.name: task.description for task in given}
            given = [
                Task(name, described.get(name, "")) for name in _names("MT10" if config.env is None else config.env)
            ]
    elif config.env is not None or config.tasks:
        raise InputError("give the tasks either as a list, or through the settings env and tasks")
    tasks = [task if task.make else task._replace(name=_spelt(task.name)) for task in given]
    tasks = [task._replace(description=_tidy(task.description or _shipped().get(task.name, ""))) for task in tasks]
    names = [task.name for task in tasks]
    _check_distinct(names)
    listed = _parts(config.hold_out)
    held = {choose("task to hold out", n if n in names else metaworld.canonical(n), names, typed=n) for n in listed}
    if len(held) == len(tasks):
        raise InputError("there is no task to train on")
    for task in tasks:
        if config.context == "text" and not task.description:
            raise InputError(f'{task.name} has no description. Give --tasks a file with "{task.name}" = "What to do."')
        if config.episode_steps > metaworld.MAX_STEPS and in_metaworld(task):
            raise InputError(f"episode_steps must be at most {metaworld.MAX_STEPS} in Meta-World")
    return sorted(tasks, key=lambda task: task.name in held), len(tasks) - len(held)


def maker_of(task: Task, config: Config, render_mode: str | None = None) -> Make:
    if in_metaworld(task):
        return partial(metaworld.MetaWorldTask, task.name, config.seed, config.goals, render_mode)
    return task.make or partial(_registered, task.name, {"render_mode": render_mode} if render_mode else {})


def _registered(name: str, options: dict[str, Any]) -> gymnasium.Env[Any, Any]:
    with making(name):
        return gymnasium.make(name, **options)
