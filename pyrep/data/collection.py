"""Plays random actions in a built-in world, or in any Gymnasium environment."""

from typing import Any

import gymnasium
import numpy as np

from pyrep.data.assembly import Assembler
from pyrep.data.episodes import Array, Episodes
from pyrep.envs import atari_clips
from pyrep.envs.balls import BallsWorld
from pyrep.envs.external import FrameReader, make_with_images
from pyrep.envs.grid import GridWorld
from pyrep.errors import InputError
from pyrep.memory import check_fits
from pyrep.progress import Bar

WORLDS = ("shapes", "cubes", "balls", *atari_clips.CLIPS)


def collect(
    env: str | gymnasium.Env[Any, Any],
    episodes: int,
    steps: int,
    *,
    seed: int = 1,
    size: int | None = None,
    objects: int | None = None,
    image_size: int | None = None,
) -> Episodes:
    """`env` is one of WORLDS, a Gymnasium id, or an environment, whose episodes may end before `steps`.

    `size` and `objects` are for shapes, cubes and balls. `image_size` resizes a Gymnasium environment's frames.
    """
    if min(episodes, steps) < 1 or not 0 <= seed < 2**32 or (image_size is not None and image_size < 1):
        raise InputError("episodes, steps and image_size must be at least 1, and the seed from 0 to 2^32 - 1")
    options: Any = {key: value for key, value in (("size", size), ("objects", objects)) if value is not None}
    if options and env not in WORLDS[:3]:
        raise InputError(f"size and objects are for shapes, cubes and balls, not for {env}")
    if not isinstance(env, str):
        return _from_gymnasium(env, episodes, steps, seed, image_size)
    if env not in WORLDS:
        with make_with_images(env, f"The built-in worlds are {', '.join(WORLDS)}.") as made:
            return _from_gymnasium(made, episodes, steps, seed, image_size)
    if image_size is not None:
        raise InputError(f"image_size is for Gymnasium environments, not for {env}")

    count = episodes * (steps + 1)
    check_fits("the frames", count * (10 * (size or 5)) ** 2 * (3 if env in ("shapes", "cubes") else 6))
    lengths = np.full(episodes, steps)
    if env in atari_clips.CLIPS:
        frames, actions = atari_clips.play(env, episodes, steps, seed)
        return Episodes(_flat(frames), lengths, actions.ravel(), atari_clips.ACTIONS, world=env)
    if env == "balls":
        balls = BallsWorld(**options)
        paths = balls.play(episodes, steps, np.random.RandomState(seed))
        return Episodes(
            _flat(balls.render(paths)), lengths, positions=_flat(paths[:, 1:]).astype(np.float32), world=env
        )
    grid = GridWorld("cubes" if env == "cubes" else "shapes", **options)
    states, actions = grid.play(episodes, steps, seed)
    return Episodes(
        grid.render(_flat(states)), lengths, actions.ravel(), grid.actions, _flat(states).astype(np.float32), env
    )


def _flat(array: Array) -> Array:
    return array.reshape(-1, *array.shape[2:])


def _from_gymnasium(env: gymnasium.Env[Any, Any], episodes: int, steps: int, seed: int, side: int | None) -> Episodes:
    space, frame, assembler = env.action_space, FrameReader(env, side), Assembler()
    if not isinstance(space, gymnasium.spaces.Discrete | gymnasium.spaces.Box):
        raise InputError(f"actions must be Discrete or Box, not {space}")
    space.seed(seed)
    for episode in Bar(range(episodes), desc="playing", leave=False, disable=None):
        frames, actions = [frame(env.reset(seed=None if episode else seed)[0])], []
        for _ in range(steps):
            actions.append(space.sample())
            observation, _, terminated, truncated, _ = env.step(actions[-1])
            frames.append(frame(observation))
            if terminated or truncated:
                break
        if episode == 0:
            check_fits("the frames (image_size makes them smaller)", episodes * len(frames) * frames[0].nbytes)
        assembler.add(f"episode {episode}", np.stack(frames), np.array(actions) - getattr(space, "start", 0))
    count = int(space.n) if isinstance(space, gymnasium.spaces.Discrete) else None
    return assembler.finish(action_count=count, world=env.spec.id if env.spec else None)
