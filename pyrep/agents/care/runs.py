"""Trains, resumes, loads and evaluates runs."""

import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

from pyrep.agents.care.config import Config, configure
from pyrep.agents.care.evaluation import Evaluation, new_pool
from pyrep.agents.care.model import Agent, Spaces
from pyrep.agents.care.playing import film
from pyrep.agents.care.tasks import Task, find_tasks, maker_of
from pyrep.agents.care.training import CareTraining
from pyrep.envs.pool import ControlTask
from pyrep.errors import InputError
from pyrep.run.folder import Outcome, RunFolder
from pyrep.run.training import go_on, start
from pyrep.video import video_file

_FRAMES_PER_SECOND = 40


def train(config: Config, tasks: Sequence[Task] | None = None) -> dict[str, Any]:
    """Trains, evaluates and draws a run. Returns what it writes to results.json. `tasks` stand in for `config.env`."""
    return start(lambda config, device: CareTraining(config, device, *find_tasks(config, tasks)), config)


def resume(
    run: str | PathLike[str], tasks: Sequence[Task] | None = None, *, device: str | None = None
) -> dict[str, Any]:
    """Finishes a run from its last good checkpoint. Tasks with their own `make` must be given again."""
    folder = RunFolder(run, "care")
    return go_on(
        lambda config, device: CareTraining(config, device, *_tasks_of(folder, tasks)), configure, folder, device
    )


def _tasks_of(folder: RunFolder, given: Sequence[Task] | None) -> tuple[list[Task], int]:
    """As the run stored them, so that it does not need its file of tasks any more."""
    spaces, makers = Spaces(**folder.facts["spaces"]), {task.name: task.make for task in given or () if task.make}
    if missing := [name for name in folder.facts["own_tasks"] if name not in makers]:
        raise InputError(f"{folder.path} was given {missing[0]} from Python, so it needs those tasks again from there")
    return [Task(name, text, makers.get(name)) for name, text in spaces.tasks.items()], spaces.trained


def _build(settings: dict[str, Any], facts: dict[str, Any]) -> Agent:
    return Agent(configure(**settings), Spaces(**facts["spaces"]))


def load(run: str | PathLike[str], device: str = "cpu") -> Agent:
    """A run's agent, in eval mode and without gradients."""
    return RunFolder(run, "care").load_model(_build, device)


def evaluate(
    run: str | PathLike[str],
    tasks: Sequence[Task] | None = None,
    *,
    episodes: int | None = None,
    video: str | PathLike[str] | None = None,
    device: str = "auto",
) -> dict[str, Any]:
    """By default on the episodes that training ended with. `video` is a new .mp4 file for the first of each task."""
    started, folder = time.perf_counter(), RunFolder(run, "care")
    agent, (tasks, _) = folder.load_model(_build, device), _tasks_of(folder, tasks)
    config = replace(agent.config, eval_episodes=(agent.config.eval_episodes or 50) if episodes is None else episodes)
    if video:
        with video_file(Path(video), _FRAMES_PER_SECOND) as add_frame:
            for task in tasks:
                filmed = ControlTask(task.name, maker_of(task, config, "rgb_array")())
                film(filmed, partial(agent.act, task=task.name), config.episode_steps, add_frame)
    with closing(new_pool(tasks, config)) as pool:
        evaluation = Evaluation(agent, tasks, pool, config.eval_episodes)
        outcome = Outcome(evaluation.scores(evaluation.play()), evaluation.protocol())
    return folder.results(outcome, folder.timing_since(started))
