"""Playing whole games."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from tqdm import tqdm

from pyrep.agents.mpr.config import Config
from pyrep.agents.mpr.model import Agent
from pyrep.envs.ale import atari_extra
from pyrep.envs.games import Game, make_game
from pyrep.errors import InputError
from pyrep.pixels import Array
from pyrep.storage import new_file

_GAMES_AT_ONCE = 100
_STEPS_PER_SECOND = 15


def new_game(config: Config, number: int) -> Game:
    """Game 0 is for training, and the others for evaluation."""
    options = {"side": config.frame_size, "max_steps": config.max_episode_steps}
    return make_game(config.env, (config.seed, number), **options, training=number == 0)


def pushed(stack: Array | None, frame: Array, depth: int) -> Array:
    """The stack [H, W, depth * C] with a new last frame. Without one, the earlier frames are black."""
    channels = frame.shape[2]
    earlier = np.zeros((*frame.shape[:2], (depth - 1) * channels), np.uint8) if stack is None else stack[..., channels:]
    return np.concatenate([earlier, frame], 2)


def play(agent: Agent, episodes: int, watch: Callable[[Array], None] | None = None) -> list[float]:
    """The unclipped scores of whole games, played side by side. `watch` gets each screen of the first."""
    config, scores = agent.config, [0.0] * episodes
    random = np.random.default_rng(config.seed)
    with tqdm(total=episodes, desc="evaluating", unit="game", leave=False, disable=None) as bar:
        for first in range(0, episodes, _GAMES_AT_ONCE):
            games = {i: new_game(config, 1 + i) for i in range(first, min(first + _GAMES_AT_ONCE, episodes))}
            stacks = {i: pushed(None, game.reset(), config.stack) for i, game in games.items()}
            while stacks:
                for i, greedy in zip(list(stacks), agent.act(np.stack(list(stacks.values()))), strict=True):
                    wander = random.random() < config.eval_epsilon
                    step = games[i].step(int(random.integers(agent.spaces.actions)) if wander else greedy)
                    scores[i] += step.reward
                    stacks[i] = pushed(stacks[i], step.frame, config.stack)
                    if watch and i == 0:
                        watch(games[i].screen())
                    if step.over:
                        del stacks[i]
                        bar.update()
    return scores


@contextmanager
def video_file(path: Path) -> Iterator[Callable[[Array], None]]:
    """Gives a function that adds an RGB frame to a new MP4 file."""
    if path.suffix.lower() != ".mp4":
        raise InputError(f"the video's name must end in .mp4, not {path.name}")
    cv2 = atari_extra("cv2")
    writer = cv2.VideoWriter()
    with new_file(path) as partial:

        def add(frame: Array) -> None:
            if not writer.isOpened():
                writer.open(str(partial), cv2.VideoWriter.fourcc(*"mp4v"), _STEPS_PER_SECOND, frame.shape[1::-1])
            writer.write(frame[..., ::-1].copy())

        try:
            yield add
        finally:
            writer.release()
