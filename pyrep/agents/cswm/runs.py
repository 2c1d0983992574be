"""Trains, resumes, loads and evaluates runs."""

import time
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from pyrep.agents.cswm import datasets
from pyrep.agents.cswm.config import Config, configure
from pyrep.agents.cswm.evaluation import outcome_of
from pyrep.agents.cswm.model import Spaces, WorldModel
from pyrep.agents.cswm.training import CswmTraining
from pyrep.errors import InputError
from pyrep.run.folder import RunFolder
from pyrep.run.training import go_on, start


def train(config: Config) -> dict[str, Any]:
    """Trains, evaluates and draws a run. Returns what it writes to results.json."""
    return start(CswmTraining, config)


def resume(run: str | PathLike[str], *, device: str | None = None) -> dict[str, Any]:
    """Finishes a run from its last good checkpoint, by default on the device that it was given."""
    folder = RunFolder(run, "cswm")
    if "data" not in folder.facts:
        raise InputError(f"{folder.path} was imported, so it has no training to go on with")
    return go_on(CswmTraining, configure, folder, device)


def _build(settings: dict[str, Any], facts: dict[str, Any]) -> WorldModel:
    return WorldModel(configure(**settings), Spaces(**facts["spaces"]))


def load(run: str | PathLike[str], device: str = "cpu") -> WorldModel:
    """A run's model, in eval mode and without gradients."""
    return RunFolder(run, "cswm").load_model(_build, device)


def evaluate(
    run: str | PathLike[str],
    data: str | PathLike[str] | None = None,
    *,
    episodes: int | None = None,
    device: str = "auto",
) -> dict[str, Any]:
    """Scores a run on a whole file, or else on the episodes that its training ended with."""
    started, folder = time.perf_counter(), RunFolder(run, "cswm")
    model = folder.load_model(_build, device)
    config = model.config
    if data is not None:
        config = replace(config, eval_data=Path(data), eval_episodes=2**31)
    if config.eval_data is None and config.data is not None and not config.eval_episodes:
        raise InputError("this run trained on all of its data, so give other episodes with --data")
    default = config.eval_episodes or configure(env=config.env).eval_episodes
    config = replace(config, eval_episodes=default if episodes is None else episodes)
    held_out = datasets.evaluation(config)
    if held_out is None or len(held_out) < 2:
        raise InputError("ranking needs at least two episodes")
    datasets.check_suits(model, held_out)
    return folder.results(outcome_of(model, config, held_out), folder.timing_since(started))
