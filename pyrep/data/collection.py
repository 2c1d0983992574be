"""Plays random actions in a built-in world, or in any Gymnasium environment."""

from typing import Any

import gymnasium
import numpy as np
from PIL import Image
from tqdm import trange

from pyrep.data.assembly import Assembler, PixelScale, channels_last
from pyrep.data.episodes import Array, Episodes
from pyrep.envs import atari_clips
from pyrep.envs.balls import BallsWorld
from pyrep.envs.grid import GridWorld
from pyrep.errors import InputError
from pyrep.memory import check_fits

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
        with _make(env) as made:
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


def _make(name: str) -> gymnasium.Env[Any, Any]:
    try:
        env = gymnasium.make(f"ale_py:{name}" if name.startswith("ALE/") else name)
        if _image_key(env.observation_space) is None:
            env.close()
            env = gymnasium.make(name, render_mode="rgb_array")
    except (gymnasium.error.Error, ImportError) as error:
        raise InputError(f"cannot make {name!r}: {error} (The built-in worlds are {', '.join(WORLDS)}.)") from error
    return env


def _image_key(space: Any) -> Any:
    """What to index an observation with to get its image, or None if it has none."""
    if isinstance(space, gymnasium.spaces.Dict):
        return next((key for key, part in space.items() if _image_key(part) is ...), None)
    is_image = isinstance(space, gymnasium.spaces.Box) and len(space.shape) in (2, 3) and sorted(space.shape)[-2] >= 10
    return ... if is_image else None


def _resized(frame: Array, side: int) -> Array:
    planes = [
        Image.fromarray(plane).resize((side, side), Image.Resampling.LANCZOS) for plane in frame.transpose(2, 0, 1)
    ]
    return np.stack(planes, -1)


def _from_gymnasium(env: gymnasium.Env[Any, Any], episodes: int, steps: int, seed: int, side: int | None) -> Episodes:
    space, key = env.action_space, _image_key(env.observation_space)
    if key is None and env.render_mode != "rgb_array":
        raise InputError(f"{env} has no image observations, and does not render in the mode 'rgb_array'")
    if not isinstance(space, gymnasium.spaces.Discrete | gymnasium.spaces.Box):
        raise InputError(f"actions must be Discrete or Box, not {space}")
    discrete = isinstance(space, gymnasium.spaces.Discrete)

    image_space: Any = env.observation_space if key is None or key is ... else env.observation_space[key]  # type: ignore[index]
    scale = PixelScale(stretch=key is None or not 1 < image_space.high.max() < np.inf)

    def frame(observation: Any) -> Array:
        image = scale.convert(np.array(env.render() if key is None else observation if key is ... else observation[key]), "an observation")
        image = channels_last(image[None], "the environment")[0]
        return _resized(image, side) if side else image

    assembler = Assembler()
    space.seed(seed)
    for episode in trange(episodes, desc="playing", leave=False, disable=None):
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
    count = int(getattr(space, "n", 0)) if discrete else None
    return assembler.finish(action_count=count, world=env.spec.id if env.spec else None)
