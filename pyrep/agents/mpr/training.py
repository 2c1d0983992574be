"""One step of training: act, update, and store what followed."""

from dataclasses import asdict, replace
from functools import partial

import numpy as np
import torch

from pyrep.agents.mpr.config import Config
from pyrep.agents.mpr.model import Agent, Spaces
from pyrep.agents.mpr.playing import new_game, outcome_of, pushed
from pyrep.agents.mpr.update import Learner, new_replay
from pyrep.envs.games import GymGame, atari_name
from pyrep.run.device import build_if_fits
from pyrep.run.folder import Outcome, RunFolder
from pyrep.run.graphs import replayed_policy
from pyrep.run.monitor import Monitor
from pyrep.run.training import Training


class MprTraining(Training):
    method = "mpr"
    checkpointed = ("learner", "game", "random", "frame", "stack", "score")
    model: Agent

    def __init__(self, config: Config, device: torch.device) -> None:
        self.name = atari_name(config.env) or config.env
        self.config = config = replace(config, env=self.name)
        self.game, self.random = new_game(config, 0), np.random.default_rng(config.seed)
        self.frame, self.score = self.game.reset(), 0.0
        self.stack = pushed(None, self.frame, config.stack)
        # An episode that is cut short takes one more entry, which Atari's never are.
        capacity = min(config.replay_size, config.steps * (2 if isinstance(self.game, GymGame) else 1) + config.stack)
        sizes = {
            "the replay buffer": min(capacity, config.steps) * self.frame.nbytes,
            "a batch": config.batch_size
            * (8 * self.stack.size + 40 * config.frame_size**2 * (1 + config.prediction_steps) // 4),
        }
        spaces = Spaces(self.frame.shape[2], self.game.actions)
        self.model, self.facts = build_if_fits(partial(Agent, config, spaces), sizes, device), asdict(spaces)
        self.learner = Learner(self.model, new_replay(config, self.frame.shape, capacity, device))
        self._act = replayed_policy(partial(self.model.greedy, explore=True), self.stack[None], device, config.graph)

    def step(self, monitor: Monitor) -> None:
        config, replay, learning = self.config, self.learner.replay, monitor.step >= self.config.warmup
        replay.begin(self.frame)
        action = int(self._act(self.stack[None])[0] if learning else self.random.integers(self.game.actions))
        if learning and replay.ready:  # no window reaches this step's outcome yet, so a GPU updates as the game moves
            self.learner.progress.fill_((monitor.step - config.warmup) / (config.steps - config.warmup))
            for _ in range(config.updates_per_step):
                monitor.update(self.learner.update)
        outcome = self.game.step(action)
        reward = float(np.sign(outcome.reward)) if config.clip_rewards else outcome.reward
        replay.end(action, reward, outcome.terminal)
        self.frame, self.score = outcome.frame, self.score + outcome.reward
        if outcome.over:
            if not outcome.terminal:
                replay.truncate(self.frame)
            monitor.record({"training_score": self.score})
            self.frame, self.score = self.game.reset(), 0.0
        self.stack = pushed(None if outcome.terminal or outcome.over else self.stack, self.frame, config.stack)

    def finish(self, folder: RunFolder) -> Outcome:
        del self.learner  # and with it the replay buffer
        return outcome_of(self.model, self.config.eval_episodes)
