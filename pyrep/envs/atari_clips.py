"""Short clips from the opening of Pong and Space Invaders, as the C-SWM paper collects them."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from pyrep.envs.ale import emulator_for
from pyrep.errors import InputError
from pyrep.progress import Bar


class Clip(NamedTuple):
    frame_skip: int
    warm_up: int
    rows: slice


CLIPS = {"pong": Clip(4, 58, slice(35, 190)), "space_invaders": Clip(3, 50, slice(30, 200))}
ACTIONS = 6
SIDE = 50


def play(game: str, episodes: int, steps: int, seed: int) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """Observations [episodes, steps + 1, 50, 50, 6], each two frames with the newer first, and their actions."""
    clip = CLIPS[game]
    emulator = emulator_for(game, clip.frame_skip)
    buttons = emulator.getMinimalActionSet()
    actions = np.random.RandomState(seed).randint(ACTIONS, size=(episodes, clip.warm_up + steps))
    observations = np.empty((episodes, steps + 1, SIDE, SIDE, 6), np.uint8)

    def screen() -> Any:
        return Image.fromarray(emulator.getScreenRGB()[clip.rows]).resize((SIDE, SIDE), Image.Resampling.LANCZOS)

    for episode in Bar(range(episodes), desc=f"playing {game}", leave=False, disable=None):
        emulator.reset_game()
        for action in actions[episode, : clip.warm_up]:
            emulator.act(buttons[action])
        frames = [screen()]
        for action in [0, *actions[episode, clip.warm_up :]]:
            emulator.act(buttons[action])
            frames.append(screen())
        if emulator.game_over():
            raise InputError(f"a game of {game} ended within {steps} steps: ask for shorter episodes")
        observations[episode] = np.concatenate([frames[1:], frames[:-1]], -1)
    return observations, actions[:, clip.warm_up :]
