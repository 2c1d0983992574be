"""Playing whole games."""

from collections.abc import Callable

import numpy as np

from pyrep.agents.mpr.config import Config
from pyrep.agents.mpr.model import Agent
from pyrep.agents.mpr.scores import metrics_of
from pyrep.envs.games import Game, atari_name, make_game
from pyrep.pixels import Array
from pyrep.progress import Bar
from pyrep.run.folder import Outcome

_GAMES_AT_ONCE = 100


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
    with Bar(total=episodes, desc="evaluating", unit="game", leave=False, disable=None) as bar:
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


def outcome_of(agent: Agent, episodes: int, watch: Callable[[Array], None] | None = None) -> Outcome:
    game = atari_name(agent.config.env)
    details = ("env", "steps", "eval_epsilon", "max_episode_steps", "frame_size", "stack")
    protocol = {"name": "atari100k" if game else "gymnasium", "eval_episodes": episodes}
    metrics = metrics_of(play(agent, episodes, watch), game)
    return Outcome(metrics, protocol | {key: getattr(agent.config, key) for key in details})
