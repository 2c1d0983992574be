"""Trains, resumes, loads and evaluates runs."""

import time
from contextlib import nullcontext
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from pyrep.agents.mpr.config import Config, configure
from pyrep.agents.mpr.model import Agent, Spaces
from pyrep.agents.mpr.playing import outcome_of
from pyrep.agents.mpr.training import MprTraining
from pyrep.run.folder import RunFolder
from pyrep.run.training import go_on, start
from pyrep.video import video_file

_STEPS_PER_SECOND = 15


def train(config: Config) -> dict[str, Any]:
    """Trains and evaluates a run. Returns what it writes to results.json."""
    return start(MprTraining, config)


def resume(run: str | PathLike[str], *, device: str | None = None) -> dict[str, Any]:
    """Finishes a run from its last good checkpoint, by default on the device that it was given."""
    return go_on(MprTraining, configure, RunFolder(run, "mpr"), device)


def _build(settings: dict[str, Any], facts: dict[str, Any]) -> Agent:
    return Agent(configure(**settings), Spaces(**facts))


def load(run: str | PathLike[str], device: str = "cpu") -> Agent:
    """A run's agent, in eval mode and without gradients."""
    return RunFolder(run, "mpr").load_model(_build, device)


def evaluate(
    run: str | PathLike[str],
    *,
    episodes: int | None = None,
    video: str | PathLike[str] | None = None,
    device: str = "auto",
) -> dict[str, Any]:
    """Plays whole games, by default the same that training ended with. `video` is a new .mp4 file for the first."""
    started, folder = time.perf_counter(), RunFolder(run, "mpr")
    agent = folder.load_model(_build, device)
    config = replace(agent.config, eval_episodes=(agent.config.eval_episodes or 100) if episodes is None else episodes)
    with video_file(Path(video), _STEPS_PER_SECOND) if video and config.eval_episodes else nullcontext() as watch:
        outcome = outcome_of(agent, config.eval_episodes, watch)
    return folder.results(outcome, folder.timing_since(started))
