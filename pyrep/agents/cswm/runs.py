"""Trains, loads and evaluates runs."""

import time
from dataclasses import asdict, replace
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from pyrep.agents.cswm import datasets
from pyrep.agents.cswm.config import Config, configure
from pyrep.agents.cswm.evaluation import HORIZONS, score
from pyrep.agents.cswm.figures import horizon_figure, slots_figure
from pyrep.agents.cswm.model import Spaces, WorldModel
from pyrep.agents.cswm.sampling import Sampler
from pyrep.agents.cswm.update import Learner
from pyrep.data import Episodes
from pyrep.errors import InputError
from pyrep.run.device import resolve_device
from pyrep.run.folder import RunFolder, check_unused
from pyrep.run.monitor import Monitor


def train(config: Config) -> dict[str, Any]:
    """Trains, evaluates and draws a run. Returns what it writes to results.json."""
    started, device = time.perf_counter(), resolve_device(config.device)
    if config.env is None and config.data is None:
        raise InputError("give a world with --env, or a file with --data")
    check_unused(config.out)
    training, held_out = datasets.training_and_evaluation(config)
    torch.manual_seed(config.seed)
    model = WorldModel(config, datasets.spaces_of(config, training, held_out)).to(device)
    for episodes in filter(None, (training, held_out)):
        datasets.check_suits(model, episodes)

    name = config.data.stem if config.data else str(config.env)
    folder = RunFolder.create("cswm", name, config, asdict(model.spaces))
    learner, monitor = Learner(model, Sampler(training, config, device)), Monitor(folder, config.steps, started)
    for _ in monitor.steps():
        monitor.update(learner.update)
    folder.save_model(model.eval())

    metrics = score(model, held_out) if held_out else {}
    slots_figure(model, held_out or training).savefig(folder.path / "slots.png", dpi=100)
    if held_out and "hits1_1step" in metrics:
        horizon_figure(metrics).savefig(folder.path / "horizon.png", dpi=100)
    results = folder.results(metrics, monitor.timing(), _protocol(config, held_out))
    folder.write_results(results)
    return results


def load(run: str | PathLike[str], device: str = "cpu") -> WorldModel:
    """A run's model, in eval mode and without gradients."""
    return (
        RunFolder(run)
        .expect("cswm")
        .load_model(lambda settings, facts: WorldModel(configure(**settings), Spaces(**facts)), device)
    )


def evaluate(
    run: str | PathLike[str],
    data: str | PathLike[str] | None = None,
    *,
    episodes: int | None = None,
    device: str = "auto",
) -> dict[str, Any]:
    """Scores a run on a whole file, or else on the episodes that its training ended with."""
    started, folder, model = time.perf_counter(), RunFolder(run), load(run, device)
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
    return folder.results(score(model, held_out), folder.timing_since(started), _protocol(config, held_out))


def _protocol(config: Config, held_out: Episodes | None) -> dict[str, Any]:
    source = config.eval_data or (
        f"the last tenth of {config.data}" if config.data else f"{config.env}, seed {config.data_seed + 1}"
    )
    return {"episodes": len(held_out) if held_out else 0, "source": str(source), "horizons": list(HORIZONS)}
