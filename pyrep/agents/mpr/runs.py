"""Trains, loads and evaluates runs."""

import time
from contextlib import nullcontext
from dataclasses import asdict, replace
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch

from pyrep.agents.mpr.config import Config, configure
from pyrep.agents.mpr.model import Agent, Spaces
from pyrep.agents.mpr.playing import new_game, play, pushed, video_file
from pyrep.agents.mpr.scores import metrics_of
from pyrep.agents.mpr.update import Learner, new_replay
from pyrep.envs.games import Game, GymGame, atari_name
from pyrep.memory import check_fits
from pyrep.run.device import resolve_device
from pyrep.run.folder import RunFolder, check_unused
from pyrep.run.monitor import Monitor


def train(config: Config) -> dict[str, Any]:
    """Trains and evaluates a run. Returns what it writes to results.json."""
    started, device = time.perf_counter(), resolve_device(config.device)
    check_unused(config.out)
    config = replace(config, env=atari_name(config.env) or config.env)
    game = new_game(config, 0)
    frame = game.reset()
    # An episode that is cut short takes one more entry, which Atari's never are.
    capacity = min(config.replay_size, config.steps * (2 if isinstance(game, GymGame) else 1) + config.stack)
    check_fits("the replay buffer", min(capacity, config.steps) * frame.nbytes)
    torch.manual_seed(config.seed)
    agent = Agent(config, Spaces(frame.shape[2], game.actions)).to(device)
    learner = Learner(agent, new_replay(config, frame.shape, capacity, device))

    folder = RunFolder.create("mpr", config.env, config, asdict(agent.spaces))
    monitor = Monitor(folder, config.steps, started)
    _learn(learner, game, frame, monitor)
    folder.save_model(agent.eval())
    del learner  # and with it the replay buffer
    metrics = metrics_of(play(agent, config.eval_episodes), atari_name(config.env))
    results = folder.results(metrics, monitor.timing(), _protocol(config))
    folder.write_results(results)
    return results


def _learn(learner: Learner, game: Game, frame: Any, monitor: Monitor) -> None:
    config, replay, random = learner.config, learner.replay, np.random.default_rng(learner.config.seed)
    stack, score = None, 0.0
    for step in monitor.steps():
        stack = pushed(stack, frame, config.stack)
        learning = step >= config.warmup
        action = learner.agent.act(stack[None], explore=True)[0] if learning else int(random.integers(game.actions))
        outcome = game.step(action)
        replay.add(
            frame, action, float(np.sign(outcome.reward)) if config.clip_rewards else outcome.reward, outcome.terminal
        )
        frame, score = outcome.frame, score + outcome.reward
        if outcome.terminal or outcome.over:
            stack = None
        if outcome.over:
            if not outcome.terminal:
                replay.truncate(frame)
            monitor.record({"training_score": score})
            frame, score = game.reset(), 0.0
        if learning and replay.ready:
            for _ in range(config.updates_per_step):
                monitor.update(partial(learner.update, (step - config.warmup) / (config.steps - config.warmup)))


def load(run: str | PathLike[str], device: str = "cpu") -> Agent:
    """A run's agent, in eval mode and without gradients."""
    return (
        RunFolder(run)
        .expect("mpr")
        .load_model(lambda settings, facts: Agent(configure(**settings), Spaces(**facts)), device)
    )


def evaluate(
    run: str | PathLike[str],
    *,
    episodes: int | None = None,
    video: str | PathLike[str] | None = None,
    device: str = "auto",
) -> dict[str, Any]:
    """Plays whole games, by default the same that training ended with. `video` is a new .mp4 file for the first."""
    started, folder, agent = time.perf_counter(), RunFolder(run), load(run, device)
    config = replace(agent.config, eval_episodes=(agent.config.eval_episodes or 100) if episodes is None else episodes)
    with video_file(Path(video)) if video and config.eval_episodes else nullcontext() as watch:
        metrics = metrics_of(play(agent, config.eval_episodes, watch), atari_name(config.env))
    return folder.results(metrics, folder.timing_since(started), _protocol(config))


def _protocol(config: Config) -> dict[str, Any]:
    details = ("env", "steps", "eval_episodes", "eval_epsilon", "max_episode_steps", "frame_size", "stack")
    return {"name": "atari100k" if atari_name(config.env) else "gymnasium"} | {
        key: getattr(config, key) for key in details
    }
