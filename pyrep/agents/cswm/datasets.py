"""Finds a run's episodes, and checks that they suit its model."""

import numpy as np

from pyrep import data
from pyrep.agents.cswm.config import Config
from pyrep.agents.cswm.evaluation import HORIZONS
from pyrep.agents.cswm.model import Spaces, WorldModel
from pyrep.data import Episodes
from pyrep.errors import InputError

_MOST_ACTIONS = 4096


def _collect(config: Config, episodes: int, steps: int, seed: int) -> Episodes:
    if config.env is None:
        raise InputError("this run has no world to collect episodes from: give a file with --data")
    return data.collect(config.env, episodes, steps, seed=seed % 2**32, size=config.size, objects=config.objects)


def training_and_evaluation(config: Config) -> tuple[Episodes, Episodes | None]:
    if config.data is None:
        return _collect(config, config.episodes, config.episode_steps, config.data_seed), evaluation(config)
    episodes = data.load(config.data)
    if config.eval_data is not None or config.eval_episodes == 0:
        return episodes, evaluation(config)
    training, held_out = episodes.hold_out(0.1, max(HORIZONS))
    return training, held_out.first(config.eval_episodes)


def evaluation(config: Config) -> Episodes | None:
    if config.eval_episodes == 0:
        return None
    if config.eval_data is not None:
        return data.load(config.eval_data, config.eval_episodes)
    if config.data is not None:
        return training_and_evaluation(config)[1]
    return _collect(config, config.eval_episodes, max(HORIZONS), config.data_seed + 1)


def spaces_of(config: Config, training: Episodes, held_out: Episodes | None) -> Spaces:
    height, width, channels = training.frames.shape[1:]
    if training.actions is None or config.actions == "none":
        return Spaces(channels, height, width)
    if not training.discrete:
        return Spaces(channels, height, width, training.actions.shape[1], continuous=True)
    known = [e.actions for e in (training, held_out) if e is not None and e.actions is not None and e.discrete]
    count = training.action_count or 1 + int(max(map(np.max, known if config.eval_data is None else known[:1])))
    if count > _MOST_ACTIONS:
        raise InputError(
            f"action {count - 1} is out of range: discrete actions run from 0 to at most {_MOST_ACTIONS - 1}"
        )
    return Spaces(channels, height, width, count)


def check_suits(model: WorldModel, episodes: Episodes) -> None:
    spaces, actions = model.spaces, episodes.actions
    shape = spaces.height, spaces.width, spaces.channels
    if episodes.frames.shape[1:] != shape:
        raise InputError(
            f"the model takes frames of {list(shape)} (H, W, C), but these are {list(episodes.frames.shape[1:])}"
        )
    if not model.action_size:
        return
    if actions is None or actions.shape[1:] != ((model.action_size,) if spaces.continuous else ()):
        wanted = f"continuous actions of length {model.action_size}" if spaces.continuous else "discrete actions"
        raise InputError(f"the model takes {wanted}, and these episodes do not have them")
    if spaces.continuous:
        return
    episodes.check_actions_below(model.action_size)
    if model.per_slot and model.slots > 1 and len(actions) >= 100 and actions.max() < model.action_size // model.slots:
        raise InputError(
            f"the model has per-slot actions, but no action here is above {actions.max()}, "
            "so all would go to its first slot. Was it meant to have --actions copied?"
        )
